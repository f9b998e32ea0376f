"""The one table of what real peers say on a channel, in the order in which they send it.

Anything that is not a row here is something that no real peer sends. Frames cross: a command may follow a
frame that the coordinator has not read yet, so the table has more states than either peer.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from flyology_scapy.protocol.policy import Command, Phase, phase_after, phase_after_failure
from flyology_scapy.protocol.wire import Kind, Sender, sender_of


class State(IntEnum):
    Spawned = 0
    Greeted = 1
    Acknowledged = 2
    Provisioned = 3
    Expecting = 4
    Awaiting_Listener = 5
    Adopted = 6
    Prepared = 7
    Awaiting_Ready = 8
    Canary = 9
    Promoting = 10
    Active = 11
    # Cancel before admission, and after readiness.
    Cancelling = 12
    Revoking = 13
    Revoked = 14
    Quiescent = 15
    # Cancel while readiness is awaited: it may cross Ready, or the agent's own recovery.
    Revoking_Unready = 16
    Revoked_Unready = 17
    Quiescent_Unready = 18
    Compensated_Unready = 19
    # The agent's own recovery from a readiness failure.
    Recovery_Revoked = 20
    Recovery_Quiescent = 21
    Recovery_Compensated = 22
    Recovered = 23
    # Drain. A previous image that failed a promotion is asked again by the rollback or the shutdown.
    Draining = 24
    Drained = 25
    Draining_Again = 26
    Retiring = 27
    Retiring_Unanswered = 28
    # The agent has sent Failure_Message; the coordinator may not have read it.
    Failed_Provisioned = 29
    Failed_Prepared = 30
    Failed_Unready = 31
    Failed_Revoking = 32
    Failed_Canary = 33
    Failed_Active = 34
    Failed_Draining = 35
    Failed = 36
    Finished = 37


class Transition(NamedTuple):
    state: State
    sender: Sender
    kind: Kind
    next_state: State
    commands: tuple[Command, ...] = ()
    rule: str | None = None  # a warning: legal, and worth knowing


LATE_REPLY = "order.late_reply"

_S, _K, _C = State, Kind, Command
_REVOKED = (_C.Cancel_Upgrade, _C.Admission_Revoked)


def _row(state: State, kind: Kind, then: State, *commands: Command, rule: str | None = None) -> Transition:
    return Transition(state, sender_of(kind), kind, then, commands, rule)


_EXCHANGES = (
    _row(_S.Spawned, _K.Hello, _S.Greeted, _C.Candidate_Started),
    _row(_S.Greeted, _K.Acknowledgment, _S.Acknowledged),
    _row(_S.Acknowledged, _K.Provision, _S.Provisioned),
    _row(_S.Provisioned, _K.Expect_Capability, _S.Expecting),
    _row(_S.Expecting, _K.Capability_Ready, _S.Awaiting_Listener),
    _row(_S.Awaiting_Listener, _K.Capability_Adopted, _S.Adopted),
    _row(_S.Adopted, _K.Prepared_Message, _S.Prepared, _C.Candidate_Prepared),
    _row(_S.Prepared, _K.Start_Canary_Message, _S.Awaiting_Ready, _C.Start_Canary),
    _row(_S.Awaiting_Ready, _K.Ready_Message, _S.Canary),
    _row(_S.Canary, _K.Promote_Message, _S.Promoting, _C.Promote_Upgrade),
    _row(_S.Promoting, _K.Acknowledgment, _S.Active, _C.Previous_Drain_Started),
    _row(_S.Active, _K.Drain_Message, _S.Draining),
    _row(_S.Draining, _K.Drained_Message, _S.Drained),
    # Cancel
    _row(_S.Prepared, _K.Cancel_Message, _S.Cancelling, _C.Cancel_Upgrade),
    _row(_S.Cancelling, _K.Acknowledgment, _S.Finished, _C.Candidate_Stopped),
    _row(_S.Canary, _K.Cancel_Message, _S.Revoking, _C.Cancel_Upgrade),
    _row(_S.Revoking, _K.Admission_Revoked_Message, _S.Revoked, _C.Admission_Revoked),
    _row(_S.Revoked, _K.Drained_Message, _S.Quiescent, _C.Candidate_Drained),
    _row(_S.Quiescent, _K.Compensation_Message, _S.Finished, _C.Compensation_Finished),
    _row(_S.Awaiting_Ready, _K.Cancel_Message, _S.Revoking_Unready, _C.Cancel_Upgrade),
    _row(_S.Revoking_Unready, _K.Ready_Message, _S.Revoking),
    _row(_S.Revoking_Unready, _K.Admission_Revoked_Message, _S.Revoked_Unready, _C.Admission_Revoked),
    _row(_S.Revoked_Unready, _K.Drained_Message, _S.Quiescent_Unready, _C.Candidate_Drained),
    _row(_S.Quiescent_Unready, _K.Compensation_Message, _S.Compensated_Unready, _C.Compensation_Finished),
    _row(_S.Compensated_Unready, _K.Failure_Message, _S.Finished),
    # Recovery, and a Cancel that crosses any step of it
    _row(_S.Awaiting_Ready, _K.Admission_Revoked_Message, _S.Recovery_Revoked, *_REVOKED),
    _row(_S.Recovery_Revoked, _K.Drained_Message, _S.Recovery_Quiescent, _C.Candidate_Drained),
    _row(_S.Recovery_Quiescent, _K.Compensation_Message, _S.Recovery_Compensated, _C.Compensation_Finished),
    _row(_S.Recovery_Compensated, _K.Failure_Message, _S.Recovered),
    _row(_S.Recovery_Revoked, _K.Cancel_Message, _S.Revoked_Unready),
    _row(_S.Recovery_Quiescent, _K.Cancel_Message, _S.Quiescent_Unready),
    _row(_S.Recovery_Compensated, _K.Cancel_Message, _S.Compensated_Unready),
    _row(_S.Recovered, _K.Cancel_Message, _S.Finished),
    # Shutdown with a candidate
    _row(_S.Prepared, _K.Drain_Message, _S.Retiring),
    _row(_S.Canary, _K.Drain_Message, _S.Retiring),
    _row(_S.Retiring, _K.Drained_Message, _S.Finished),
    # Drain after a promotion that ran out of time
    _row(_S.Promoting, _K.Drain_Message, _S.Retiring_Unanswered, _C.Require_Rollback),
    _row(_S.Retiring_Unanswered, _K.Acknowledgment, _S.Retiring, rule=LATE_REPLY),
    _row(_S.Draining, _K.Drain_Message, _S.Draining_Again),
    _row(_S.Draining_Again, _K.Drained_Message, _S.Finished, rule=LATE_REPLY),
    _row(_S.Drained, _K.Drain_Message, _S.Finished, rule=LATE_REPLY),
    # Commands that follow a Failure_Message
    _row(_S.Failed_Provisioned, _K.Expect_Capability, _S.Failed),
    _row(_S.Failed_Prepared, _K.Start_Canary_Message, _S.Failed_Unready, _C.Start_Canary),
    _row(_S.Failed_Prepared, _K.Cancel_Message, _S.Failed, _C.Record_Failure),
    _row(_S.Failed_Prepared, _K.Drain_Message, _S.Failed),
    _row(_S.Failed_Unready, _K.Cancel_Message, _S.Failed_Revoking, _C.Cancel_Upgrade),
    _row(_S.Failed_Canary, _K.Cancel_Message, _S.Failed, _C.Record_Failure),
    _row(_S.Failed_Canary, _K.Promote_Message, _S.Failed_Draining, _C.Promote_Upgrade, _C.Require_Rollback),
    _row(_S.Failed_Canary, _K.Drain_Message, _S.Failed),
    _row(_S.Failed_Active, _K.Drain_Message, _S.Failed_Draining),
    _row(_S.Failed_Draining, _K.Drain_Message, _S.Failed),
    # An agent whose server outlasts the drain deadline during readiness says so, then recovers again.
    _row(_S.Failed_Revoking, _K.Admission_Revoked_Message, _S.Revoked, _C.Admission_Revoked),
)

# An agent may give up wherever it still has something to say.
_FAILURES = (
    *(
        _row(state, _K.Failure_Message, _S.Failed, _C.Record_Failure)
        for state in (
            *(_S.Spawned, _S.Greeted, _S.Acknowledged, _S.Expecting, _S.Awaiting_Listener, _S.Adopted),
            *(_S.Cancelling, _S.Revoking, _S.Revoked, _S.Quiescent, _S.Quiescent_Unready),
            _S.Recovery_Quiescent,
        )
    ),
    _row(_S.Provisioned, _K.Failure_Message, _S.Failed_Provisioned, _C.Record_Failure),
    _row(_S.Prepared, _K.Failure_Message, _S.Failed_Prepared),
    _row(_S.Awaiting_Ready, _K.Failure_Message, _S.Failed_Unready),
    _row(_S.Recovery_Revoked, _K.Failure_Message, _S.Failed_Unready, _C.Record_Failure),
    _row(_S.Revoking_Unready, _K.Failure_Message, _S.Failed_Revoking, _C.Record_Failure),
    _row(_S.Revoked_Unready, _K.Failure_Message, _S.Failed_Revoking, _C.Record_Failure),
    _row(_S.Canary, _K.Failure_Message, _S.Failed_Canary),
    _row(_S.Promoting, _K.Failure_Message, _S.Failed_Draining, _C.Require_Rollback),
    _row(_S.Active, _K.Failure_Message, _S.Failed_Active),
    _row(_S.Draining, _K.Failure_Message, _S.Failed_Draining),
    *(
        _row(state, _K.Failure_Message, _S.Failed)
        for state in (_S.Draining_Again, _S.Retiring, _S.Retiring_Unanswered)
    ),
)

TABLE: dict[tuple[State, Sender, Kind], Transition] = {row[:3]: row for row in _EXCHANGES + _FAILURES}

# No operation is under way, so the coordinator reads nothing.
IDLE = frozenset({_S.Prepared, _S.Canary, _S.Active, _S.Failed_Prepared, _S.Failed_Canary, _S.Failed_Active})
# The agent has done all that was asked, and exits with 0.
DONE = frozenset({_S.Drained, _S.Compensated_Unready, _S.Recovered, _S.Finished})


class Position(NamedTuple):
    """Where a channel is, and the phase that its own frames give its transaction."""

    state: State
    phase: Phase


START = Position(State.Spawned, Phase.Starting)


@cache
def step(position: Position, sender: Sender, kind: Kind) -> tuple[Position, Transition] | None:
    """None where no real peer sends this frame here."""
    row = TABLE.get((position.state, sender, kind))
    if row is None:
        return None
    phase = position.phase
    for command in row.commands:
        if command is Command.Record_Failure:
            phase = phase_after_failure(phase)
        else:
            phase = phase_after(phase, command) or phase  # a transaction that has ended stays ended
    return Position(row.next_state, phase), row


@cache
def resume_points() -> dict[tuple[Kind, int], tuple[Position, ...]]:
    """For a kind and a sequence number, each position that such a frame can lead to, likeliest first.

    This is how an observer finds its place after a hole in the capture.
    """
    points: dict[tuple[Kind, int], dict[Position, None]] = {}
    rows: dict[State, list[Transition]] = {}
    for row in TABLE.values():
        rows.setdefault(row.state, []).append(row)

    def walk(position: Position, counts: tuple[int, ...]) -> None:
        for row in rows.get(position.state, ()):
            if moved := step(position, row.sender, row.kind):
                sent = tuple(count + (sender == row.sender) for sender, count in enumerate(counts))
                points.setdefault((row.kind, sent[row.sender]), {})[moved[0]] = None
                walk(moved[0], sent)

    walk(START, (0, 0))
    return {frame: tuple(positions) for frame, positions in points.items()}


@cache
def positions_after(position: Position) -> frozenset[Position]:
    """Every position that one or more further frames can lead to."""
    following = {moved[0] for kind in Kind if (moved := step(position, sender_of(kind), kind))}
    return frozenset(following).union(*map(positions_after, following))
