"""What one episode's records show of one image, and the little of it that later episodes need."""

from struct import Struct
from typing import NamedTuple

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.channel import Breach, Channel
from flyology_scapy.analysis.check.observations import Observation, Sign
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.capture import events
from flyology_scapy.capture.events import Closing, Event, Exit, Killer, Reached, Task, authority_of
from flyology_scapy.capture.records import recorder_of
from flyology_scapy.model.sight import ABILITIES
from flyology_scapy.model.state import Flaw
from flyology_scapy.protocol.conversation import DONE, Position
from flyology_scapy.protocol.frame import Authority, Frame
from flyology_scapy.protocol.payloads import Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import Compensation, Kind, Sender

MAXIMUM_TASKS = 10_000  # per image; later ones are not listed

# An identity is an image's name, which is its channel and its authority, then its provision if it is known.
NAME = Struct(">QQQQ")
CHANNEL_SIZE = 8

# A lost record looks like these, so the tracker decides whether they are reported.
SUSPICIONS = (rules.SEQUENCE_GAP, rules.UNEXPECTED_FRAME, rules.HANDOFF_UNEXPECTED, rules.HANDOFF_MISSING)
_FLAWS = {
    **dict.fromkeys(
        (*rules.FRAME_RULES.values(), rules.AUTHORITY_MISMATCH, rules.SEQUENCE_REPEAT), Flaw.Header
    ),
    **dict.fromkeys((*rules.PAYLOAD_RULES.values(), rules.PROOF_MISMATCH), Flaw.Payload),
    **dict.fromkeys((rules.WRONG_SENDER, rules.UNUSED_KIND), Flaw.Payload),
}
_KILLS = {Killer.Other: Sign.Signal, Killer.Coordinator: Sign.Kill, Killer.Unknown: Sign.Anyones_Kill}


class ImageShape(NamedTuple):
    """All that an image's next records are judged by, apart from its identity."""

    positions: tuple[Position, ...]
    expected: tuple[int | None, ...]
    listener_due: bool
    tainted: bool
    reported: tuple[Rule, ...]
    is_watched: bool
    is_closed: bool
    exit: Exit | None
    failure: bytes | None
    tasks: tuple[Task, ...]


