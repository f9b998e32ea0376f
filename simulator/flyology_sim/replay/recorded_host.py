"""A host that answers the model coordinator from a capture, and holds all that it does against the capture.

The coordinator sees only what was recorded before its own next action. What no recorder sees (a deadline, a
token, how soon an exit was noticed) is a choice, with a cost that grows as the choice gets less likely.
"""

from collections.abc import Generator
from errno import ENOENT, EPIPE
from types import coroutine
from typing import NoReturn

from flyology_scapy.capture.events import (
    Call,
    Carried,
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Killer,
    Spawn,
    SpawnFailed,
    Unread,
    authority_of,
)
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.hosts.interface import SIGKILL, Listener
from flyology_sim.hosts.journal import KIND_OFFSET, Fired, Item, Journal
from flyology_sim.images import DescriptorFault, Fault, Image
from flyology_sim.kernel.core import NEVER, Kernel
from flyology_sim.kernel.waiting import Token
from flyology_sim.replay.damage import damages, frames_from, occurrence_of
from flyology_sim.replay.findings import Cause, Divergence, Incident, Moment, Note
from flyology_sim.replay.tracks import Life, Packet, Track

_KILLED = Exit(0, SIGKILL, Killer.Coordinator)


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


class RecordedProcess:
    """An image and both its lanes, as the capture shows them to the coordinator."""

    STATE = ("frames_read", "frames_sent", "offset", "is_killed", "is_closed")
    stderr = b""

    def __init__(self, host: "RecordedHost", track: Track) -> None:
        self._host, self.track, self.number = host, track, track.number
        self._said: list[Packet] = []
        self._data: list[bytes] = []
        self._late: set[int] = set()  # frames that the recorder saw lie unread, and until when
        self._unread_until = 0
        self._eof: Packet | None = None
        self._exit: Packet | None = None
        self._close: Packet | None = None
        self._last_command = 0
        for packet in track.packets:
            self._learn(packet)
        self.frames_read = self.frames_sent = self.offset = 0
        self.is_killed = self.is_closed = False

    def _learn(self, packet: Packet) -> None:
        item = packet.item
        if type(item) is bytes:
            if packet.sender is Sender.Agent:
                self._said.append(packet)
                self._data.append(item)
            else:
                self._last_command = packet.at
        elif type(item) is Exit:
            self._exit, self._eof = packet, self._eof or packet
        elif type(item) is Close and packet.sender is Sender.Agent:
            self._eof = self._eof or packet
        elif type(item) is Close and item.how is Closing.Closed:
            self._close = self._close or packet
        elif type(item) is Unread:
            length, index = item.length, len(self._data)
            while length > 0 and index:
                index -= 1
                length -= len(self._data[index])
                self._late.add(index)
            self._unread_until = packet.at

    @property
    def control(self) -> "RecordedProcess":
        return self

    @property
    def capability(self) -> "_CapabilityLane":
        return _CapabilityLane(self._host, self)

    def watch(self) -> None: ...
    def shutdown_write(self) -> None: ...

    def readable(self) -> bool:
        host = self._host
        host.process = self
        if host.is_waiting or host.is_readable:
            return host.is_readable
        if self.frames_read < len(self._said) and self._said[self.frames_read].at < host.limit:
            lay_unread = self.frames_read in self._late and host.position <= self._unread_until
            host.is_waiting = host.choose(int(lay_unread or host.is_expired), int(not lay_unread)) == 1
        elif not self._is_gone(self._eof):
            host.is_waiting = True
        host.is_readable = not host.is_waiting
        return host.is_readable

    def read(self, size: int) -> bytes | None:
        host = self._host
        if not self.offset and not self.readable():
            return None
        if self.frames_read == len(self._said) or self._said[self.frames_read].at >= host.limit:
            host.happens(None)
            host.is_readable = False
            return b""
        data = self._data[self.frames_read]
        part, self.offset = data[self.offset : self.offset + size], self.offset + size
        if self.offset >= len(data):
            host.passes(self._said[self.frames_read])
            self.frames_read, self.offset = self.frames_read + 1, 0
            host.is_readable = False
        return part

    def write(self, data: bytes) -> None:
        host = self._host
        if self.track in host.damageable and self._write_damaged(data):
            return
        if self.next_item() != data:
            self.refuse(data, Kind(data[KIND_OFFSET]))
        self.frames_sent += 1
        host.take()

    def next_item(self) -> bytes | Event | None:
        """The coordinator's next action, if it concerns this image."""
        action = self._host.action
        return action.item if action and action.track is self.track else None

    def _write_damaged(self, data: bytes) -> bool:
        host, kind, recorded = self._host, Kind(data[KIND_OFFSET]), self.next_item()
        sent = frames_from(self.track, Sender.Coordinator)
        earlier, fault = sent[: self.frames_sent], None
        if recorded == data:
            if sent[self.frames_sent + 1 :][:1] == [data]:
                fault = WireFault("repeat", kind, occurrence_of(kind, earlier))
        elif type(recorded) is bytes:
            fault = next(damages(data, [], recorded))._replace(occurrence=occurrence_of(kind, earlier))
        elif recorded == Close(Closing.Half_Closed):
            fault = WireFault("cut", kind, occurrence_of(kind, earlier))
        elif host.choose(0, 1):
            fault = WireFault("drop", kind, occurrence_of(kind, earlier))
        if fault is None:
            return False
        host.process = self
        host.happens(None, fault=fault)
        for piece in fault.apply(data):
            if piece.data and type(self.next_item()) is bytes:
                self.frames_sent += 1
                host.take()
            if piece.closes and self.next_item() == Close(Closing.Half_Closed):
                host.take()
        return True

    def refuse(self, sent: bytes | Descriptor, kind: Kind | None) -> NoReturn:
        """The capture lacks what is being sent. A send that fails is not recorded."""
        host = self._host
        host.process = self
        if self._last_command < host.limit and self._is_gone(self._eof):
            host.happens(Cause.Failed_Send, kind)
            raise BrokenPipeError(EPIPE, "Broken pipe")
        host.fail(sent, self)

    def close(self) -> None:
        host, close = self._host, self._close
        if self.is_closed:
            return
        self.is_closed, host.is_waiting, host.is_readable = True, False, False
        if close is host.action and close:
            host.take()
        elif (host.life.is_fully_seen and host.action) or self._last_command >= host.limit:
            host.fail(Close(), self)
        elif close:
            host.excuse(close)

    def kill(self, killer: Killer) -> None:
        host, end = self._host, self._exit
        if self._last_command >= host.limit:
            host.fail(_KILLED, self)
        self.is_killed = True
        if end and end.is_action:
            host.excuse(end)

    def poll(self) -> Exit | None:
        host, end = self._host, self._exit
        if self.is_killed:
            return _KILLED
        if host.is_peeking or host.is_waiting:
            return None
        how = end.item if end and type(end.item) is Exit else None
        if host.is_reconciling:
            if self._last_command >= host.limit or not self._is_gone(end if how else self._eof):
                return None
            host.process = self
            host.happens(Cause.Death_Noticed)
            return how or Exit(1)
        host.process = self
        if how is None and not host.life.is_fully_seen:
            return Exit(0)  # as the checker does, take the last reply for a clean exit
        if end and self._is_gone(end):
            host.passes(end)
            if how and how.signal:
                host.happens(None)
            return how
        host.is_waiting = True
        return None

    def _is_gone(self, end: Packet | None) -> bool:
        """Has the coordinator learnt of this end? A recorder may log it after the coordinator's reaction."""
        host = self._host
        if end is None:
            return (
                self.track.recorder is Recorder.Unknown and host.action is not None and host.choose(0, 2) == 1
            )
        if end.at < host.limit:
            is_own_doing = type(end.item) is Exit and end.item.killer is Killer.Unknown  # or may be
            return host.choose(0, 0 if is_own_doing else 1) == 0
        if host.action is not self._close and host.action is not end:
            return False
        is_crash = type(end.item) is Exit and end.item.signal and end.item.killer is Killer.Other
        return host.choose(*((1, 0) if is_crash else (0, 1))) == 1


