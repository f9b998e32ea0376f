"""pcapng. Runs of enhanced packet blocks are found as arrays, and other blocks one at a time."""

from collections.abc import Iterator, Sequence
from struct import unpack_from
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Ints, Octets, gather
from flyology_scapy.capture.chunks import Damage
from flyology_scapy.capture.exported_pdu import (
    BYTE_ORDER_MAGIC,
    ENHANCED_PACKET_BLOCK,
    INTERFACE_BLOCK,
    SECTION_BLOCK,
)
from flyology_scapy.capture.pcap.packets import ERA_NS, MAXIMUM_BLOCK, NANOSECONDS, Chains, Packets

MAGIC = SECTION_BLOCK.to_bytes(4)
MAXIMUM_INTERFACES = 65_536  # in one section

_OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK = 2, 3
_PACKET_BLOCKS = (ENHANCED_PACKET_BLOCK, _OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK)
# Wireshark gives these a number too: journal entries, Sysdig events and custom blocks.
_NUMBERED_BLOCKS = (9, 0x204, 0x216, 0x221, 0xBAD, 0x40000BAD)
_EMPTY_BLOCK, _SIMPLE_HEAD, _PACKET_HEAD, _TRAILER = 12, 12, 28, 4
_SHORTEST = {
    SECTION_BLOCK: 28,
    INTERFACE_BLOCK: 20,
    _SIMPLE_PACKET_BLOCK: _SIMPLE_HEAD + _TRAILER,
    _OBSOLETE_PACKET_BLOCK: _PACKET_HEAD + _TRAILER,
    ENHANCED_PACKET_BLOCK: _PACKET_HEAD + _TRAILER,
}
_ORDERS = {BYTE_ORDER_MAGIC.to_bytes(4, "little"): "<", BYTE_ORDER_MAGIC.to_bytes(4, "big"): ">"}
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14


