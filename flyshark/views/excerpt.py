"""The records and task events of the transactions that a view draws."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flyology_scapy.analysis.check.results import ImageTask, Place, Transaction
from flyology_scapy.analysis.dissection import Dissected
from flyology_scapy.analysis.narrow import belonging_to
from flyology_scapy.capture.batch import Ints, Mask
from flyology_scapy.capture.events import EventType, Task
from flyology_scapy.capture.records import IMAGE_MASK
from flyshark.views.archive import Archive

ROWS_AT_EACH_END = 50
ROWS_AROUND_TROUBLE = 3
TASKS_REMEMBERED = 10_000  # as many as the checker lists


class Sighting(NamedTuple):
    """A task event. An inferred one has no packet: its place is that of the packet that it follows."""

    place: Place
    channel: int
    task: Task


class Life(NamedTuple):
    """`began` is None if the capture lacks it, and `ended` if no result was published."""

    channel: int
    task: Task
    began: Sighting | None
    ended: Sighting | None


class Excerpt:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.orders: Ints = np.zeros(0, np.int64)
        self.lives: dict[tuple[int, bytes], Life] = {}

    def read(self, piece: Dissected) -> None:
        each, batch, orders = self.transaction, piece.batch, piece.indices
        if orders[0] > each.end.order + 1:
            return
        if orders[-1] >= each.start.order - 1:
            # The operator's call comes just before the first record, and its return just after the last.
            is_operator = batch.channel == each.channel & ~IMAGE_MASK
            is_call = _is_event(piece, EventType.Call) & (orders == each.start.order - 1)
            is_return = _is_event(piece, EventType.Return) & (orders == each.end.order + 1)
            wanted = belonging_to(each, batch, orders) | (is_operator & (is_call | is_return))
            self.orders = np.append(self.orders, orders[wanted])
        is_ours = (batch.channel == each.channel) | (batch.channel == (each.previous_channel or each.channel))
        tasks = piece.take(is_ours & _is_event(piece, EventType.Task))
        for row, event in tasks.events.items():
            if isinstance(event, Task):
                self.see(Sighting(place_of(tasks, row), tasks.batch.channel.item(row), event))

    def see(self, sighting: Sighting) -> None:
        each, (place, channel, task) = self.transaction, sighting
        is_early, key = place.order < each.start.order, (channel, task.name)
        if place.order > each.end.order or channel not in (each.channel, each.previous_channel):
            return
        if is_early and (task.cause or channel == each.channel):
            self.lives.pop(key, None)
        elif key in self.lives or len(self.lives) < TASKS_REMEMBERED:
            began = (self.lives[key].began if key in self.lives else None) if task.cause else sighting
            self.lives[key] = Life(channel, task, began, sighting if task.cause else None)

    def entry(self, life: Life) -> ImageTask:
        each = self.transaction
        image = each.previous if each.previous and life.channel != each.channel else each.authority
        return ImageTask(image.candidate, life.task)

    def drawn(self, troubles: Iterable[int]) -> Ints:
        """The orders to draw: all of them, or both ends and what lies around each trouble."""
        count = len(self.orders)
        kept = np.zeros(count, np.bool_)
        kept[:ROWS_AT_EACH_END] = kept[-ROWS_AT_EACH_END:] = True
        for order in (self.transaction.decided.order, *troubles):
            at = int(self.orders.searchsorted(order))
            kept[max(at - ROWS_AROUND_TROUBLE, 0) : at + ROWS_AROUND_TROUBLE + 1] = True
        return self.orders[kept]


def excerpts(archive: Archive, transactions: Sequence[Transaction], since: int = 0) -> list[Excerpt]:
    """Tasks that were created before the order `since` may be missed."""
    found = list(map(Excerpt, transactions))
    for piece in archive.pieces(since - 1, max((each.end.order + 1 for each in transactions), default=-1)):
        for excerpt in found:
            excerpt.read(piece)
    return found


def place_of(dissected: Dissected, row: int) -> Place:
    batch = dissected.batch
    return Place(
        *(column.item(row) for column in (dissected.indices, batch.time_ns, batch.file, batch.number))
    )


def _is_event(piece: Dissected, event_type: EventType) -> Mask:
    batch = piece.batch
    found: Mask = batch.is_event & (batch.length > 1) & (batch.buffer[batch.start + 1] == event_type)
    return found
