"""A shape of episode that the checker has judged, and the transactions that repeat it."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from flyology_scapy.analysis.check.episodes import EXECUTABLE_OFFSET, Episodes
from flyology_scapy.analysis.check.resting import NAME
from flyology_scapy.analysis.check.results import ImageTask, Place, Transaction
from flyology_scapy.capture.batch import Ints
from flyology_scapy.protocol.frame import Authority


class Model(NamedTuple):
    """The transaction that the checker gave for one episode, and which row each of its places was."""

    transaction: Transaction
    rows: dict[int, int]  # a place's order -> its row in the episode


def _made(value_class: Any, *columns: Any) -> list[Any]:
    return list(map(tuple.__new__, repeat(value_class), zip(*columns, strict=False)))


class Repeats:
    """Transactions that are only built if someone asks for more than their number."""

    def __init__(self, model: Model, episodes: Episodes, indices: list[int], actives: list[bytes]) -> None:
        self.model, self._episodes, self._indices, self._actives = model, episodes, indices, actives

    def __len__(self) -> int:
        return len(self._indices)

    def of_upgrade(self, upgrade: int) -> list[Transaction]:
        return (
            [t for t in self if t.authority.upgrade == upgrade] if upgrade in self._episodes.upgrades else []
        )

    def __iter__(self) -> Iterator[Transaction]:
        like, episodes = self.model.transaction, self._episodes
        firsts = episodes.firsts[self._indices]
        wanted = {like.start, like.decided, like.end, *(place for _, place in like.timeline)}
        places = {place: self._places(firsts + self.model.rows[place.order]) for place in wanted}
        channels, *authority = episodes.names[self._indices].view(">u8").T.tolist()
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
            channels, *authority = zip(*map(NAME.unpack_from, self._actives), strict=True)
            columns |= {"previous": _made(Authority, *authority), "previous_channel": channels}
            generations[like.previous.candidate] = authority[2]
        if like.tasks:
            tasks = (_made(ImageTask, generations[image], repeat(task)) for image, task in like.tasks)
            columns["tasks"] = zip(*tasks, strict=True)
        return iter(_made(Transaction, *columns.values()))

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
