"""Batches from a reader that blocks between records, as that of a live strace log does."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from flyology_scapy.capture.batch import RECORDS_PER_BATCH, Batch
from flyology_scapy.capture.records import Record

_GATHER_SECONDS = 0.2


def batched_live(records: Iterable[Record]) -> Iterator[Batch]:
    """Numbered batches of whatever has come in each short while. An empty one marks a pause."""
    from queue import Empty, Queue
    from threading import Thread

    queue: Queue[Record | Exception] = Queue(RECORDS_PER_BATCH)

    def read() -> None:
        try:
            for record in records:
                queue.put(record)
            queue.put(StopIteration())
        except Exception as error:
            queue.put(error)

    Thread(target=read, daemon=True).start()
    count = 0
    ending: Exception | None = None
    while ending is None:
        arrived: list[Record] = []
        deadline = time.monotonic() + _GATHER_SECONDS
        with suppress(Empty):
            while ending is None and (wait := deadline - time.monotonic()) > 0:
                if isinstance(item := queue.get(timeout=wait), Exception):
                    ending = item
                else:
                    arrived.append(item)
        batch = Batch.from_records(arrived)
        batch.number = np.arange(count, count + len(batch)) + 1
        count += len(batch)
        yield batch
    if not isinstance(ending, StopIteration):
        raise ending
