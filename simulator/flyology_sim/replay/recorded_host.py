"""A host that answers the model coordinator from a capture, and holds all that it does against the capture.

The coordinator sees only what was recorded before its own next action. What no recorder sees (a deadline, a
token, how soon an exit was noticed) is a choice, with a cost that grows as the choice gets less likely.
"""

from collections.abc import Generator
from errno import ENOENT
from types import coroutine
from typing import NoReturn

from flyology_scapy.capture.events import (
    Call,
    Event,
    Spawn,
    SpawnFailed,
    authority_of,
)
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.hosts.journal import Fired, Item, Journal
from flyology_sim.images import Fault, Image
from flyology_sim.kernel.core import NEVER, Kernel
from flyology_sim.kernel.waiting import Token
from flyology_sim.replay.findings import Cause, Divergence, Incident, Moment, Note
from flyology_sim.replay.recorded_image import LOOSENESS, RecordedProcess
from flyology_sim.replay.tracks import Life, Packet, Track


class Mismatch(Exception):
    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence


class CaptureEnded(Exception):
    """The coordinator goes on, past the last packet."""


class _Clock(Kernel):
    """Nothing that is not visible now can come before the next action, so a wait only ends by time."""

    __slots__ = ("host",)
    host: "RecordedHost"

    @coroutine
    def park(self, until_ns: int = NEVER) -> Generator[None, None, None]:
        self.host.give_up(until_ns)
        yield from ()


class _Notes(Journal):
    __slots__ = ("host",)
    host: "RecordedHost"

    def add(self, image: int, item: Item, sender: Sender = Sender.Agent) -> None:
        self.host.note(item)


class ChosenToken(Token):
    __slots__ = ("_host",)

    def __init__(self, host: "RecordedHost") -> None:
        super().__init__(host.kernel)
        self._host = host

    @property
    def requested(self) -> bool:
        host = self._host
        if self.at_ns == NEVER and host.process and host.choose(0, 1):
            self.request()
        return self.at_ns < NEVER

    def request(self) -> None:
        self.at_ns = 0
        if self._host.process:
            self._host.happens(Cause.Token)

    def watch(self) -> None:
        self._host.token = self


class _NoListener:
    def accept(self) -> None: ...
    def watch(self) -> None: ...
    def close(self) -> None: ...


