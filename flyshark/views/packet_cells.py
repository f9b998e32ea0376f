"""What the shapes of dissect's output share: text built a column at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.analysis.dissection import Dissected
from flyology_scapy.analysis.dissection.frames import objects
from flyology_scapy.capture.batch import Ints

Cells = NDArray[np.object_]


def spread(count: int, places: Ints, texts: Cells) -> Cells:
    """`count` cells, empty but for those at `places`."""
    if len(places) == count:
        return texts
    cells = np.full(count, "", object)
    cells[places] = texts
    return cells


def by_packet(
    dissected: Dissected, rows: Ints, texts: Cells, joiner: str, occurrence: str = "a"
) -> tuple[Ints, Cells]:
    """The packets of these rows, and for each its first text, its last, or all of them joined."""
    if len(dissected.packet_starts) == len(dissected):
        return rows, texts
    packets = dissected.packet_of[rows]
    firsts = np.flatnonzero(np.diff(packets, prepend=-1))
    ends = np.append(firsts[1:], len(rows))[: len(firsts)]
    cells = texts[ends - 1 if occurrence == "l" else firsts]
    if occurrence == "a" and len(several := np.flatnonzero(ends - firsts > 1)):
        listed, bounds = texts.tolist(), zip(firsts[several].tolist(), ends[several].tolist(), strict=True)
        cells[several] = objects([joiner.join(listed[first:end]) for first, end in bounds])
    return packets[firsts], cells


def side_by_side(columns: list[Cells], joiner: str = "") -> list[str]:
    return list(map(joiner.join, zip(*(column.tolist() for column in columns), strict=True)))


def in_pieces(dissected: Dissected, packets: int) -> Iterator[Dissected]:
    """So that the text of a batch never takes much memory."""
    if len(dissected.packet_starts) <= packets:
        yield dissected
        return
    for start, end in pairwise([*dissected.packet_starts[::packets].tolist(), len(dissected)]):
        yield dissected.take(slice(start, end))
