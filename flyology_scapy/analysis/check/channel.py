"""Follow one channel through the conversation table, and apply the rules of frame and channel scope.

Every answer here depends only on the channel's packets so far, so Wireshark's plugin can give the same one.
"""

from functools import lru_cache
from typing import NamedTuple

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.capture.events import Carried, Descriptor, Event, Exit, Hole, Running, Spawn, authority_of
from flyology_scapy.capture.records import Recorder
from flyology_scapy.model.sight import ABILITIES
from flyology_scapy.model.steps import Deed
from flyology_scapy.protocol.conversation import (
    DONE,
    START,
    TABLE,
    Position,
    State,
    Transition,
    positions_after,
    resume_points,
    step,
)
from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.payloads import Provision, decode_payload, encode_payload
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import (
    CAPABILITY_MARKER,
    PAYLOADS,
    PROOF,
    UNUSED_KINDS,
    Kind,
    Sender,
    Status,
    sender_of,
)
from flyology_scapy.text import counted, shown

SERVING = Position(State.Active, Phase.Draining_Previous)
# Where an image that was found running may be.
ANYWHERE = (SERVING, START, *sorted(positions_after(START) - {SERVING}))
PEER_NAMES = ("the coordinator", "the agent")
SEES_PROCESSES = frozenset(
    recorder for recorder, abilities in ABILITIES.items() if Deed.Handoff in abilities.sees
)

_SENDERS = {kind: sender_of(kind) for kind in Kind}


class Breach(NamedTuple):
    rule: Rule
    message: str


