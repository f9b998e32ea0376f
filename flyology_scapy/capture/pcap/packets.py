"""Packets of any protocol, and what the two file formats share."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Ints, Rows

MAXIMUM_BLOCK = 16 << 20
NANOSECONDS = 1_000_000_000
ERA_NS = 1 << 63

_FEW_BREAKS = 16


class Packet(NamedTuple):
    """`time_ns` is 0 where the file gives no time."""

    number: int
    time_ns: int
    link_type: int
    data: bytes


class Packets(Rows):
    """`missing` counts the bytes that the snap length cut off.

    A pcapng clock can run past what `time_ns` holds, the year 2262: `era` counts the times it wrapped.
    """

    column_types = dict.fromkeys(("start", "length", "missing", "time_ns", "number"), np.int64) | {
        "link_type": np.uint16,
        "era": np.uint32,
        "file": np.int32,
    }

    missing: Ints
    era: NDArray[np.uint32]
    link_type: NDArray[np.uint16]

    def __iter__(self) -> Iterator[Packet]:
        times = (self.era.astype(object) * ERA_NS + self.time_ns.astype(object)).tolist()
        return map(Packet, self.number.tolist(), times, self.link_type.tolist(), self.contents())


class Parser(Protocol):
    unit: str  # what the format is a series of
    offset: int  # in the file, of the first unit not yet parsed

    def parse(self, data: bytes, size: int) -> Iterator[Packets]:
        """The packets that are whole in `data[:size]`, which starts at `offset`."""


class Chains:
    """Guesses at where packets lie. A guess counts only if it chains exactly from a known start."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        if np.count_nonzero(ends[:-1] != starts[1:]) > _FEW_BREAKS:
            # A wrong guess would break the chain around it, and hardly ever follows another guess.
            reached = np.zeros(int(ends.max()) + 1, np.bool_)
            reached[ends] = True
            keep = reached[starts]
            starts, ends = starts[keep], ends[keep]
        self._starts, self._ends = starts, ends
        self._lasts = np.append(np.flatnonzero(ends[:-1] != starts[1:]), len(starts) - 1)

    def follow(self, start: int) -> tuple[Ints, int] | None:
        """The starts of the packets in a row from this one, and the end of the last."""
        first = self._starts.searchsorted(start)
        if first == len(self._starts) or self._starts[first] != start:
            return None
        last = self._lasts[self._lasts.searchsorted(first)]
        return self._starts[first : last + 1], int(self._ends[last])
