"""What should hold of any deployment.

These read only ground truth and what the operator saw. They share nothing with the peers, and name no hazard.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from flyology_scapy.capture.events import Killer
from flyology_scapy.protocol.policy import Command
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_scapy.text import shown
from flyology_sim.exceptions import InvalidPhase
from flyology_sim.explore.agreement import disagreements
from flyology_sim.explore.history import NEVER, History, Life, Violation
from flyology_sim.hosts.journal import Fact
from flyology_sim.images import DEFAULT_TIMEOUT_S
from flyology_sim.scenarios.model import STARTS

_UPGRADING = (*STARTS, "begin_canary", "promote", "rollback")
_WAYS_OUT = ["cancel", "rollback", "start_initial"]
_NO_RESULT = (Compensation.Not_Required, Compensation.Compensation_Pending)


def something_accepts(history: History) -> Iterator[Violation]:
    """Once in service, some image is accepting, unless a fault itself stopped the only one."""
    served = [life for life in history.lives if Fact.Accepting in life.facts]
    spans = [(life.facts[Fact.Accepting], life.stopped_accepting, life) for life in served]
    in_service = False
    for step, result in enumerate(history.steps):
        now = result.position
        if not result.snapshot.initialized:
            return
        if any(began < now <= ended for began, ended, _ in spans):
            in_service |= result.snapshot.has_active
        elif in_service:
            in_service = False
            stopped = [life for _, ended, life in spans if history.began(step) <= ended < now]
            newest = stopped[-1]
            # A canary that the operator cancels was never meant to carry the service.
            was_withdrawn = Kind.Cancel_Message in newest.sent and result.step.do != "rollback"
            drained = newest.sent.get(Kind.Drain_Message, NEVER)
            heirs = [
                life
                for life in served
                if life.number > newest.number and drained < life.stopped_accepting < now
            ]
            if not (was_withdrawn or any(map(_was_stopped_by_a_fault, (newest, *heirs)))):
                yield Violation(step, newest, f"image {newest.number} was stopped, and no image is accepting")


def _was_stopped_by_a_fault(life: Life) -> bool:
    stopped = life.stopped_accepting
    if stopped == life.exited and life.killer is not Killer.Coordinator:
        return life.is_faulty
    was_asked = life.sent.get(Kind.Drain_Message, NEVER) < stopped or stopped == life.exited
    return life.is_faulty and not was_asked


def admitted_exists(history: History) -> Iterator[Violation]:
    """A snapshot shows an admitted candidate only if one exists."""
    was_wrong = None
    for step, result in enumerate(history.steps):
        seen = result.snapshot
        if seen.candidate_admitted and seen.authority != was_wrong:
            life = history.candidate_of(step)
            # An exit takes a moment to be noticed, but not one that the coordinator caused or has let go of.
            if life is None or (
                life.exited < result.position
                and (life.killer is Killer.Coordinator or not seen.has_candidate)
            ):
                was_wrong = seen.authority
                yield Violation(step, life, "the snapshot shows an admitted candidate, and there is none")


def compensation_follows_quiescence(history: History) -> Iterator[Violation]:
    """Compensation begins only after the server has ended, and a result is shown only after it began."""
    for life in history.lives:
        if (began := life.at(Fact.Compensating)) < life.at(Fact.Quiesced):
            message = f"image {life.number} compensated while its server ran"
            yield Violation(history.step_at(began), life, message)
    for step, result in enumerate(history.steps):
        if (seen := result.snapshot).compensation not in _NO_RESULT:
            life = history.by_upgrade[seen.authority.upgrade]
            if life.at(Fact.Compensating) > result.position:
                yield Violation(step, life, f"the snapshot shows {seen.compensation.name}, and none began")


def canary_is_accounted_for(history: History) -> Iterator[Violation]:
    """An admitted canary ends promoted, compensated, or with its compensation shown as pending."""
    promotions = [at for at, move in history.transitions if move.command is Command.Promote_Upgrade]
    for life, following in zip_longest(history.lives, history.lives[1:]):
        if Fact.Admitted not in life.facts or life.exited == NEVER or Fact.Compensating in life.facts:
            continue
        if any(life.spawned < at < (following.spawned if following else NEVER) for at in promotions):
            continue
        for step in range(history.step_at(life.exited), len(history.steps)):
            seen = history.steps[step].snapshot
            if seen.authority.upgrade == life.upgrade and not seen.has_candidate:
                if seen.compensation is not Compensation.Compensation_Pending:
                    message = f"canary {life.number} ended uncompensated, and shows {seen.compensation.name}"
                    yield Violation(step, life, message)
                break


def losses_are_reported(history: History) -> Iterator[Violation]:
    """A task that fails or is killed, or a dropped client, comes with an exception or a failure text."""
    dropping = {client.image for client in history.run.clients if client.outcome == "lost"}
    for life in history.lives:
        if life.exited == NEVER:
            continue
        lost = [
            (at if task.cause else life.exited, f"task {name.decode()}")
            for name, (at, task) in life.tasks.items()
            if task.cause != ExitCause.Normal_Completion
        ] or [(life.stopped_accepting, "a client")] * (life.number in dropping)
        if not lost:
            continue
        first, what = min(lost)
        last = history.step_at(life.exited)
        while history.has_unnoticed_death(last) and last + 1 < len(history.steps):
            last += 1
        watching = history.steps[history.step_at(min(first, life.stopped_accepting)) : last + 1]
        was_reported = any(each.exception or each.snapshot.failure for each in watching)
        if not (was_reported or history.has_unnoticed_death(last)):
            yield Violation(last, life, f"{what} of image {life.number} was lost, and nothing reported it")


def healthy_upgrade_succeeds(history: History) -> Iterator[Violation]:
    """An upgrade can always begin, and with no fault in its images and a full deadline it succeeds."""
    for step, result in enumerate(history.steps):
        asked = result.step
        if not result.exception or asked.do not in _UPGRADING:
            continue
        if result.exception == InvalidPhase.name:
            tried = history.steps[max(step - 2, 0) : step + 1]
            refused = [each.step.do for each in tried if each.exception and each.snapshot == result.snapshot]
            if refused == _WAYS_OUT and not any(each.step.stale for each in tried):
                message = "cancel, rollback and a new start are all refused"
                yield Violation(step, history.candidate_of(step), message)
        elif asked.timeout_s >= DEFAULT_TIMEOUT_S and asked.token_s is None and not asked.stale:
            life, involved = history.candidate_of(step), history.involved(step)
            # An image that died just before this step is involved, until the coordinator has noticed.
            if step and history.has_unnoticed_death(step - 1):
                continue
            is_leftover = (
                each.sent.get(Kind.Drain_Message, NEVER) < history.began(step) for each in involved
            )
            if asked.do != "rollback" and any(is_leftover):  # of a promotion that failed
                continue
            if life in involved and not any(each.is_faulty for each in involved):
                yield Violation(step, life, f'a healthy upgrade failed: "{shown(result.message)}"')


def checker_agrees(history: History) -> Iterator[Violation]:
    """`flyshark check` finds each transaction's outcome, and no error where no frame was damaged."""
    return disagreements(history)


INVARIANTS: dict[str, Callable[[History], Iterator[Violation]]] = {
    invariant.__name__.replace("_", "-"): invariant
    for invariant in (
        something_accepts,
        admitted_exists,
        compensation_follows_quiescence,
        canary_is_accounted_for,
        losses_are_reported,
        healthy_upgrade_succeeds,
        checker_agrees,
    )
}
