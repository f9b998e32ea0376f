"""A capture's images, with the checker's path through them. Every form of replay starts from this."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.path import Leg, paths_of
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.capture.events import Spawn, SpawnFailed
from flyology_scapy.capture.records import Record
from flyology_scapy.model.state import LATEST
from flyology_sim.replay.narration import Happening, Narrator
from flyology_sim.replay.tracks import Track, TrackPacket, tracks_in


class Course(NamedTuple):
    """What a coordinator did, for as long as the checker could follow it without a break."""

    first: Track  # the image of its first transaction
    legs: list[Leg]
    happenings: list[Happening]


class Reconstruction:
    """Each track has its assumed packets too. `packets` has only the recorded ones."""

    def __init__(self, records: Iterable[Record], paths: Iterable[list[Leg]]) -> None:
        paths = list(paths)
        starts = {leg.episode.began.order for legs in paths for leg in legs if leg.episode.began}
        self.tracks, self.packets = tracks_in(records, starts)
        self._by_channel: dict[int, list[Track]] = defaultdict(list)
        for track in self.tracks:
            self._by_channel[track.channel].append(track)
        self._spawned = {
            each for each in self.tracks if isinstance(each.packets[0].item, Spawn | SpawnFailed)
        }
        self.courses = [course for legs in paths if (course := self._course(legs))]
        happenings = (each for course in self.courses for each in course.happenings)
        self.assumed = [each.what for each in happenings if type(each.what) is TrackPacket]
        for packet in reversed(self.assumed):
            packet.track.packets.insert(0, packet)
        for track in {packet.track for packet in self.assumed}:
            track.packets.sort(key=attrgetter("order"))

    def packet_at(self, place: Place) -> TrackPacket:
        """The place may be one in a longer capture, from which these packets were cut."""
        packets = self._by_number.get((place.file, place.packet)) or self.packets[-1:]
        return next((each for each in packets if each.order == place.order), packets[-1])

    @cached_property
    def _by_number(self) -> dict[tuple[int, int], list[TrackPacket]]:
        """One TCP segment may hold several frames."""
        numbered = defaultdict(list)
        for packet in self.packets:
            numbered[packet.file, packet.number].append(packet)
        return numbered

    def _images(self, episode: Episode) -> dict[int, Track]:
        """The tracks, by their numbers in the model."""
        images = {}
        for image in episode.by_channel.values():
            tracks = self._by_channel[image.id]
            last = episode.last.order if episode.last else 0
            begun = bisect_right(tracks, last, key=lambda track: track.packets[0].order)
            if begun and tracks[begun - 1].authority:
                images[image.number] = tracks[begun - 1]
        return images

    def _course(self, legs: list[Leg]) -> Course | None:
        first = self._images(legs[0].episode).get(LATEST)
        if not (first and first.authority):
            return None
        narrator = Narrator(first.authority, self._spawned)
        for leg, following in zip(legs, (*legs[1:], None), strict=True):
            narrator.tell(leg, self._images(leg.episode), following and following.episode.first)
        return Course(first, legs, narrator.happenings)


def reconstruct(records: Iterable[Record]) -> Reconstruction:
    records = list(records)
    return Reconstruction(records, paths_of(records)[1])
