"""The evidence about one image: what it and the coordinator said, and how it ended."""

from typing import NamedTuple

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.channel import FROM_STRACE, SEES_PROCESSES, SERVING, Breach, Channel
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.capture.events import (
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Hole,
    Killer,
    Running,
    Spawn,
    SpawnFailed,
    Task,
    Unread,
    authority_of,
)
from flyology_scapy.capture.records import Recorder, recorder_of
from flyology_scapy.protocol.conversation import DONE, IDLE, State
from flyology_scapy.protocol.frame import Frame, encoded_length
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import MAGIC, Compensation, Kind, Sender

MAXIMUM_TASKS = 10_000  # per image; later ones are not listed

_COORDINATORS_TURN = IDLE | {State.Spawned, State.Acknowledged, State.Provisioned}
# A coordinator sends these only after it has accepted all that it read.
_PROGRESS = frozenset({Kind.Provision, Kind.Start_Canary_Message, Kind.Promote_Message, Kind.Cancel_Message})
_POISONING = frozenset(
    {*rules.FRAME_RULES.values(), rules.AUTHORITY_MISMATCH, rules.SEQUENCE_GAP, rules.SEQUENCE_REPEAT}
)
_TOLERATED = (rules.STRAY_PAYLOAD, rules.HANDOFF_MISSING)
# What a frame or two lost from the capture looks like.
_SIGNS_OF_LOSS = (rules.SEQUENCE_GAP, rules.UNEXPECTED_FRAME, rules.HANDOFF_UNEXPECTED)
_ANSWERS_FAILED_READINESS = (State.Recovery_Compensated, State.Compensated_Unready)


class Refusal(NamedTuple):
    """A frame that makes the coordinator's operation fail: a Failure_Message, or one with a `breach`."""

    place: Place
    breach: Breach | None
    read_in: Phase | None  # None until an operation is there to read it

    @property
    def poisons(self) -> bool:
        return self.breach is not None and self.breach.rule in _POISONING


