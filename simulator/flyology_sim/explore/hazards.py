"""The known hazards of the real Flyology.

Each is told by its mechanism and not by its symptom alone, so that a new fault cannot pass for one of them.
"""

from collections.abc import Callable
from typing import NamedTuple

from flyology_scapy.capture.events import Killer
from flyology_scapy.protocol.policy import Command, Phase
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_sim.exceptions import UpgradeError
from flyology_sim.explore.history import History, Life, Violation
from flyology_sim.hosts.journal import Fact
from flyology_sim.images import TaskFault

Test = Callable[[History, int, Life], bool]

_BAD_EXITS = (b"subprocess pipe deadline expired", b"image agent exited unsuccessfully")


class Hazard(NamedTuple):
    name: str
    invariant: str
    summary: str
    explains: Test


HAZARDS: list[Hazard] = []


def hazard_of(invariant: str, history: History, violation: Violation) -> Hazard | None:
    """None for a violation that no known hazard explains."""
    step, life, _ = violation
    fitting = (each for each in HAZARDS if each.invariant == invariant)
    return next((each for each in fitting if life and each.explains(history, step, life)), None)


def _hazard(invariant: str, summary: str) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        HAZARDS.append(Hazard(test.__name__.replace("_", "-"), invariant, summary, test))
        return test

    return register


def _fell_with_the_active_image(history: History, step: int, life: Life) -> bool:
    """The coordinator found an older image dead, and let go of this one for it."""
    seen = history.steps[step].snapshot
    if Kind.Drain_Message in life.sent or seen.has_active:
        return False
    actives = [older for older in history.lives[: history.lives.index(life)] if Fact.Promoted in older.facts]
    since = history.began(history.step_at(life.spawned))
    return any(
        since <= older.exited < life.exited or history.has_unnoticed_death(history.step_at(older.exited))
        for older in actives
        if older.killer is not Killer.Coordinator
    )


def _rollback_failed(history: History, step: int) -> bool:
    result = history.steps[step]
    began_afresh = (Phase.Stable, Command.Start_Upgrade) in history.moves(step)
    has_failed = bool(result.exception) and result.snapshot.phase is Phase.Rollback_Required
    return result.step.do == "rollback" and began_afresh and has_failed


def _failed_before_revocation(history: History, step: int) -> bool:
    has_failed = (Phase.Revoking_Admission, Command.Record_Failure) in history.moves(step)
    return has_failed and not history.steps[step].snapshot.has_candidate


def _shut_down_a_candidate(history: History, step: int) -> bool:
    is_shutdown = history.steps[step].step.do == "shutdown"
    return is_shutdown and step > 0 and history.steps[step - 1].snapshot.has_candidate


@_hazard("healthy-upgrade-succeeds", "After a crash mid-operation, healthy images are killed with no Hello.")
def poisoned_slot(history: History, step: int, life: Life) -> bool:
    is_refused = history.steps[step].message.endswith(b"channel is poisoned") and not life.sent
    # A rollback swallows the failure that poisons, so the evidence may be only what led to it.
    had_trouble = any(each.exception == UpgradeError.name for each in history.steps[:step])
    return is_refused and (had_trouble or any(each.is_faulty for each in history.lives if each is not life))


@_hazard("something-accepts", "A stuck image uses up the rollback's deadline, and no image is left serving.")
def rollback_leaves_nothing_serving(history: History, step: int, life: Life) -> bool:
    if not (_rollback_failed(history, step) and history.steps[step].message.endswith(b"deadline expired")):
        return False
    return any(
        each.killer is Killer.Coordinator
        and Fact.Quiesced not in each.facts
        and Kind.Drain_Message in each.sent
        for each in history.involved(step)
        if each.faults
    )


@_hazard(
    "something-accepts", "The previous image ends after a failed promotion, and the promoted one is killed."
)
def snapshot_kills_promoted_image(history: History, step: int, life: Life) -> bool:
    has_failed = any(
        move.command is Command.Require_Rollback and life.spawned < at < life.exited
        for at, move in history.transitions
    )
    return has_failed and _fell_with_the_active_image(history, step, life)


@_hazard("canary-is-accounted-for", "A shutdown or the active image's death ends a canary uncompensated.")
def uncompensated_canary(history: History, step: int, life: Life) -> bool:
    was_ready = history.steps[step].snapshot.compensation is Compensation.Not_Required
    if not (
        was_ready and (Phase.Canary, None) in history.moves(step) and Kind.Cancel_Message not in life.sent
    ):
        return False
    return _shut_down_a_candidate(history, step) or _fell_with_the_active_image(history, step, life)


@_hazard(
    "admitted-exists", "After a readiness timeout Cancel gets no time, and a dead canary shows admitted."
)
def phantom_admitted_candidate(history: History, step: int, life: Life) -> bool:
    timed_out = history.steps[step].message == b"candidate readiness deadline expired"
    return timed_out and _failed_before_revocation(history, step)


@_hazard("admitted-exists", "A failed revocation or a shutdown ends a canary, and it still shows admitted.")
def stale_admission(history: History, step: int, life: Life) -> bool:
    return _failed_before_revocation(history, step) or _shut_down_a_candidate(history, step)


@_hazard("something-accepts", "A rollback stops every image first, so if its start fails nothing serves.")
def rollback_stops_before_it_starts(history: History, step: int, life: Life) -> bool:
    return _rollback_failed(history, step)


@_hazard("something-accepts", "The active image dies, and the canary that was still serving is killed too.")
def active_death_kills_canary(history: History, step: int, life: Life) -> bool:
    return (Phase.Canary, None) in history.moves(step) and _fell_with_the_active_image(history, step, life)


@_hazard(
    "healthy-upgrade-succeeds",
    "A previous image that exits badly or late stays active, and fails promotions.",
)
def phantom_active_image(history: History, step: int, life: Life) -> bool:
    was_killed = any(each.message in _BAD_EXITS for each in history.steps[:step])
    is_alone = history.involved(step) == [life]
    return was_killed and is_alone and history.steps[step].message == b"control channel is closed"


@_hazard("healthy-upgrade-succeeds", "A failed first promotion can be neither cancelled nor rolled back.")
def first_promotion_wedges(history: History, step: int, life: Life) -> bool:
    seen = history.steps[step].snapshot
    is_stuck = seen.phase is Phase.Rollback_Required and seen.has_candidate
    return (
        is_stuck
        and not (seen.has_active or seen.rollback_available)
        and history.steps[step].raised == "Invalid_Phase"
    )


@_hazard("losses-are-reported", "A server that fails while its canary is cancelled is reported as drained.")
def cancel_hides_server_failure(history: History, step: int, life: Life) -> bool:
    was_cancelled = (Phase.Compensating, Command.Compensation_Finished) in history.moves(step)
    has_failed = any(type(fault) is TaskFault for fault in life.faults)
    return was_cancelled and has_failed and Kind.Cancel_Message in life.sent and Fact.Quiesced in life.facts


@_hazard("losses-are-reported", "A rollback that succeeds says nothing of an image that failed to drain.")
def rollback_hides_failed_drain(history: History, step: int, life: Life) -> bool:
    if history.steps[step].step.do != "rollback" or life.spawned >= history.began(step):
        return False
    # After a failed promotion, a healthy image's late reply is taken for its answer to Drain.
    return life.is_faulty or history.steps[step - 1].snapshot.phase is Phase.Rollback_Required
