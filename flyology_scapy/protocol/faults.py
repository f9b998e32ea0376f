"""Damage to frames in flight. The simulator and the tap apply the same faults."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from flyology_scapy.protocol.wire import KIND_OFFSET, Kind

WireAction = Literal["delay", "split", "corrupt", "repeat", "cut", "drop"]


class Piece(NamedTuple):
    """Wait, then write. After a piece that `closes`, the lane carries nothing more in this direction."""

    delay_s: float
    data: bytes
    closes: bool = False


class WireFault(NamedTuple):
    """One fault, on the `occurrence`-th frame of `kind` on a channel.

    `offset` is the byte that `corrupt` flips with `mask`, or the length of the first part for `split` and
    `cut`. `seconds` is the wait before the frame for `delay`, and between the parts for `split`.
    """

    action: WireAction
    kind: Kind
    occurrence: int = 1
    offset: int = 0
    mask: int = 0xFF
    seconds: float = 0.0

    def apply(self, frame: bytes) -> list[Piece]:
        at = min(self.offset, len(frame) - 1)
        match self.action:
            case "delay":
                return [Piece(self.seconds, frame)]
            case "split":
                return [Piece(0.0, frame[: at or 1]), Piece(self.seconds, frame[at or 1 :])]
            case "corrupt":
                return [Piece(0.0, frame[:at] + bytes([frame[at] ^ self.mask]) + frame[at + 1 :])]
            case "repeat":
                return [Piece(0.0, frame), Piece(0.0, frame)]
            case "cut":
                return [Piece(0.0, frame[:at], closes=True)]
            case "drop":
                return []


class FaultyWire:
    """One channel's faults. `fired` is the proof that each one happened."""

    def __init__(self, faults: Iterable[WireFault]) -> None:
        self._faults = {(int(fault.kind), fault.occurrence): fault for fault in faults}
        self._seen: dict[int, int] = {}
        self.fired: list[WireFault] = []

    def carry(self, frame: bytes) -> list[Piece]:
        kind = frame[KIND_OFFSET] if len(frame) > KIND_OFFSET else 0
        self._seen[kind] = occurrence = self._seen.get(kind, 0) + 1
        fault = self._faults.get((kind, occurrence))
        if fault is None:
            return [Piece(0.0, frame)]
        self.fired.append(fault)
        return fault.apply(frame)