class Image:
    """Evidence that was never seen keeps the default that stands here."""

    executable = b""
    spawned: Place | None = None
    spawn_failure: bytes | None = None
    provision: bytes | None = None
    compensation = Compensation.Not_Required
    handed_listener = False
    promoted: Place | None = None  # the Acknowledgment of Promote_Message
    last_acknowledgment: Place | None = None
    drains: tuple[Place, ...] = ()
    failure: Frame | None = None
    refusal: Refusal | None = None
    unready: Refusal | None = None  # the refusal that made the coordinator cancel its canary
    recovered_alone = False  # it revoked its own admission, unasked
    unread_at_drain: Place | None = None
    unread_at_close = 0
    closed: Place | None = None  # by the coordinator; nothing is read after this
    orphaned = False  # by the coordinator's own end
    exited: Place | None = None
    exit: Exit | None = None
    died: Place | None = None  # it ended, or hung up, of its own accord and with work unfinished
    died_in_operation = False
    garbled_command: Place | None = None  # an operation began, and the capture cannot say which
    lingers = False  # all was said about it, but the coordinator had not let go as its next upgrade began
    has_hole = False
    breaches_reported = 0
    _unread = 0
    _was_found_running = False
    _has_swallowed_a_header = False

    def __init__(self, channel_id: int, first: Place) -> None:
        self.id = channel_id
        self.channel = Channel(recorder_of(channel_id))
        self.first = self.last = self.last_reply = first
        self.state, self.phase = self.channel.positions[0]  # as far as the coordinator could read
        self.timeline = [(self.phase, first)]
        self.sent: dict[Kind, Place] = {}
        self.tasks: dict[bytes, Task] = {}
        self.task_ends: dict[bytes, Place] = {}
        self.breaches: list[tuple[Place, Breach]] = []
        self._loss = _LossEvidence()
        self._last_sent = [b"", b""]

    @property
    def generation(self) -> int:
        return self.channel.authority.candidate if self.channel.authority else 0

    @property
    def upgrade(self) -> int | None:
        return self.channel.authority and self.channel.authority.upgrade

    @property
    def sees_exits(self) -> bool:
        if self.channel.recorder in FROM_STRACE:  # with -p, it follows no image that was there before
            return bool(self.spawned or self.exited or self._was_found_running)
        return self.channel.recorder in SEES_PROCESSES

    @property
    def gone(self) -> Place | None:
        """The first sign that the image, or its channel, is no more."""
        first = self.died or self.closed or self.exited
        return first and min(first, self.closed or first, self.exited or first)

    @property
    def found_dead(self) -> Place | None:
        """From when a snapshot would notice its end. Hanging up is not enough: the process must exit."""
        return self.exited or (None if self.lingers else self.closed) if self.sees_exits else self.gone

    @property
    def is_over(self) -> bool:
        """Nothing more will be asked of it."""
        return self.state in DONE or self.gone is not None or self.spawn_failure is not None

    @property
    def is_retiring(self) -> bool:
        """For an image met late: its own transaction was over by then."""
        return bool(self.drains) or (self.phase is Phase.Draining_Previous and not self.promoted)

    @property
    def was_killed(self) -> bool:
        """The coordinator let go of it before it had exited, or may have."""
        if self.died or self.exit is None:
            return False
        return self.exit.killer is not Killer.Other or (self.exit.code != 0 and self.gone == self.closed)

    @property
    def failure_length(self) -> int:
        return encoded_length(self.failure) if self.failure else 0

    @property
    def has_unread(self) -> bool:
        return bool(self._unread or self.unread_at_close or self.unread_at_drain)

    @property
    def has_error(self) -> bool:
        return any(b.rule.severity is Severity.error and b.rule not in _TOLERATED for _, b in self.breaches)

    def frame(self, place: Place, sender: Sender, data: bytes) -> Frame | None:
        channel, state, phase = self.channel, self.state, self.phase
        positions = channel.positions
        frame, breach = channel.frame(sender, data)
        self.last = place
        is_copy, self._last_sent[sender] = data == self._last_sent[sender], data
        if breach and is_copy:  # it is no step of the conversation
            channel.positions, channel.resumed = positions, False
        elif breach and self.lingers and frame and frame.kind is Kind.Drain_Message:
            breach = None if breach.rule is rules.UNEXPECTED_FRAME else breach  # each operation asks again
        if breach or self.breaches:
            self._note(place, breach)
            # An active image's Drain_Message is in place whatever its number, so it shows nothing skipped.
            is_in_place = state is State.Active and frame is not None and frame.kind is Kind.Drain_Message
            self._loss.frame(sender, frame, breach and breach.rule, channel.resumed and not is_in_place)
            if frame and breach and breach.rule is rules.STRAY_PAYLOAD:
                self._has_swallowed_a_header = MAGIC.startswith(frame.payload[: len(MAGIC)])
        if frame and frame.kind is Kind.Failure_Message and sender is Sender.Agent:
            self.failure = self.failure or frame
        if self.closed and sender is Sender.Agent:
            return frame
        self.state, self.phase = channel.positions[0]
        if self.phase is not phase:
            self.timeline.append((self.phase, place))
        if frame:
            self.sent.setdefault(frame.kind, place)
        if sender is Sender.Agent:
            self._reply(place, frame, breach, state, phase)
        elif breach and state in IDLE and self.state is state and not is_copy:
            self.garbled_command = self.garbled_command or place
        elif frame and not is_copy:
            self._command(place, frame)
        return frame

    def event(self, place: Place, sender: Sender, event: Event | None) -> None:
        self.last, positions = place, self.channel.positions
        if breach := self.channel.event(sender, event):
            self._note(place, breach)
        match event:
            case Spawn():
                self.spawned, self.executable = place, event.executable
            case Descriptor():
                self.handed_listener = True
            case Exit() if self.exited is None:
                self.exited, self.exit = place, event
                by_itself = event.killer is Killer.Other and (event.signal or not self.closed)
                if by_itself and not self.orphaned and (event != Exit() or self.state not in DONE):
                    self._die(place)
            case Close() if sender is Sender.Agent:
                if not self.closed and self.state not in DONE:
                    self._die(place)
            case Close() if self.closed is None and event.how is not Closing.Half_Closed:
                self.closed, self.orphaned = place, event.how is Closing.Process_Ended
                self.unread_at_close = self._unread
            case Task() if event.name in self.tasks or len(self.tasks) < MAXIMUM_TASKS:
                self.tasks[event.name] = event
                if event.status:
                    self.task_ends[event.name] = place
            case Unread():
                self._unread = event.length
            case Running():
                self._was_found_running = True
            case Hole():
                self.has_hole = True
            case SpawnFailed():
                self.channel.authority = authority_of(event)
                self.spawned, self.executable, self.spawn_failure = place, event.executable, event.reason
        if self.channel.positions is not positions:  # it was found running
            self.state, self.phase = self.channel.positions[0]

    def linger(self) -> None:
        self.lingers, self.drains, self.unread_at_drain = True, (), None

    def assume_promotion_was_missed(self) -> None:
        """The next upgrade begins while this canary lives, so half a promotion was the whole of one."""
        if self.gone or self.channel.recorder is Recorder.Tcp:
            return
        if self.state is State.Canary and self.refusal and self.refusal.place == self.last_acknowledgment:
            missed = Sender.Coordinator
        elif self.state is State.Promoting and self.sees_exits and not self.refusal:
            missed = Sender.Agent
            self._note(self.last, Breach(rules.HOLE, "the Acknowledgment of Promote_Message is missing"))
        else:
            return
        self.channel.positions, self.channel.expected[missed] = (SERVING,), None
        self.state, self.phase = SERVING
        self.promoted, self.has_hole = self.last, True

    def excuse_losses(self, saw_handoffs: bool) -> None:
        """With the whole channel in view, take back an error that a hole in the capture explains."""
        for index, (place, breach) in enumerate(self.breaches):
            if breach.rule in _SIGNS_OF_LOSS and (self.has_hole or self._loss.is_proven(self)):
                message = f"frames are missing here, since both peers carried on: {breach.message}"
            elif breach.rule is rules.HANDOFF_MISSING and self._handoff_is_untraced(saw_handoffs):
                message = "the log shows no handoff of the listener: trace sendmsg too"
            else:
                continue
            self.breaches[index] = (place, Breach(rules.HOLE, message))
            if self.refusal and self.refusal.breach and self.refusal.breach.rule in _SIGNS_OF_LOSS:
                self.refusal = None
            self.unready = None
            self.has_hole |= breach.rule in _SIGNS_OF_LOSS

    def _handoff_is_untraced(self, saw_handoffs: bool) -> bool:
        return self.channel.recorder in FROM_STRACE and not (saw_handoffs or self.handed_listener)

    def _note(self, place: Place, breach: Breach | None) -> None:
        if breach and self.channel.is_news(breach):
            if self._has_swallowed_a_header and breach.rule in rules.FRAME_RULES.values():
                # One wrong length made both findings.
                self.breaches[self.breaches_reported :] = (
                    each for each in self.breaches[self.breaches_reported :] if each[1].rule not in _TOLERATED
                )
            self.breaches.append((place, breach))

    def _die(self, place: Place) -> None:
        if not self.died:
            self.died = place
            self.died_in_operation = not (self.state in IDLE or self.state in DONE or self.failure)

    def _command(self, place: Place, frame: Frame) -> None:
        kind = frame.kind
        if kind is Kind.Provision:
            self.provision = self.provision or frame.payload
        elif kind is Kind.Drain_Message or kind is Kind.Shutdown_Message:
            self.drains = (*self.drains[:1], place)
            if self._unread:
                self.unread_at_drain, self._unread = self.unread_at_drain or place, 0
        if refusal := self.refusal:
            if refusal.read_in is None:
                if self.state not in _COORDINATORS_TURN:
                    self.refusal = refusal._replace(read_in=self._phase_of_operation(kind))
            elif kind in _PROGRESS:
                self.refusal = None
                if kind is Kind.Cancel_Message and refusal.read_in is Phase.Canary:
                    self.unready = refusal
        revokes = kind is Kind.Cancel_Message and Kind.Compensation_Message not in self.sent
        if kind is Kind.Start_Canary_Message or (revokes and self._was_admitted()):
            self.compensation = Compensation.Compensation_Pending
        elif kind is Kind.Promote_Message:
            self.compensation = Compensation.Not_Required

    def _phase_of_operation(self, kind: Kind) -> Phase:
        # The table runs ahead to the failure that an unread Failure_Message will cause.
        if kind is Kind.Cancel_Message:
            return Phase.Revoking_Admission if self._was_admitted() else Phase.Cancelling
        return Phase.Promoting if kind is Kind.Promote_Message else self.phase

    def _was_admitted(self) -> bool:
        return any(phase in (Phase.Canary, Phase.Revoking_Admission) for phase, _ in self.timeline)

    def _reply(
        self, place: Place, frame: Frame | None, breach: Breach | None, state: State, phase: Phase
    ) -> None:
        self.last_reply = place
        if frame and frame.kind is Kind.Acknowledgment:
            self.last_acknowledgment = place
        if self.refusal or state in DONE:
            return
        if breach and (breach.rule.severity is not Severity.error or breach.rule in _TOLERATED):
            breach = None
        if frame is None or breach or frame.kind is Kind.Failure_Message:
            if breach or state not in _ANSWERS_FAILED_READINESS:
                is_unread = state in _COORDINATORS_TURN and not self.channel.resumed
                self.refusal = Refusal(place, breach, None if is_unread else phase)
        elif self.state is State.Canary:
            self.compensation = Compensation.Not_Required
        elif self.state is State.Active:
            self.promoted = place
        elif frame.kind is Kind.Compensation_Message:
            self.compensation = Compensation(frame.payload[0])
        elif self.state is State.Recovery_Revoked:
            self.recovered_alone, self.compensation = True, Compensation.Compensation_Pending