class RecordedHost:
    STATE = ("_cursor", "_excused", "action", "limit", "position")

    def __init__(self, life: Life, damageable: frozenset[Track]) -> None:
        self.life, self.damageable = life, damageable
        self.is_loose = life.own.recorder is Recorder.Tcp
        self.kernel, self.journal = _Clock(), _Notes(Kernel())
        self.kernel.host = self.journal.host = self
        self.actions = [packet for packet in life.packets if packet.is_action]
        self._cursor = self.limit = self.position = 0
        self._excused: frozenset[Packet] = frozenset()
        self.action: Packet | None = None
        self._advance(0)
        self.begin(())

    @property
    def progress(self) -> int:
        return self._cursor + len(self._excused)

    def begin(self, choices: tuple[int, ...]) -> None:
        """Start an operation. Past these choices, the cheapest is taken and the other kept in `forks`."""
        self.kernel.now_ns = self.cost = 0
        self.choices, self._chosen = list(choices), 0
        self.forks: list[tuple[int, int]] = []  # the index of a choice, and the cost if it goes the other way
        self.notes: list[Note] = []
        self.incidents: tuple[Incident, ...] = ()
        self.spawned: Track | None = None
        self.process: RecordedProcess | None = None
        self.candidate: object = None  # as of the latest reconciling
        self.token: ChosenToken | None = None
        self.is_waiting = self.is_expired = self.is_reconciling = self.is_peeking = self.is_readable = False
        self.time_ns = self.life.packets[min(self.limit, len(self.life.packets) - 1)].time_ns
        self.position = self.limit
        self.has_sent = self._has_given_up = False

    def choose(self, *costs: int) -> int:
        """One of two ways."""
        if self._chosen == len(self.choices):
            self.choices.append(cheaper := int(costs[1] < costs[0]))
            self.forks.append((self._chosen, self.cost + costs[1 - cheaper]))
        choice = self.choices[self._chosen]
        self._chosen += 1
        self.cost += costs[choice]
        return choice

    def upcoming_start(self) -> Packet | None:
        """The next spawn, if no more comes before it than the ends of two images."""
        nearby = self.actions[self._cursor : self._cursor + 10]
        return next((action for action in nearby if isinstance(action.item, Spawn | SpawnFailed)), None)

    def take(self) -> None:
        assert self.action
        self.passes(self.action)
        self.has_sent |= type(self.action.item) is not Call
        self._has_given_up = False
        self.is_waiting = self.is_readable = False
        self._advance(self._cursor + 1)

    def takes(self, action: Packet) -> bool:
        """Take the action if it is the next, or, where order is loose, nearly so."""
        if action is self.action:
            self.take()
        elif self.is_loose and action.at < self.limit + LOOSENESS and self.choose(0, 1):
            self.excuse(action)
        else:
            return False
        return True

    def excuse(self, action: Packet) -> None:
        """Take an action that the recorder may have logged out of turn."""
        if action.at >= self.limit:
            self._excused |= {action}
            self.is_waiting = self.is_readable = False
            self._advance(self._cursor)

    def passes(self, packet: Packet) -> None:
        if packet.at >= self.position:
            self.position, self.time_ns = packet.at + 1, packet.time_ns

    def fail(self, expected: bytes | Event | None, process: RecordedProcess | None = None) -> NoReturn:
        if self.action is None:
            raise CaptureEnded
        if self._has_given_up:  # it is the wait that says most about the packet
            expected = None
        raise Mismatch(
            Divergence(self.action, Sender.Coordinator, expected, process.number if process else 0)
        )

    def give_up(self, deadline_ns: int) -> None:
        token, self.token = self.token, None
        if self.action is None or deadline_ns >= NEVER:
            self.fail(None)
        self.time_ns = self.life.packets[min(self.position, self.limit)].time_ns
        self._has_given_up = True
        if token and self.choose(0, 0):
            token.request()
            self.is_waiting = False
        else:
            self.kernel.now_ns, self.is_expired = deadline_ns, True
            self.happens(Cause.Deadline)

    def happens(self, cause: Cause | None, kind: Kind | None = None, fault: Fault | None = None) -> None:
        process = self.process
        assert process
        incident = Incident(
            cause, fault, process.track, process.frames_read, process.frames_sent, kind, self.time_ns,
            is_first=not self.has_sent, is_candidate=process is self.candidate,
        )  # fmt: skip
        self.incidents += (incident,)
        if item := Fired(fault) if fault else cause:
            self.note(item, process.track)

    def blur_interruptions(self) -> bool:
        """Where a deadline and a token look alike, claim neither."""
        blurred = [
            Note(before, moment._replace(item=Cause.Deadline_Or_Token))
            if moment.item is Cause.Deadline or moment.item is Cause.Token
            else Note(before, moment)
            for before, moment in self.notes
        ]
        is_changed, self.notes = blurred != self.notes, blurred
        return is_changed

    def note(self, item: Item | Cause, track: Track | None = None) -> None:
        track = track or self.life.own
        moment = Moment(self.time_ns, track.number, Sender.Coordinator, item, 0, track.channel)
        self.notes.append(Note(self.position, moment))

    def _advance(self, cursor: int) -> None:
        actions = self.actions
        while self._excused and actions[cursor] in self._excused:
            self._excused -= {actions[cursor]}
            cursor += 1
        self._cursor = cursor
        self.action = actions[cursor] if cursor < len(actions) else None
        self.limit = self.action.at if self.action else len(self.life.packets)

    def listen(self) -> _NoListener:
        return _NoListener()

    def connect(self, service_s: float) -> None: ...

    async def spawn(self, image: Image, authority: Authority) -> RecordedProcess:
        action = self.action
        item = action.item if action else None
        if not (action and isinstance(item, Spawn | SpawnFailed) and authority_of(item) == authority):
            self.fail(Spawn(*authority, 0, b""))
        self.spawned = action.track
        self.take()
        if type(item) is SpawnFailed:
            raise FileNotFoundError(ENOENT, "the executable cannot be run")
        self.process = RecordedProcess(self, action.track)
        return self.process
