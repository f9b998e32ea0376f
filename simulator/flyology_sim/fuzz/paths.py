"""The healthy path through the conversation table, and a case as the script that is played."""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.payloads import encode_payload
from flyology_scapy.protocol.wire import Compensation, Kind, Sender
from flyology_sim.conform.examination import UNTIL_READ
from flyology_sim.fuzz.moves import Case, End, Hand, Move, Rest, Say
from flyology_sim.images import Await, Pause, ScriptStep, Send, SendDescriptors, Shut


class Stage(NamedTuple):
    """A state in which the agent waits: for the command that is `due`, or with none for the listener."""

    state: State
    due: Kind | None
    replies: tuple[Kind, ...]

    @property
    def move(self) -> Say | Hand:
        return Say(self.due) if self.due else Hand()


def _stages() -> Iterator[Stage]:
    """The table lists the healthy exchange first."""
    rows = {row.state: row for row in reversed(TABLE.values())}
    state = State.Spawned
    while state is not State.Drained:
        began, due, replies = state, None, []
        if rows[state].sender is Sender.Coordinator:
            due, state = rows[state].kind, rows[state].next_state
        while rows[state].sender is Sender.Agent:
            replies.append(rows[state].kind)
            if (state := rows[state].next_state) is State.Awaiting_Listener:
                break
        yield Stage(began, due, tuple(replies))


STAGES = tuple(_stages())
SPAWNED, ACKNOWLEDGED, PROVISIONED, AWAITING_LISTENER, PREPARED, CANARY, ACTIVE = range(len(STAGES))


def path_to(stage: int) -> tuple[Move, ...]:
    return tuple(earlier.move for earlier in STAGES[:stage])


class Stop(NamedTuple):
    """Where a move is played: its first step in the script, and the agent's state, if that is certain."""

    step: int
    state: State | None


class Script(NamedTuple):
    steps: list[ScriptStep]
    stops: list[Stop]


def stimuli_of(move: Move) -> list[str]:
    """The classes that a move belongs to, its main one first."""
    match move:
        case Say():
            return [move.defect or move.kind.name, *move.manners()]
        case Hand():
            return [move.defect or ("listener" if move == Hand() else "other marker")]
        case Rest():
            return ["pause"]
    return [str(move)]


class _Writer:
    """It waits for each reply on the healthy path. Past a departure, the oracle says what to wait for."""

    def __init__(self, case: Case) -> None:
        self._authority = case.authority
        proof = encode_payload(case.provision.proof)
        self._payloads = {
            Kind.Provision: encode_payload(case.provision),
            Kind.Prepared_Message: proof,
            Kind.Ready_Message: proof,
            Kind.Compensation_Message: encode_payload(Compensation.Compensated),
        }
        self.steps: list[ScriptStep] = []
        self._stage: int | None = SPAWNED
        self._sequence = 0
        self._unsent = b""
        self._owed: list[Kind] = []
        self._handed: Hand | None = None

    @property
    def state(self) -> State | None:
        if self._stage is None:
            return None
        return State.Awaiting_Ready if Kind.Ready_Message in self._owed else STAGES[self._stage].state

    def write(self, move: Move) -> None:
        if isinstance(move, Say):
            for left in reversed(range(move.times)):
                self._say(move)
                if not move.joined or (left and Kind.Ready_Message in self._owed):
                    self.flush()
            return
        self.flush(waiting=self.state is not State.Awaiting_Ready)
        match move:
            case Hand(carried, marker):
                self.steps.append(SendDescriptors(carried, marker))
                self._handed = self._handed or move
                self._take_listener()
                self.flush()
            case Rest(seconds):
                self.steps.append(Pause(seconds))
            case End(lane):
                self.steps.append(Shut(lane))
                if lane != "capability" or (self._stage or 0) < PREPARED:
                    self._stage = None

    def _say(self, move: Say) -> None:
        self._sequence += 1
        *pieces, last = move.pieces(self._authority, self._sequence, self._payloads.get(move.kind, b""))
        for piece in pieces:
            self.steps += Send(self._unsent + piece), UNTIL_READ, *[Pause(move.gap_s)] * (move.gap_s > 0)
            self._unsent = b""
        self._unsent += last
        if self._stage is None or move.defect or self.state is State.Awaiting_Ready:
            self._stage = None
        elif self._stage == ACTIVE and move.kind is Kind.Promote_Message:
            self._owed += STAGES[CANARY].replies
        elif self._stage < ACTIVE and move.kind is STAGES[self._stage].due:
            self._owed += STAGES[self._stage].replies
            self._stage += 1
            self._take_listener()
        else:
            self._stage = None

    def _take_listener(self) -> None:
        if self._stage == AWAITING_LISTENER and self._handed:
            self._stage = None if self._handed.defect else PREPARED
            self._owed += () if self._handed.defect else STAGES[AWAITING_LISTENER].replies

    def flush(self, waiting: bool = True) -> None:
        if self._unsent:
            self.steps.append(Send(self._unsent))
        if not waiting:
            self._stage = None
        if self._stage is not None:
            self.steps += map(Await, self._owed)
        self._unsent, self._owed = b"", []


def script_of(case: Case) -> Script:
    writer, stops = _Writer(case), []
    for move in case.moves:
        stops.append(Stop(len(writer.steps), writer.state))
        writer.write(move)
    writer.flush()
    return Script(writer.steps, stops)