class Interface(NamedTuple):
    link_type: int
    snap_length: int
    ticks_per_second: int
    offset_seconds: int

    def eras_and_times(self, ticks: NDArray[np.uint64]) -> tuple[Ints | int, Ints]:
        tick_ns, inexact = divmod(NANOSECONDS, self.ticks_per_second)
        offset_ns = self.offset_seconds * NANOSECONDS
        if not inexact and offset_ns >= 0 and int(ticks.max()) * tick_ns + offset_ns < ERA_NS:
            return 0, ticks.view(np.int64) * tick_ns + offset_ns
        exact = np.maximum(ticks.astype(object) * NANOSECONDS // self.ticks_per_second + offset_ns, 0)
        return (exact // ERA_NS).astype(np.int64), (exact % ERA_NS).astype(np.int64)


class _Run(NamedTuple):
    """Packet blocks in a row, and the part of the interface list that they may name."""

    starts: Ints | Sequence[int]
    first_number: int
    first_interface: int
    interface_count: int


class PcapngParser:
    unit = "block"

    def __init__(self) -> None:
        self.offset = 0
        self._order = "<"
        self._count = 0
        self._interfaces: list[Interface] = []
        self._section_start = 0  # in that list

    def parse(self, data: bytes, size: int) -> Iterator[Packets]:
        del self._interfaces[: self._section_start]
        self._section_start = 0
        buffer = np.frombuffer(data, np.uint8)
        chains: dict[str, Chains] = {}
        runs: list[_Run] = []
        at = 0
        try:
            while at + _EMPTY_BLOCK <= size:
                if data.startswith(MAGIC, at) and (order := self._order_of(data, at)) != self._order:
                    finished, runs = runs, []
                    yield from self._packets(buffer, finished)
                    self._order = order
                if self._order not in chains:
                    chains[self._order] = self._guess(buffer, size)
                starts, end = chains[self._order].follow(at) or self._one_block(data, at, size)
                if end > size:
                    break
                if len(starts):
                    known = len(self._interfaces) - self._section_start
                    runs.append(_Run(starts, self._count + 1, self._section_start, known))
                    self._count += len(starts)
                at = end
        except Damage:
            yield from self._packets(buffer, runs)
            raise
        yield from self._packets(buffer, runs)
        self.offset += at

    def _order_of(self, data: bytes, at: int) -> str:
        if order := _ORDERS.get(data[at + 8 : at + 12]):
            return order
        raise Damage(self.offset + at, "a section has no byte-order mark")

    def _guess(self, buffer: Octets, size: int) -> Chains:
        words = buffer[: size - size % 4].view(f"{self._order}u4")
        starts = np.flatnonzero(words[:-1] == ENHANCED_PACKET_BLOCK)
        lengths = words[starts + 1]
        ends = starts + (lengths >> 2)
        keep = (lengths >= _SHORTEST[ENHANCED_PACKET_BLOCK]) & (lengths <= MAXIMUM_BLOCK) & (lengths & 3 == 0)
        keep &= (ends <= len(words)) & (words.take(ends - 1, mode="clip") == lengths)
        return Chains(starts[keep] * 4, ends[keep] * 4)

    def _one_block(self, data: bytes, at: int, size: int) -> tuple[Sequence[int], int]:
        """The block's start if it is a packet, and its end."""
        block_type, length = unpack_from(f"{self._order}II", data, at)
        length += -length % 4  # some writers leave the padding out of the count
        place, end = self.offset + at, at + length
        if length > MAXIMUM_BLOCK:
            raise Damage(place, f"a block claims {length:,} bytes; the limit is {MAXIMUM_BLOCK:,}")
        if length < _SHORTEST.get(block_type, _EMPTY_BLOCK):
            raise Damage(place, f"a block of {length} bytes is too short for its type")
        if end > size:
            return (), end
        if not 0 <= length - unpack_from(f"{self._order}I", data, end - _TRAILER)[0] < 4:
            raise Damage(place, "the lengths at the two ends of a block differ")
        if block_type == SECTION_BLOCK:
            if (major := unpack_from(f"{self._order}H", data, at + 12)[0]) != 1:
                raise Damage(place, f"pcapng version {major} is not supported")
            self._section_start = len(self._interfaces)
        elif block_type == INTERFACE_BLOCK:
            if len(self._interfaces) - self._section_start == MAXIMUM_INTERFACES:
                raise Damage(place, f"a section has more than {MAXIMUM_INTERFACES:,} interfaces")
            self._interfaces.append(self._interface(data[at + 8 : end - _TRAILER]))
        elif block_type in _NUMBERED_BLOCKS:
            self._count += 1
        return (at,) if block_type in _PACKET_BLOCKS else (), end

    def _interface(self, body: bytes) -> Interface:
        link_type, snap_length = unpack_from(f"{self._order}H2xI", body)
        ticks_per_second, offset_seconds = 1_000_000, 0
        at = 8
        while at + 4 <= len(body):
            code, length = unpack_from(f"{self._order}HH", body, at)
            value = body[at + 4 : at + 4 + length]
            if not code:
                break
            if code == _RESOLUTION_OPTION and len(value) == 1:
                ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == _OFFSET_OPTION and len(value) == 8:
                (offset_seconds,) = unpack_from(f"{self._order}q", value)
            at += 4 + length + -length % 4
        return Interface(link_type, snap_length, ticks_per_second, offset_seconds)

    def _packets(self, buffer: Octets, runs: list[_Run]) -> Iterator[Packets]:
        if not runs:
            return
        blocks = np.concatenate([run.starts for run in runs])
        counts = np.array([len(run.starts) for run in runs])
        first_number, first_interface, interface_count = np.array([run[1:] for run in runs]).T
        words = gather(buffer, blocks, f"V{_PACKET_HEAD}").view(f"{self._order}u4").reshape(len(blocks), -1)
        block_type, size, interface, high, low, captured, original = words.T.astype(np.int64, order="C")
        start = blocks + _PACKET_HEAD
        simple = np.flatnonzero(block_type == _SIMPLE_PACKET_BLOCK)
        start[simple], original[simple] = blocks[simple] + _SIMPLE_HEAD, interface[simple]
        interface[simple], captured[simple] = 0, 0
        obsolete = np.flatnonzero(block_type == _OBSOLETE_PACKET_BLOCK)
        interface[obsolete] = gather(buffer, blocks[obsolete] + 8, f"{self._order}u2")

        room = blocks + size - _TRAILER - start
        unknown = interface >= interface_count.repeat(counts)
        if (bad := unknown | (captured > room)).any():
            row = int(bad.argmax())
            good = [run._replace(starts=np.extract(run.starts < blocks[row], run.starts)) for run in runs]
            yield from self._packets(buffer, [run for run in good if len(run.starts)])
            cause = "names an interface that is not described" if unknown[row] else "is longer than its block"
            raise Damage(self.offset + int(blocks[row]), f"a packet {cause}")

        interface += first_interface.repeat(counts)
        ticks = (high << 32 | low).view(np.uint64)
        time_ns, link_type = np.empty(len(blocks), np.int64), np.empty(len(blocks), np.uint16)
        era, snap_length = np.empty((2, len(blocks)), np.uint32)
        for described, rows in self._by_interface(interface):
            era[rows], time_ns[rows] = described.eras_and_times(ticks[rows])
            link_type[rows], snap_length[rows] = described.link_type, described.snap_length or MAXIMUM_BLOCK
        era[simple] = time_ns[simple] = 0
        captured[simple] = original[simple].clip(max=snap_length[simple]).clip(max=room[simple])
        yield Packets(
            buffer,
            start=start,
            length=captured,
            missing=np.maximum(original - captured, 0),
            time_ns=time_ns,
            era=era,
            number=(first_number - counts.cumsum() + counts).repeat(counts) + np.arange(len(blocks)),
            link_type=link_type,
        )

    def _by_interface(self, indexes: Ints) -> Iterator[tuple[Interface, Ints | slice]]:
        low, high = indexes.min(), indexes.max()
        distinct: dict[Interface, int] = {}
        kinds = [distinct.setdefault(each, len(distinct)) for each in self._interfaces[low : high + 1]]
        if len(distinct) == 1:
            yield self._interfaces[low], slice(None)
            return
        kind = np.array(kinds)[indexes - low]
        groups = np.split(np.argsort(kind, kind="stable"), np.bincount(kind).cumsum())
        yield from ((each, rows) for each, rows in zip(distinct, groups, strict=False) if len(rows))
