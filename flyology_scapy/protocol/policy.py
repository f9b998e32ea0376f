"""The coordinator's phases, and the commands that move between them."""

from enum import IntEnum


class Phase(IntEnum):
    Stable = 0
    Starting = 1
    Provisioning = 2
    Prepared = 3
    Canary = 4
    Cancelling = 5
    Revoking_Admission = 6
    Draining_Candidate = 7
    Compensating = 8
    Cancelled = 9
    Promoting = 10
    Draining_Previous = 11
    Committing = 12
    Completed = 13
    Failed = 14
    Rollback_Required = 15


class Command(IntEnum):
    Start_Upgrade = 0
    Candidate_Started = 1
    Candidate_Prepared = 2
    Start_Canary = 3
    Cancel_Upgrade = 4
    Candidate_Stopped = 5
    Admission_Revoked = 6
    Candidate_Drained = 7
    Compensation_Finished = 8
    Promote_Upgrade = 9
    Previous_Drain_Started = 10
    Previous_Drained = 11
    Commit_Finished = 12
    Record_Failure = 13
    Require_Rollback = 14


class Operation(IntEnum):
    Start_Upgrade = 1
    Begin_Canary = 2
    Cancel = 3
    Promote = 4
    Start_Initial = 5
    Rollback_To_Previous = 6
    Shutdown = 7
    Snapshot = 8


TERMINAL = frozenset({Phase.Cancelled, Phase.Completed, Phase.Failed, Phase.Rollback_Required})
CANCELLATION_ALLOWED = frozenset({Phase.Starting, Phase.Provisioning, Phase.Prepared, Phase.Canary})
PROMOTION_COMMITTED = frozenset(
    {Phase.Promoting, Phase.Draining_Previous, Phase.Committing, Phase.Completed, Phase.Rollback_Required}
)

TRANSITIONS: dict[tuple[Phase, Command], Phase] = {
    (Phase.Stable, Command.Start_Upgrade): Phase.Starting,
    (Phase.Starting, Command.Candidate_Started): Phase.Provisioning,
    (Phase.Provisioning, Command.Candidate_Prepared): Phase.Prepared,
    (Phase.Prepared, Command.Start_Canary): Phase.Canary,
    (Phase.Starting, Command.Cancel_Upgrade): Phase.Cancelling,
    (Phase.Provisioning, Command.Cancel_Upgrade): Phase.Cancelling,
    (Phase.Prepared, Command.Cancel_Upgrade): Phase.Cancelling,
    (Phase.Cancelling, Command.Candidate_Stopped): Phase.Cancelled,
    (Phase.Canary, Command.Cancel_Upgrade): Phase.Revoking_Admission,
    (Phase.Revoking_Admission, Command.Admission_Revoked): Phase.Draining_Candidate,
    (Phase.Draining_Candidate, Command.Candidate_Drained): Phase.Compensating,
    (Phase.Compensating, Command.Compensation_Finished): Phase.Cancelled,
    (Phase.Prepared, Command.Promote_Upgrade): Phase.Promoting,
    (Phase.Canary, Command.Promote_Upgrade): Phase.Promoting,
    (Phase.Promoting, Command.Previous_Drain_Started): Phase.Draining_Previous,
    (Phase.Draining_Previous, Command.Previous_Drained): Phase.Committing,
    (Phase.Committing, Command.Commit_Finished): Phase.Completed,
    **{
        (phase, Command.Record_Failure): Phase.Failed
        for phase in Phase
        if phase not in TERMINAL | PROMOTION_COMMITTED | {Phase.Stable}
    },
    **{
        (phase, Command.Require_Rollback): Phase.Rollback_Required
        for phase in sorted(PROMOTION_COMMITTED - TERMINAL)
    },
}


def phase_after(phase: Phase, command: Command) -> Phase | None:
    """None where the policy does not allow the command."""
    return TRANSITIONS.get((phase, command))


def phase_after_failure(phase: Phase) -> Phase:
    """Where a failed operation leaves a transaction. A terminal phase stays."""
    command = Command.Require_Rollback if phase in PROMOTION_COMMITTED else Command.Record_Failure
    return TRANSITIONS.get((phase, command), phase)