class Channel:
    """`positions` holds every place in the table that fits, likeliest first: several after missed frames."""

    __slots__ = (
        "authority",
        "expected",
        "listener_due",
        "positions",
        "proof",
        "recorder",
        "reported",
        "tainted",
    )

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.authority: Authority | None = None
        self.positions: tuple[Position, ...] = (START,)
        self.expected: list[int | None] = [1, 1]  # by sender; None once frames may have been missed
        self.proof: bytes | None = None
        self.listener_due = False
        self.tainted = False
        self.reported: tuple[Rule, ...] = ()

    @property
    def phase(self) -> Phase:
        """The likeliest. Stable stands for none, until a frame places an image that was found running."""
        return Phase.Stable if self.positions == ANYWHERE else self.positions[0].phase

    def is_news(self, breach: Breach) -> bool:
        """One fault gives one finding: each rule once, and none that an earlier error explains."""
        rule = breach.rule
        news = rule not in self.reported and not (rule.follows and self.tainted)
        if news:
            self.reported += (rule,)
            self.tainted |= rule.severity is Severity.error and rule is not rules.STRAY_PAYLOAD
        return news

    def frame(self, sender: Sender, data: bytes) -> tuple[Frame | None, Breach | None]:
        """The frame, if it decodes, and the first rule that it breaks."""
        status, frame = decode(data)
        if status:
            self.expected[sender] = None
            message = f"{PEER_NAMES[sender]} sent {counted(len(data), 'byte')} that decode as {status.name}"
            return None, Breach(rules.FRAME_RULES[status], message)
        # Each test also moves the channel on, so all of them run.
        identity = self._test_authority(sender, frame)
        in_doubt = None in self.expected
        sequence = self._test_sequence(sender, frame)
        order = self._test_order(sender, frame, in_doubt or sequence is not None)
        content = self._test_content(sender, frame)
        if identity and identity.rule is rules.LATE_START:
            return frame, order or content or identity
        if order and order.rule is rules.LATE:
            return frame, identity or sequence or content or order
        return frame, identity or sequence or order or content

    def event(self, sender: Sender, event: Event | None) -> Breach | None:
        match event:
            case Spawn():
                self.authority = authority_of(event)
            case Descriptor():
                return self._test_handoff(sender, event)
            case Exit(code=code) if code and self.positions[0].state in DONE and None not in self.expected:
                return Breach(rules.EXIT_STATUS, f"the image finished its work, then exited with {code}")
            case Hole(length=length, reason=reason):
                self.expected[sender] = None
                missed = counted(length, "byte") if length else "bytes"
                return Breach(rules.HOLE, f"{missed} from {PEER_NAMES[sender]} missing: {shown(reason)}")
            case Running() if self.authority is None:
                self.authority, self.positions, self.expected = authority_of(event), ANYWHERE, [None, None]
            case None:
                return Breach(rules.UNREADABLE_EVENT, "this event cannot be read")
        return None

    def _test_authority(self, sender: Sender, frame: Frame) -> Breach | None:
        if self.authority is None:
            self.authority = frame.authority
            is_later = frame.kind is not Kind.Hello and (frame.kind, frame.sequence) in resume_points()
            if is_later and not self.tainted:
                self.expected = [None, None]
                return Breach(rules.LATE_START, f"the capture joins this channel at {frame.kind.name}")
        elif frame.authority != self.authority:
            message = f"{_sent(sender, frame)} as {frame.authority} on the channel of {self.authority}"
            return Breach(rules.AUTHORITY_MISMATCH, message)
        return None

    def _test_sequence(self, sender: Sender, frame: Frame) -> Breach | None:
        expected = self.expected[sender]
        self.expected[sender] = frame.sequence + 1
        if expected is None or frame.sequence == expected:
            return None
        rule = rules.SEQUENCE_GAP if frame.sequence > expected else rules.SEQUENCE_REPEAT
        return Breach(rule, f"{_sent(sender, frame)} with sequence {frame.sequence}, not {expected}")

    def _test_order(self, sender: Sender, frame: Frame, in_doubt: bool) -> Breach | None:
        kind, before = frame.kind, self.positions
        if _SENDERS[kind] is not sender:
            message = f"{_sent(sender, frame)}, which only {PEER_NAMES[1 - sender]} sends"
            return Breach(rules.WRONG_SENDER, message)
        if kind in UNUSED_KINDS:
            if kind is Kind.Shutdown_Message:  # an agent takes it for Drain
                self._advance(sender, Kind.Drain_Message)
            return Breach(rules.UNUSED_KIND, f"{_sent(sender, frame)}, which no real coordinator sends")
        row = self._advance(sender, kind)
        if in_doubt or (row is None and sender is Sender.Coordinator):
            # A coordinator's command shows where it believes it is, even when it is wrong.
            points = _ahead_of(before, resume_points().get((kind, frame.sequence), ()))
            if points and (row is None or START in before or set(points).isdisjoint(self.positions)):
                self.positions = points
                if in_doubt:
                    return None
        if row is None:
            return Breach(rules.UNEXPECTED_FRAME, f"{_sent(sender, frame)} {_instead_of(before[0], sender)}")
        if row.rule and len(before) == 1:
            return Breach(
                rules.RULES[row.rule], "the coordinator sent Drain_Message with a reply still unread"
            )
        return None

    def _advance(self, sender: Sender, kind: Kind) -> Transition | None:
        self.positions, row = _stepped(self.positions, sender, kind)
        return row

    def _test_content(self, sender: Sender, frame: Frame) -> Breach | None:
        kind = frame.kind
        if kind in PAYLOADS:
            if frame.payload == self.proof and PAYLOADS[kind] is PROOF:
                return None
            status, payload = decode_payload(kind, frame.payload)
            if status is not Status.Decoded:
                message = f"{_sent(sender, frame)} with a payload that decodes as {status.name}"
                return Breach(rules.PAYLOAD_RULES[status], message)
            if isinstance(payload, Provision):
                self.proof = self.proof or encode_payload(payload.proof)
            elif PAYLOADS[kind] is PROOF and self.proof:
                part = "digest" if frame.payload[:8] == self.proof[:8] else "epoch"
                message = f"{_sent(sender, frame)} with another {part} than the one provisioned"
                return Breach(rules.PROOF_MISMATCH, message)
            return None
        if kind is Kind.Capability_Ready:
            self.listener_due = True
        elif kind is Kind.Capability_Adopted and self.listener_due and self.recorder in SEES_PROCESSES:
            return Breach(rules.HANDOFF_MISSING, f"{_sent(sender, frame)} before any listener was sent")
        if frame.payload and kind is not Kind.Failure_Message:
            message = f"{_sent(sender, frame)} with a stray payload of {counted(len(frame.payload), 'byte')}"
            return Breach(rules.STRAY_PAYLOAD, message)
        return None

    def _test_handoff(self, sender: Sender, handoff: Descriptor) -> Breach | None:
        is_due = self.listener_due or self.authority is None or None in self.expected
        self.listener_due = False
        if sender is Sender.Agent or not is_due:
            message = f"{PEER_NAMES[sender]} used the capability lane while no listener was awaited"
            return Breach(rules.HANDOFF_UNEXPECTED, message)
        if handoff.descriptors != 1:
            problem = f"{counted(handoff.descriptors, 'descriptor')}, not one"
        elif handoff.marker != CAPABILITY_MARKER:
            problem = f"the marker 0x{handoff.marker[:8].hex()}, not the byte F"
        elif handoff.carried not in (Carried.Unknown, Carried.Listener):
            problem = f"a descriptor that is {handoff.carried.name.replace('_', ' ').lower()}"
        else:
            return None
        return Breach(rules.HANDOFF_INVALID, f"the coordinator handed over {problem}")


@lru_cache(maxsize=4096)
def _stepped(
    positions: tuple[Position, ...], sender: Sender, kind: Kind
) -> tuple[tuple[Position, ...], Transition | None]:
    """Where the frame leads, and by which row; with no row, nowhere new."""
    moves = [moved for position in positions if (moved := step(position, sender, kind))]
    return (
        (tuple(dict.fromkeys(position for position, _ in moves)), moves[0][1]) if moves else (positions, None)
    )


@lru_cache(maxsize=4096)
def _ahead_of(before: tuple[Position, ...], points: tuple[Position, ...]) -> tuple[Position, ...]:
    """Missed frames can only have moved a channel forward."""
    return tuple(point for point in points if any(point in positions_after(start) for start in before))


def _sent(sender: Sender, frame: Frame) -> str:
    return f"{PEER_NAMES[sender]} sent {frame.kind.name}"


def awaited(state: State, sender: Sender) -> str:
    """The kinds that a healthy peer may send next; empty where it is not its turn."""
    kinds = [k for k in Kind if (state, sender, k) in TABLE and k is not Kind.Failure_Message]
    return " or ".join(kind.name for kind in kinds)


def _instead_of(position: Position, sender: Sender) -> str:
    kinds = awaited(position.state, sender)
    return f"where only {kinds} can come" if kinds else "when it was not its turn"
