"""Classic pcap."""

from collections.abc import Iterator, Sequence
from struct import Struct
from typing import NamedTuple

import numpy as np

from flyology_scapy.capture.batch import Ints, Octets, gather
from flyology_scapy.capture.chunks import Damage
from flyology_scapy.capture.pcap.packets import MAXIMUM_BLOCK, NANOSECONDS, Chains, Packets

_FILE_HEADER_LENGTH = 24
_MAJOR_VERSION = 2
_LINK_TYPE_MASK = 0xFFFF  # the bits above describe the frame check sequence
_BLANK = bytes(64)  # as a crash leaves them; each 16 would pass for an empty packet
_RECORD_FIELDS = ("seconds", "ticks", "captured", "original")


class Variant(NamedTuple):
    order: str
    tick_ns: int
    header_length: int


VARIANTS = {
    Struct(f"{order}I").pack(magic): Variant(order, tick_ns, header_length)
    for magic, tick_ns, header_length in ((0xA1B2C3D4, 1000, 16), (0xA1B23C4D, 1, 16), (0xA1B2CD34, 1000, 24))
    for order in "<>"
}


class ClassicParser:
    def __init__(self, magic: bytes) -> None:
        self.unit = "file header"
        self.offset = 0
        self._order, self._tick_ns, self._header_length = VARIANTS[magic]
        self._header = np.dtype([(name, f"{self._order}u4") for name in _RECORD_FIELDS])
        self._link_type = 0
        self._count = 0

    def parse(self, data: bytes, size: int) -> Iterator[Packets]:
        at = 0
        if not self.offset:
            if size < _FILE_HEADER_LENGTH:
                return
            major, self._link_type = Struct(f"{self._order}4xH14xI").unpack_from(data)
            if major != _MAJOR_VERSION:
                raise Damage(0, f"pcap version {major} is not supported")
            at, self.unit = _FILE_HEADER_LENGTH, "packet"
        buffer = np.frombuffer(data, np.uint8)
        chains = self._guess(buffer, at, size)
        captured_at = Struct(f"{self._order}8xI").unpack_from
        runs: list[Ints | Sequence[int]] = []
        cause = None
        while at + self._header_length <= size:
            if chain := chains.follow(at):
                runs.append(chain[0])
                at = chain[1]
                continue
            (captured,) = captured_at(data, at)
            if captured > MAXIMUM_BLOCK:
                cause = f"a packet claims {captured:,} bytes; the limit is {MAXIMUM_BLOCK:,}"
            if cause or at + self._header_length + captured > size:
                break
            if data.startswith(_BLANK, at, size):
                cause = "the packets give way to zero bytes"
                break
            runs.append((at,))
            at += self._header_length + captured
        self.offset += at
        if runs:
            yield self._packets(buffer, np.concatenate(runs))
        if cause:
            raise Damage(self.offset, cause)

    def _guess(self, buffer: Octets, at: int, size: int) -> Chains:
        # Records have no marker, but the top byte of their seconds stays the same for half a year.
        top, low = (3, 0) if self._order == "<" else (0, 3)
        likely = buffer[top : size + top] == buffer[at + top]
        if not buffer[at + top]:  # a clock that starts at zero; look for two equal lengths too
            captured, original = buffer[8 + low : size + 8 + low], buffer[12 + low : size + 12 + low]
            likely &= (captured == original) & (captured != 0)
        starts = np.flatnonzero(likely)
        lengths = gather(buffer, starts + 8, f"{self._order}u4")
        ends = starts + self._header_length + lengths
        keep = (ends <= size) & (lengths > 0) & (lengths <= MAXIMUM_BLOCK)
        return Chains(starts[keep], ends[keep])

    def _packets(self, buffer: Octets, starts: Ints) -> Packets:
        headers = gather(buffer, starts, self._header)
        seconds, ticks, captured, original = (headers[name].astype(np.int64) for name in _RECORD_FIELDS)
        self._count += len(starts)
        return Packets(
            buffer,
            start=starts + self._header_length,
            length=captured,
            missing=np.maximum(original - captured, 0),
            time_ns=seconds * NANOSECONDS + ticks * self._tick_ns,
            era=np.zeros(len(starts), np.uint32),
            number=np.arange(self._count - len(starts), self._count) + 1,
            link_type=np.full(len(starts), self._link_type & _LINK_TYPE_MASK, np.uint16),
        )
