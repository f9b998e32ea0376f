"""The packets that a report holds: their words in a diagram, and their fields and bytes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.dissection import Detail, Summary, summaries
from flyology_scapy.analysis.dissection.tree import trees
from flyology_scapy.capture.events import Event
from flyology_scapy.capture.records import Record
from flyshark.views.archive import Archive
from flyshark.views.excerpt import place_of

BYTES_SHOWN = 48 + 2048  # the longest valid frame
TEXT_SHOWN = 2200


class Packet(NamedTuple):
    place: Place
    record: Record
    event: Event | None
    summary: Summary
    tree: tuple[Detail, Detail]
    partner: int | None

    def as_json(self) -> dict[str, Any]:
        """What report.js shows when it is clicked."""
        data = self.record.data
        return {
            "route": f"{self.summary.source} → {self.summary.destination}",
            "tree": [
                [branch.label, [[clipped(leaf.label), leaf.offset, leaf.size] for leaf in branch.children]]
                for branch in reversed(self.tree)
            ],
            "hex": data[:BYTES_SHOWN].hex(),
            "length": len(data),
            "partner": None if self.partner is None else self.partner + 1,
        }


def packets_at(archive: Archive, orders: Iterable[int]) -> dict[int, Packet]:
    found = {}
    for piece in archive.take(np.array(sorted(set(orders)), np.int64)):
        for row, (record, summary, tree) in enumerate(
            zip(piece.batch, summaries(piece), trees(piece), strict=True)
        ):
            place = place_of(piece, row)
            found[place.order] = Packet(
                place, record, piece.events.get(row), summary, tree, piece.partner(row)
            )
    return found


def clipped(text: str, length: int = TEXT_SHOWN) -> str:
    return text if len(text) <= length else text[:length] + "…"
