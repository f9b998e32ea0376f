"""Any input as one stream of records."""

import os
from collections.abc import Iterator
from itertools import chain

import numpy as np

from flyology_scapy.capture import pcap
from flyology_scapy.capture.batch import Batch, batched
from flyology_scapy.capture.chunks import CHUNK_BYTES, Damage, Input
from flyology_scapy.capture.events import FORMAT_VERSION, PREFIX_LENGTH
from flyology_scapy.capture.live import batched_live
from flyology_scapy.capture.merge import copies, merged
from flyology_scapy.capture.pcap.packets import Packet, Packets, Parser
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.traffic import records_in
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.files import StrPath

_SMALLEST_CHUNK = 256 << 10
_DAMAGES_NAMED = 3


class Capture:
    """Captures and strace logs, plain or gzip, merged by time. It can be read once.

    A path may be a file, a FIFO, a folder of files, or `-` for stdin. Iterating yields non-empty batches. If
    an input is damaged, that ends with DamagedCapture, after every record that could be read.
    With `follow`, a file is read as it grows, without end. `chunk_bytes` is how much is read at a time.
    """

    def __init__(self, *paths: StrPath, follow: bool = False, chunk_bytes: int = CHUNK_BYTES) -> None:
        files = [file for path in paths for file in _files_of(os.fspath(path))]
        if not files:
            raise FlysharkError("no input file was given")
        if files.count("-") > 1:
            raise FlysharkError("stdin: can be read only once")
        chunk_bytes = min(chunk_bytes, max(chunk_bytes // len(files), _SMALLEST_CHUNK))
        self._inputs = [Input(file, follow, chunk_bytes) for file in files]
        self._follow = follow
        self._parsers: dict[int, Parser] = {}
        self._logs: list[int] = []
        self._damages: list[str] = []
        self.names = [source.name for source in self._inputs]
        self.packets = 0  # read so far, of any protocol
        self.first_time_ns = 0  # of the first packet of any protocol
        self._identify()

    @property
    def bytes_read(self) -> int:
        return sum(source.bytes_read for source in self._inputs)

    @property
    def bytes_total(self) -> int | None:
        """None for a pipe or a followed file."""
        sizes = [source.size for source in self._inputs]
        return None if self._follow or None in sizes else sum(filter(None, sizes))

    def __iter__(self) -> Iterator[Batch]:
        sources = [records_in(self._merged_packets())] if self._parsers else []
        if self._logs:
            sources.insert(0 if self._logs[0] < min(self._parsers, default=0) else 1, self._log_records())
        for batch in filter(None, merged(Batch, sources, self._follow)):
            self._refuse_newer_format(batch)
            if self._parsers and len(self._inputs) > 1:  # logs alone never share a channel by accident
                self._refuse_overlap(batch)
            yield batch
        self._report_damage()

    def records(self) -> Iterator[Record]:
        return chain.from_iterable(self)

    def raw_packets(self) -> Iterator[Packet]:
        """Every packet of the pcap and pcapng inputs, whatever its protocol."""
        yield from chain.from_iterable(self._merged_packets())
        self._report_damage()

    def _identify(self) -> None:
        empty, unknown = [], []
        for index, source in enumerate(self._inputs):
            if parser := pcap.parser_for(head := source.head(pcap.MAGIC_LENGTH)):
                self._parsers[index] = parser
            elif not head:
                empty.append(source.name)
            elif _is_log(source):
                self._logs.append(index)
            else:
                unknown.append(source.name)
            source.set_aside()
        if unknown:
            raise FlysharkError(f"{unknown[0]}: byte 0: not a pcap or pcapng capture, nor an strace log")
        if empty and not self._logs:  # with -ff, a thread that made no traced call leaves an empty log
            raise FlysharkError(f"{empty[0]}: is empty")

    def _merged_packets(self) -> Iterator[Packets]:
        for packets in merged(Packets, [self._packets_of(index) for index in self._parsers], self._follow):
            self._count(packets)
            yield packets

    def _packets_of(self, index: int) -> Iterator[Packets]:
        try:
            for packets in pcap.read_packets(self._parsers[index], self._inputs[index].chunks()):
                packets.file[:] = index
                yield packets
        except Damage as damage:
            self._damages.append(f"{self.names[index]}: {damage}")

    def _log_records(self) -> Iterator[Batch]:
        files = np.array(self._logs, np.int32)
        for batch in (batched_live if self.bytes_total is None else batched)(self._read_logs()):
            batch.file = files[batch.file]
            self._count(batch)
            yield batch

    def _read_logs(self) -> Iterator[Record]:
        from flyology_scapy.capture.strace import read_logs

        try:
            yield from read_logs([(self.names[index], self._inputs[index].open) for index in self._logs])
        except DamagedCapture as damage:
            self._damages.append(str(damage))

    def _count(self, rows: Batch | Packets) -> None:
        if len(rows):
            first_ns = int(rows.time_ns[0])
            if not self.packets or (rows.number[0] == 1 and first_ns < self.first_time_ns):
                self.first_time_ns = first_ns
            self.packets += len(rows)

    def _refuse_newer_format(self, batch: Batch) -> None:
        events = np.flatnonzero(batch.is_event & (batch.length >= PREFIX_LENGTH))
        if len(newer := events[batch.buffer[batch.start[events]] > FORMAT_VERSION]):
            (record,) = batch.take(newer[:1])
            raise FlysharkError(
                f"{self.names[record.file]}: packet {record.number}: is in capture format {record.data[0]}, "
                f"and this flyshark reads format {FORMAT_VERSION}; upgrade flyshark"
            )

    def _refuse_overlap(self, batch: Batch) -> None:
        """Read twice, a frame would look like one that its sender repeated."""
        for first, second in copies(batch):
            if first.file in self._parsers or second.file in self._parsers:
                raise FlysharkError(
                    f"{self.names[second.file]}: packet {second.number}: is also in "
                    f"{self.names[first.file]}; these files hold the same traffic, so give only one of them"
                )

    def _report_damage(self) -> None:
        if self._damages:
            unnamed = len(self._damages) - _DAMAGES_NAMED
            more = [f"and {unnamed} more"] if unnamed > 0 else []
            raise DamagedCapture("; ".join(self._damages[:_DAMAGES_NAMED] + more))


def _files_of(path: str) -> list[str]:
    if path == "-" or not os.path.isdir(path):
        return [path]
    try:
        with os.scandir(path) as entries:
            files = sorted(each.path for each in entries if each.is_file() and not each.name.startswith("."))
    except OSError as error:
        raise FlysharkError(f"{path}: cannot read: {error.strerror}") from error
    if not files:
        raise FlysharkError(f"{path}: is a folder with no files in it")
    return files


def _is_log(source: Input) -> bool:
    from flyology_scapy.capture.strace import is_strace

    # A slow pipe must not be kept waiting for a whole head.
    seen = 0
    while len(head := source.head(seen + 1)) > seen:
        if is_strace(head):
            return True
        seen = len(head)
    return False