class _CapabilityLane:
    def __init__(self, host: "RecordedHost", process: RecordedProcess) -> None:
        self._host, self._process = host, process

    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        host, process = self._host, self._process
        recorded, sent = process.next_item(), Descriptor(len(carried), carried[0], marker)
        if recorded not in (sent, sent._replace(carried=Carried.Unknown)):
            if type(recorded) is not Descriptor or process.track not in host.damageable:
                process.refuse(sent, None)
            host.happens(
                None, fault=DescriptorFault((recorded.carried,) * recorded.descriptors, recorded.marker)
            )
        host.take()

    def receive(self) -> None: ...
    def watch(self) -> None: ...
    def shutdown_write(self) -> None: ...
    def close(self) -> None: ...


class _NoListener:
    def accept(self) -> None: ...
    def watch(self) -> None: ...
    def close(self) -> None: ...


class RecordedHost:
    STATE = ("_cursor", "_excused", "action", "limit", "position")

    def __init__(self, life: Life, damageable: frozenset[Track]) -> None:
        self.life, self.damageable = life, damageable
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

    def excuse(self, action: Packet) -> None:
        """Take an action that the recorder may have logged out of turn."""
        if action.at >= self.limit:
            self._excused |= {action}
            self.is_waiting = False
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
        counts, is_first = (process.frames_read, process.frames_sent), not self.has_sent
        place = kind, self.time_ns, is_first, process is self.candidate
        self.incidents += (Incident(cause, fault, process.track, *counts, *place),)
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
