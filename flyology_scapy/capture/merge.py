"""Merge streams of rows by time, and notice inputs that overlap."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from flyology_scapy.capture.batch import Batch, Ints, Rows
from flyology_scapy.capture.columns import changes
from flyology_scapy.capture.records import Record

R = TypeVar("R", bound=Rows)


class _Stream(Generic[R]):
    def __init__(self, batches: Iterator[R], rows: R) -> None:
        self.batches = batches
        self.rows = rows
        self.clock: Ints = np.zeros(0, np.int64)  # never runs back, so the stream keeps its own order
        self.latest_ns = 0

    def refill(self) -> bool:
        """False at the end of the stream."""
        if len(self.rows):
            return True
        if (rows := next(self.batches, None)) is None:
            return False
        self.rows, self.clock = rows, np.maximum.accumulate(np.maximum(rows.time_ns, self.latest_ns))
        self.latest_ns = int(self.clock.max(initial=self.latest_ns))
        return True

    def pop(self, count: int) -> tuple[R, Ints]:
        popped = self.rows.take(slice(count)), self.clock[:count]
        self.rows, self.clock = self.rows.take(slice(count, None)), self.clock[count:]
        return popped


def merged(kind: type[R], sources: Sequence[Iterator[R]], follow: bool) -> Iterator[R]:
    """At equal times the earlier source comes first.

    An empty batch marks a pause. Only when following do the others go on without the source that paused.
    """
    if len(sources) == 1:
        yield from sources[0]
        return
    streams = [_Stream(source if follow else filter(None, source), kind.empty()) for source in sources]
    while streams := [stream for stream in streams if stream.refill()]:
        if not (ready := [stream for stream in streams if len(stream.rows)]):
            yield kind.empty()
            continue
        limit_ns, limiting = min((stream.latest_ns, index) for index, stream in enumerate(ready))
        parts, clocks = [], []
        for index, stream in enumerate(ready):
            if count := int(stream.clock.searchsorted(limit_ns, "right" if index <= limiting else "left")):
                rows, clock = stream.pop(count)
                parts.append(rows)
                clocks.append(clock)
        yield kind.concatenate(parts).take(np.argsort(np.concatenate(clocks), kind="stable"))


def copies(batch: Batch) -> Iterator[tuple[Record, Record]]:
    """Each frame that two inputs both hold, with the same time and channel."""
    frames = batch.take(~batch.is_event & (batch.time_ns != 0))
    order = np.lexsort((frames.channel, frames.time_ns))
    time_ns, channel, file = frames.time_ns[order], frames.channel[order], frames.file[order]
    is_tie = changes(file) & ~changes(time_ns, channel)
    seen: dict[tuple[int, int, bytes], Record] = {}
    for frame in frames.take(np.isin(frames.time_ns, time_ns[is_tie])):
        first = seen.setdefault((frame.time_ns, frame.channel, frame.data), frame)
        if first.file != frame.file:
            yield first, frame
