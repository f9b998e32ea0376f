"""Write any input in the capture format."""

import os
from collections.abc import Iterator

from flyology_scapy.analysis.check.checking import Reading, no_traffic
from flyology_scapy.analysis.narrow import upgrade_records
from flyology_scapy.capture.batch import Batch, batched
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.files import StrPath
from flyology_scapy.text import counted


def convert(
    *paths: StrPath,
    output: StrPath,
    upgrade: int | None = None,
    reading: Reading = iter,
) -> int:
    """Gives the number of packets written. `reading` can show progress.

    From a damaged input, all that could be read is written before DamagedCapture is raised. With no frame to
    write, an earlier `output` is left as it was.
    """
    damages: list[DamagedCapture] = []

    def narrowed(number: int) -> Iterator[Record]:
        record = None
        try:
            for record in upgrade_records(paths, number):
                yield record
        except DamagedCapture as damage:
            if record is None:
                raise
            damages.append(damage)

    def whole() -> Iterator[Batch]:
        capture = Capture(*paths)
        has_records = has_frames = False
        try:
            for batch in reading(capture):
                has_records, has_frames = True, has_frames or not batch.is_event.all()
                yield batch
        except DamagedCapture as damage:
            if not has_frames:
                raise
            damages.append(damage)
        if not has_records:
            raise no_traffic(capture.names, capture.packets)

    count = write_capture(output, whole() if upgrade is None else batched(narrowed(upgrade)), paths)
    if damages:
        raise DamagedCapture(f"{damages[0]}; wrote {counted(count, 'packet')} to {os.fspath(output)}")
    return count