class SeenImage:
    """`number` is its name in the model. Whatever was never seen keeps the default that stands here."""

    executable = b""
    provision = b""
    spawn_failure: bytes | None = None
    is_watched = False  # the recorder showed its process, and so would show its end
    is_closed = False  # by the coordinator
    exit: Exit | None = None
    failure: bytes | None = None
    closed: Place | None = None
    ended: Place | None = None  # its exit, or its hanging up
    last_command: Place | None = None
    last_reply: Place | None = None
    has_hole = False
    _has_unread = False

    def __init__(self, channel_id: int, number: int) -> None:
        self.id, self.number = channel_id, number
        self.channel = Channel(recorder_of(channel_id))
        self.sent: dict[Kind, Place] = {}
        self.timeline: list[tuple[Position, Place]] = []
        self.tasks: dict[bytes, Task] = {}
        self.task_ends: dict[bytes, Place] = {}
        self.breaches: list[tuple[Place, Breach]] = []
        self.suspicions: dict[Place, Breach] = {}
        self._last_frames: list[tuple[Kind, int] | None] = [None, None]

    @classmethod
    def recalled(cls, identity: bytes, shape: ImageShape | None, number: int) -> "SeenImage":
        channel_id, *authority = NAME.unpack_from(identity)
        image = cls(channel_id, number)
        channel = image.channel
        channel.authority, image.provision = Authority(*authority), identity[NAME.size :]
        if shape:
            channel.positions, expected, channel.listener_due, channel.tainted, channel.reported = shape[:5]
            image.is_watched, image.is_closed, image.exit, image.failure, tasks = shape[5:]
            channel.expected, image.tasks = list(expected), {task.name: task for task in tasks}
        return image

    @property
    def identity(self) -> bytes:
        return NAME.pack(self.id, *self.authority) + self.provision

    @property
    def shape(self) -> ImageShape:
        channel = self.channel
        return ImageShape(
            channel.positions, tuple(channel.expected), channel.listener_due, channel.tainted,
            channel.reported, self.is_watched, self.is_closed, self.exit,
            self.failure, tuple(self.tasks.values()),
        )  # fmt: skip

    @property
    def authority(self) -> Authority:
        assert self.channel.authority
        return self.channel.authority

    @property
    def is_over(self) -> bool:
        """Nothing more will be asked of it."""
        has_ended = self.is_closed or self.exit or self.ended or self.spawn_failure is not None
        return bool(has_ended) or self.channel.positions[0].state in DONE

    @property
    def has_error(self) -> bool:
        return any(
            breach.rule.severity >= Severity.failure and breach.rule is not rules.STRAY_PAYLOAD
            for _, breach in self.breaches
        )

    def frame(self, place: Place, sender: Sender, data: bytes) -> Observation | None:
        channel = self.channel
        if self.provision and channel.proof is None:
            _, provision = decode_payload(Kind.Provision, self.provision)
            channel.proof = encode_payload(provision.proof) if isinstance(provision, Provision) else None
        frame, breach = channel.frame(sender, data)
        flaw = self._flaw(place, sender, frame, breach) if breach else Flaw.Sound
        if frame is None:
            return self._observed(sender, None, 0, flaw)
        kind, payload = frame.kind, frame.payload
        self._last_frames[sender] = kind, frame.sequence
        if sender is Sender.Agent and self.is_closed:
            return None
        self.sent.setdefault(kind, place)
        if not self.timeline or self.timeline[-1][0].phase is not channel.positions[0].phase:
            self.timeline.append((channel.positions[0], place))
        if sender is Sender.Coordinator:
            self.last_command = place
        else:
            self.last_reply = place
        if kind is Kind.Provision and flaw is Flaw.Sound and not self.provision:
            self.provision = payload
        elif kind is Kind.Failure_Message and sender is Sender.Agent and self.failure is None:
            self.failure = payload
        elif kind is Kind.Shutdown_Message:  # an agent takes it for Drain
            kind = Kind.Drain_Message
        seen = self._observed(sender, kind, frame.sequence, flaw)
        if (
            kind is Kind.Compensation_Message
            and flaw is Flaw.Sound
            and len(payload) == 1
            and 0 < payload[0] <= max(Compensation)
        ):
            return seen._replace(compensation=Compensation(payload[0]))
        return seen._replace(had_unread=self._take_unread()) if kind is Kind.Drain_Message else seen

    def _observed(self, sender: Sender, kind: Kind | None, sequence: int, flaw: Flaw) -> Observation:
        sign = Sign.Reply if sender is Sender.Agent else Sign.Command
        return Observation(sign, self.number, kind, sequence if flaw is Flaw.Sound else 0, flaw)

    def _flaw(self, place: Place, sender: Sender, frame: Frame | None, breach: Breach) -> Flaw:
        is_news = self.note(place, breach)
        if (
            frame
            and (frame.kind, frame.sequence) == self._last_frames[sender]
            and breach.rule is rules.SEQUENCE_REPEAT
        ):
            return Flaw.Copy
        if not (is_news or frame is None or any(each.rule in _FLAWS for _, each in self.breaches)):
            self.suspicions[place] = breach  # an earlier suspicion hid it, and may yet be excused
            return Flaw.Sound if breach.rule is rules.SEQUENCE_REPEAT else _FLAWS.get(breach.rule, Flaw.Sound)
        return _FLAWS.get(breach.rule, Flaw.Sound)

    def note(self, place: Place, breach: Breach) -> bool:
        is_news = self.channel.is_news(breach)
        if breach.rule in SUSPICIONS:
            if len(self.suspicions) < MAXIMUM_TASKS:
                self.suspicions[place] = breach
        elif is_news:
            if breach.rule in rules.FRAME_RULES.values():  # a wrong length can make both findings
                self.breaches = [each for each in self.breaches if each[1].rule is not rules.STRAY_PAYLOAD]
            self.breaches.append((place, breach))
        return is_news

    def _take_unread(self) -> bool | None:
        had_unread, self._has_unread = self._has_unread, False
        return had_unread if had_unread or ABILITIES[self.channel.recorder].notes_all_unread else None

    def event(self, place: Place, sender: Sender, event: Event | None) -> Observation | None:
        if breach := self.channel.event(sender, event):
            self.note(place, breach)
        number = self.number
        match event:
            case events.Spawn():
                self.is_watched, self.executable = True, event.executable
                return Observation(Sign.Spawn, number)
            case events.SpawnFailed():
                self.channel.authority = authority_of(event)
                self.is_watched, self.executable, self.spawn_failure = True, event.executable, event.reason
                return Observation(Sign.Spawn_Failure, number)
            case events.Running():
                self.is_watched = True
            case events.Descriptor():
                return Observation(Sign.Handoff, number)
            case events.Exit() if self.exit is None:
                self.exit, self.ended = event, place
                by_status = Sign.Bad_Exit if event.code else Sign.Clean_Exit
                return Observation(_KILLS[event.killer] if event.signal else by_status, number)
            case events.Close() if sender is Sender.Agent and self.ended is None:
                self.ended = place
                return Observation(Sign.Hang_Up, number)
            case events.Close() if sender is Sender.Coordinator and event.how is not Closing.Half_Closed:
                if not self.is_closed:
                    self.is_closed, self.closed = True, place
                    sign = Sign.Crash if event.how is Closing.Process_Ended else Sign.Close
                    return Observation(sign, number, had_unread=self._take_unread())
            case events.Unread():
                self._has_unread = event.length > 0
            case events.Read():
                return Observation(
                    Sign.All_Read if event.reached is Reached.Last_Frame else Sign.End_Read, number
                )
            case events.SendFailed():
                return Observation(Sign.Send_Failure, number, Kind(event.kind) if event.kind else None)
            case events.Hole():
                self.has_hole = True
                return Observation(
                    Sign.Replies_Missed if sender is Sender.Agent else Sign.Commands_Missed, number
                )
            case events.Task() if event.name in self.tasks or len(self.tasks) < MAXIMUM_TASKS:
                self.tasks[event.name] = event
                if event.status:
                    self.task_ends[event.name] = place
        return None
