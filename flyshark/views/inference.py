"""Task events for a capture that has none, from a replay that gives the same packets."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from flyology_scapy.analysis.check.results import Place, Transaction
from flyology_scapy.analysis.dissection import Dissected
from flyology_scapy.analysis.narrow import announced
from flyology_scapy.capture.events import Task
from flyology_sim.replay import replay_records
from flyshark.views.archive import Archive
from flyshark.views.excerpt import Excerpt, Sighting, place_of

# A longer capture is replayed a transaction at a time, and a longer transaction not at all.
REPLAYED_RECORDS = 1000


class Inference:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def complete(self, excerpt: Excerpt) -> None:
        """Give it inferred tasks, unless it has recorded ones or its coordinator's replay diverges."""
        if excerpt.lives or len(excerpt.orders) > REPLAYED_RECORDS:
            return
        is_short = len(self._archive) <= REPLAYED_RECORDS
        for sighting in self._of_everything if is_short else self._of_transaction(excerpt):
            excerpt.see(sighting)

    @cached_property
    def _of_everything(self) -> list[Sighting]:
        return list(_sightings(list(self._archive.pieces()), []))

    def _of_transaction(self, excerpt: Excerpt) -> Iterator[Sighting]:
        return _sightings(list(self._archive.take(excerpt.orders)), [excerpt.transaction])


def _sightings(pieces: list[Dissected], cut_out: list[Transaction]) -> Iterator[Sighting]:
    places: dict[tuple[int, int], deque[Place]] = defaultdict(deque)
    for piece in pieces:
        for row, record in enumerate(piece.batch):
            places[record.channel, record.number].append(place_of(piece, row))
    records = announced(chain.from_iterable(piece.batch for piece in pieces), cut_out)
    result = replay_records(records, cut_out)
    diverged = {each.packet.track.coordinator for each in result.divergences}
    sound = {track.channel for track in result.reconstruction.tracks if track.coordinator not in diverged}
    latest = None
    for time_ns, _, _, item, number, channel in result.moments():
        if waiting := places.get((channel, number)):
            latest = waiting.popleft()
        elif latest and isinstance(item, Task) and item.inferred and channel in sound:
            yield Sighting(latest._replace(time_ns=max(time_ns, latest.time_ns)), channel, item)
