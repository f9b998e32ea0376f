"""The inputs of a replay."""

from collections.abc import Iterator, Sequence

from flyology_scapy.analysis.check.checking import Reading, Report, no_traffic
from flyology_scapy.analysis.narrow import upgrade_records
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.files import StrPath


class Source:
    """The records of some inputs. Damage ends them quietly, and is left in `damage`."""

    def __init__(self, paths: Sequence[StrPath], upgrade: int | None = None, reading: Reading = iter) -> None:
        self._paths, self._upgrade, self._reading = paths, upgrade, reading
        self.names = [str(path) for path in paths]
        self.damage: DamagedCapture | None = None
        self.packets = 0
        self.whole: Report | None = None  # where one upgrade is cut out: its check within the whole capture

    def __iter__(self) -> Iterator[Record]:
        try:
            if self._upgrade is not None:
                yield from upgrade_records(self._paths, self._upgrade, self._keep_whole)
                return
            capture = Capture(*self._paths)
            self.names = capture.names
            for batch in self._reading(capture):
                yield from batch
            self.packets = capture.packets
        except DamagedCapture as damage:
            self.damage = damage

    def _keep_whole(self, report: Report) -> None:
        self.whole = report

    def nothing_found(self) -> Exception:
        return self.damage or no_traffic(self.names, self.packets)