class _LossEvidence:
    """Whether a channel's errors are better explained by frames that the capture lacks.

    A real peer hangs up at a sequence gap. So if the numbers skip, every frame still has a place in the
    table, and the other peer carries on, then the skipped frames did arrive.
    """

    first_sender: Sender | None = None
    gap_senders: frozenset[Sender] = frozenset()
    needed_skipping = False
    carried_on = False
    refuted = False

    def frame(self, sender: Sender, frame: Frame | None, rule: Rule | None, skipped: bool) -> None:
        if frame is None or (rule and rule.severity is Severity.error and rule not in _SIGNS_OF_LOSS):
            self.refuted = True
            return
        if rule in _SIGNS_OF_LOSS and self.first_sender is None:
            self.first_sender = sender
        if rule is rules.SEQUENCE_GAP:
            self.gap_senders |= {sender}
        self.needed_skipping |= skipped
        if self.first_sender not in (None, sender):  # a peer that has met a gap cannot even report it
            self.carried_on |= frame.kind not in (Kind.Cancel_Message, Kind.Drain_Message)

    def is_proven(self, image: Image) -> bool:
        channel = image.channel
        if self.refuted or channel.recorder is Recorder.Tcp:  # TCP's own numbers show its holes
            return False
        left_in_peace = image.exit is None or (image.exit == Exit() and image.gone == image.exited)
        carried_on = self.carried_on or (channel.positions[0].state in DONE and left_in_peace)
        return bool(self.gap_senders) and self.needed_skipping and carried_on
