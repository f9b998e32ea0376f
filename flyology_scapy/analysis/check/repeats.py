"""Episodes that repeat one that the checker has judged. Their results are built only if someone asks."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from flyology_scapy.analysis.check.episode import Episode, Outlook
from flyology_scapy.analysis.check.explanations import explain
from flyology_scapy.analysis.check.followed import sighting_of
from flyology_scapy.analysis.check.gate import gravity_of, subject_of
from flyology_scapy.analysis.check.judgement import Judgement
from flyology_scapy.analysis.check.results import ImageTask, Place, Result, Transaction
from flyology_scapy.analysis.check.seen_image import NAME
from flyology_scapy.analysis.check.shapes import EXECUTABLE_OFFSET, Episodes
from flyology_scapy.capture.batch import Ints
from flyology_scapy.capture.records import recorder_of
from flyology_scapy.protocol.frame import Authority

Instance = tuple[
    int, tuple[bytes, ...]
]  # an episode's index in its round, and its earlier images' identities


def rebuilt(episodes: Episodes, outlook: Outlook, instance: Instance) -> Episode:
    index, identities = instance
    episode = Episode(recorder_of(episodes.channels[index]), outlook, identities)
    for record, event, place in map(sighting_of, *episodes.records(index)):
        if episode.began is None:
            episode.begin(record.channel, place, has_spawn=record.is_event)
        episode.add(record, event, place)
    return episode


class Pattern:
    """One shape of episode, with one judgement. `example` is the result of one such episode."""

    def __init__(self, episode: Episode, judgement: Judgement, orders: list[int]) -> None:
        self.outlook, self.judgement = episode.outlook, judgement
        self.example = like, findings = explain(episode, judgement)
        self.instances: list[Instance] = []
        self.gravity = gravity_of(subject_of(self.example))
        # The results of a plain pattern differ only in their ids and places.
        self.is_plain = bool(like and not (findings or like.troubled or any(map(str.isdigit, like.cause))))
        if like and self.is_plain:
            self.rows = {order: row for row, order in enumerate(orders)}
            self.previous = episode.by_channel[like.previous_channel or like.channel].number - 1
            self.is_plain = not like.previous or like.previous.candidate != like.authority.candidate

    def take(self, episodes: Episodes) -> "Repeats":
        """The instances that were found in this round."""
        instances, self.instances = self.instances, []
        return Repeats(self, episodes, instances)


def _made(value_class: Any, *columns: Any) -> list[Any]:
    return list(map(tuple.__new__, repeat(value_class), zip(*columns, strict=False)))


class Repeats:
    def __init__(self, pattern: Pattern, episodes: Episodes, instances: list[Instance]) -> None:
        self.pattern, self._episodes, self._instances = pattern, episodes, instances

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def first_order(self) -> int:
        """Of any record of its round."""
        return self._episodes.first_order

    def earliest(self) -> tuple[int, "Repeats"]:
        """The one that begins first, and the order of its first record."""
        orders, bounds = self._episodes.orders, self._episodes.bounds
        instance = min(self._instances, key=lambda each: orders[bounds[each[0]]])
        return int(orders[bounds[instance[0]]]), Repeats(self.pattern, self._episodes, [instance])

    def of_upgrade(self, upgrade: int) -> "Repeats":
        """Those that have an image with this upgrade id."""
        upgrades = self._episodes.upgrades
        instances = [
            (index, identities)
            for index, identities in self._instances
            if upgrades[index] == upgrade
            or (
                self.pattern.example.findings
                and any(NAME.unpack_from(each)[2] == upgrade for each in identities)
            )
        ]
        return Repeats(self.pattern, self._episodes, instances)

    def results(self) -> Iterator[Result]:
        pattern = self.pattern
        if pattern.is_plain and self._instances:
            return iter(_made(Result, self._transactions(), repeat(())))
        return (
            explain(rebuilt(self._episodes, pattern.outlook, each), pattern.judgement)
            for each in self._instances
        )

    def _transactions(self) -> list[Transaction]:
        pattern, episodes = self.pattern, self._episodes
        like, indices = pattern.example.transaction, [index for index, _ in self._instances]
        assert like
        firsts = episodes.firsts[indices]
        wanted = {like.start, like.decided, like.end, *(place for _, place in like.timeline)}
        places = {place: self._places(firsts + pattern.rows[place.order]) for place in wanted}
        channels, *authority = episodes.names[indices].view(">u8").T.tolist()
        columns: dict[str, Any] = {name: repeat(value) for name, value in like._asdict().items()}
        columns |= {name: places[getattr(like, name)] for name in ("start", "decided", "end")}
        columns |= {"authority": _made(Authority, *authority), "channel": channels}
        columns["timeline"] = zip(
            *(zip(repeat(phase), places[at]) for phase, at in like.timeline), strict=True
        )
        if episodes.batch.is_event[firsts[0]]:
            columns["executable"] = self._executables(firsts)
        generations = {like.authority.candidate: authority[2]}
        if like.previous:
            names = (NAME.unpack_from(identities[pattern.previous]) for _, identities in self._instances)
            channels, *authority = zip(*names, strict=True)
            columns |= {"previous": _made(Authority, *authority), "previous_channel": channels}
            generations[like.previous.candidate] = authority[2]
        if like.tasks:
            tasks = (_made(ImageTask, generations[image], repeat(task)) for image, task in like.tasks)
            columns["tasks"] = zip(*tasks, strict=True)
        return _made(Transaction, *columns.values())

    def _places(self, rows: Ints) -> list[Place]:
        batch = self._episodes.batch
        columns = (self._episodes.orders, batch.time_ns, batch.file, batch.number)
        return _made(Place, *(np.take(column, rows).tolist() for column in columns))

    def _executables(self, spawns: Ints) -> list[bytes]:
        batch = self._episodes.batch
        starts, view = batch.start[spawns], batch.buffer.data
        bounds = zip(
            (starts + EXECUTABLE_OFFSET).tolist(), (starts + batch.length[spawns]).tolist(), strict=True
        )
        return [view[start:end].tobytes() for start, end in bounds]
