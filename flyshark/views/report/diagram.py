"""One transaction, laid out twice: packet by packet downwards, and to scale from left to right."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from flyology_scapy.analysis.check.results import Finding, Place
from flyology_scapy.capture.events import Call, Close, Descriptor, Exit, Return, Spawn, Task
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Sender
from flyology_scapy.text import counted, duration, shown
from flyshark.views import wording
from flyshark.views.excerpt import Excerpt, Life, Sighting
from flyshark.views.report.packets import Packet, clipped
from flyshark.views.timeline import describe

LIFELINES = 8  # for each image
LABEL_LENGTH = 300
NOTABLE_WAIT_S = 0.1


class Row(NamedTuple):
    """`shape` is arrow, note, operator, task or gap. A gap and an inferred task have no packet."""

    place: Place
    shape: str
    text: str
    side: str = ""  # previous or candidate
    packet: Packet | None = None
    sighting: Sighting | None = None
    findings: Sequence[Finding] = ()


class Span(NamedTuple):
    """From row to row, and in percent of the time axis."""

    first: int
    last: int
    left: float
    width: float


class Stage(NamedTuple):
    phase: Phase
    took: str
    span: Span


class Lifeline(NamedTuple):
    life: Life
    side: str
    lane: int
    image: int
    name: str
    ending: str
    cause: str
    blamed: bool
    span: Span
    begins_inside: bool
    ends_later: bool  # than the time axis


class Diagram:
    def __init__(
        self, excerpt: Excerpt, packets: Sequence[Packet], findings: Mapping[int, list[Finding]]
    ) -> None:
        self.transaction = each = excerpt.transaction
        self._excerpt, self._packets, self._findings = excerpt, packets, findings
        self.images = {"previous": each.previous, "candidate": each.authority}
        self.has_clock = any(p.place.seconds_since(each.start) is not None for p in packets)
        self.is_to_scale = (each.decided.seconds_since(each.start) or 0) > 0
        self._lives = self._chosen_lives()
        self.tasks_left_out = len(excerpt.lives) - len(self._lives)
        self.rows = list(self._rows())
        self._orders = [row.place.order for row in self.rows]

    @property
    def took(self) -> str:
        return _took(self.transaction.decided.seconds_since(self.transaction.start))

    @cached_property
    def stages(self) -> list[Stage]:
        each = self.transaction
        spent, ends = dict(each.timings), [place for _, place in each.timeline[1:]] + [each.decided]
        return [
            Stage(phase, _took(spent[phase]), self._span(began, end, is_inclusive=False))
            for (phase, began), end in zip(each.timeline, ends, strict=False)
            if phase in spent
        ]

    @cached_property
    def lifelines(self) -> list[Lifeline]:
        each, lines = self.transaction, list[Lifeline]()
        rows = {row.sighting: at for at, row in enumerate(self.rows) if row.sighting}
        for life in self._lives:
            side, task = self._side(life.channel), life.task
            began = max(life.began.place, each.start) if life.began else each.start
            ended = life.ended.place if life.ended else self._exit_of(side) or each.end
            first, last, *scale = self._span(began, ended)
            if not (life.ended or self._exit_of(side)):
                last = len(self.rows) - 1
            begins_inside = life.began is not None and life.began.place >= each.start
            first = rows.get(life.began, first) if life.began and begins_inside else 0
            last = rows.get(life.ended, last) if life.ended else last
            lines.append(
                Lifeline(
                    life,
                    side,
                    lane=sum(line.side == side for line in lines),
                    image=self._excerpt.entry(life).image,
                    name=clipped(shown(task.name), LABEL_LENGTH),
                    ending=clipped(wording.task_ending(task), LABEL_LENGTH),
                    cause=ExitCause(task.cause).name if task.cause else "",
                    blamed=self._is_blamed(life),
                    span=Span(first, max(first, last), *scale),
                    begins_inside=begins_inside,
                    ends_later=ended > each.decided,
                )
            )
        return lines

    def lanes(self, side: str) -> int:
        return sum(line.side == side for line in self.lifelines)

    def image_span(self, side: str) -> Span:
        each = self.transaction
        span, exit = self._span(each.start, self._exit_of(side) or each.end), self._exit_of(side)
        return span._replace(
            first=0 if side == "previous" else span.first, last=span.last if exit else len(self.rows) - 1
        )

    def row_of(self, place: Place) -> int:
        return min(bisect_left(self._orders, place.order), len(self.rows) - 1)

    def time_of(self, row: Row) -> str:
        seconds = (row.place.time_ns - self.transaction.start.time_ns) / 1e9
        return "-" * (seconds < 0) + duration(abs(seconds)) if self.has_clock and row.packet else ""

    def _span(self, began: Place, ended: Place, is_inclusive: bool = True) -> Span:
        left, right = self._percent(began), self._percent(ended)
        first, last = self.row_of(began), self.row_of(ended) - (not is_inclusive)
        return Span(first, max(first, last), round(left, 3), round(max(right - left, 0), 3))

    def _percent(self, place: Place) -> float:
        ends = (self.transaction.start, place, self.transaction.decided)
        low, at, high = (each.time_ns if self.is_to_scale else self.row_of(each) for each in ends)
        return min(max(100 * (at - low) / max(high - low, 1), 0), 100)

    def _side(self, channel: int) -> str:
        return "candidate" if channel == self.transaction.channel else "previous"

    def _is_blamed(self, life: Life) -> bool:
        return self._excerpt.entry(life) in self.transaction.blamed_tasks

    def _exit_of(self, side: str) -> Place | None:
        exits = (p for p in self._packets if isinstance(p.event, Exit))
        return next((p.place for p in exits if self._side(p.record.channel) == side), None)

    def _chosen_lives(self) -> list[Life]:
        def is_plain(life: Life) -> tuple[bool, bool]:
            return not self._is_blamed(life), life.task.cause in (0, ExitCause.Normal_Completion)

        chosen = []
        for channel in dict.fromkeys((self.transaction.channel, self.transaction.previous_channel)):
            lives = [life for life in self._excerpt.lives.values() if life.channel == channel]
            kept = set(sorted(lives, key=is_plain)[:LIFELINES])
            chosen += [life for life in lives if life in kept]
        return chosen

    def _rows(self) -> Iterator[Row]:
        sightings = [each for life in self._lives for each in (life.began, life.ended) if each]
        start = self.transaction.start.order
        waiting = deque(sorted((each for each in sightings if each.place.order >= start), key=_by_time))
        for packet, after in zip_longest(self._packets, self._packets[1:]):
            row = self._row(packet)
            if isinstance(packet.event, Task) and waiting and waiting[0].place == packet.place:
                row = row._replace(sighting=waiting.popleft())
            yield row
            gap = self._gap(packet.place, after.place) if after else ""
            while waiting and (after is None or waiting[0].place.order < after.place.order):
                place, channel, task = sighting = waiting.popleft()
                if gap and after and place.time_ns * 2 > packet.place.time_ns + after.place.time_ns:
                    yield Row(packet.place, "gap", gap)
                    gap = ""
                if task.inferred:
                    yield Row(packet.place, "task", _task_text(task), self._side(channel), None, sighting)
            if gap:
                yield Row(packet.place, "gap", gap)

    def _gap(self, before: Place, after: Place) -> str:
        low, high = self._excerpt.orders.searchsorted([before.order, after.order]).tolist()
        if high - low > 1:
            return f"{counted(high - low - 1, 'packet')} left out"
        seconds = after.seconds_since(before) or 0
        return f"{duration(seconds)} later" if seconds >= NOTABLE_WAIT_S else ""

    def _row(self, packet: Packet) -> Row:
        record, event = packet.record, packet.event
        item = event if record.is_event else record.data
        label, text = ("", "") if item is None else describe(record.sender, item)
        text = text.removeprefix("> " if record.sender is Sender.Coordinator else "< ")
        shape, side = "note", self._side(record.channel)
        if isinstance(event, Task):
            shape, text = "task", _task_text(event)
        elif isinstance(event, Call | Return):
            shape, side, text = "operator", "", f"{label} {text}"
        elif not record.is_event:
            shape = "arrow"
        else:
            shape = "arrow" if isinstance(event, Spawn | Descriptor) else "note"
            text = text if isinstance(event, Close) else f"{label} {text.removesuffix(': Unknown')}"
            text = text if label else packet.summary.info
        findings = self._findings.get(packet.place.order, ())
        return Row(packet.place, shape, clipped(text, LABEL_LENGTH), side, packet, None, findings)


def _by_time(sighting: Sighting) -> tuple[Place, bool]:
    return sighting.place, bool(sighting.task.cause)


def _task_text(task: Task) -> str:
    return clipped(
        f"{shown(task.name)} {wording.task_ending(task) if task.cause else 'created'}", LABEL_LENGTH
    )


def _took(seconds: float | None) -> str:
    return "" if seconds is None else duration(seconds)
