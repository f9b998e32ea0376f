"""A transaction under way, and its result once nothing more can bear on it."""

from enum import Enum, auto

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.candidate_verdict import CandidateJudge
from flyology_scapy.analysis.check.channel import Breach
from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.promotion_verdict import PromotionJudge
from flyology_scapy.analysis.check.results import ImageTask, Place, Transaction
from flyology_scapy.analysis.check.verdict import Verdict, how_it_ended, is_before_reaping, only
from flyology_scapy.capture.events import Operation, Return
from flyology_scapy.protocol.conversation import DONE, Position, State, positions_after
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import PROMOTION_COMMITTED, TERMINAL, Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.text import shown

_RULE_OF_PHASE = {
    Phase.Failed: rules.UPGRADE_FAILED,
    Phase.Rollback_Required: rules.ROLLBACK_REQUIRED,
    Phase.Cancelled: rules.NOT_READY,
}
_DRAINING = (Phase.Draining_Candidate, Phase.Draining_Previous)


class Rollback(Enum):
    """Rollback has no message: it is a start with an earlier provision, when no image is left."""

    No = auto()
    Maybe = auto()
    Yes = auto()


class Attempt:
    rollback = Rollback.No
    starved_by: int | None = None  # the generation of an image that sat out the rollback's Drain_Message
    past_is_unseen = False  # it is its coordinator's first in the capture, and its id is not 1
    previous_is_unseen = False  # there may be an active image that the recorder does not watch
    previous_is_phantom = False  # the coordinator still counts on an image that it has killed
    may_have_counted_on: Image | None = None  # an active image that died just as this began
    returned: tuple[Place, Return] | None = None  # the first snapshot with a terminal phase

    def __init__(self, authority: Authority, image: Image, previous: Image | None) -> None:
        self.authority, self.image, self.previous = authority, image, previous
        self.end = image.first

    def judge(self, continued: bool, slot_poisoned: bool, phases_without_active: frozenset[Phase]) -> Verdict:
        image = self.image
        if image.phase in PROMOTION_COMMITTED:
            judge = PromotionJudge(image, self.previous, continued)
            verdict = self._with_missing_previous(judge.verdict(), judge.outlived)
            verdict = self._with_instant_death(verdict, phases_without_active)
        else:
            candidate = CandidateJudge(image, self.previous, continued, slot_poisoned, self.past_is_unseen)
            verdict = self._with_unnoticed_death(
                candidate.verdict(phases_without_active), phases_without_active
            )
        return self._as_returned(self._as_rollback(self._across_holes(verdict)))

    def _with_unnoticed_death(self, verdict: Verdict, phases_without_active: frozenset[Phase]) -> Verdict:
        """If the start missed that death, the next snapshot found it, and killed the prepared candidate."""
        image, dead = self.image, self.may_have_counted_on
        if not (dead and image.state is State.Prepared and image.gone) or image.died or image.orphaned:
            return verdict
        cause = f"{verdict.cause}; or the coordinator only then noticed that image {dead.generation} had died"
        return verdict._replace(phases=verdict.phases | phases_without_active, cause=cause, culprit=dead)

    def _with_missing_previous(self, verdict: Verdict, outlived: bool) -> Verdict:
        if verdict.phases != {Phase.Completed} or outlived or self.previous:
            return verdict
        if self.previous_is_phantom:
            cause = (
                "the previous image was killed in an earlier promotion, and the coordinator cannot drain it"
            )
            phases = only(Phase.Rollback_Required)
            if self.rollback is not Rollback.No:
                phases, cause = phases | verdict.phases, f"unless this was a rollback, {cause}"
            return verdict._replace(phases=phases, cause=cause, culprit=self.image)
        if self.previous_is_unseen:
            cause = "it was promoted, but if there was a previous image, no tap saw its drain"
            verdict = verdict._replace(phases=only(Phase.Completed, Phase.Rollback_Required), cause=cause)
            return verdict.warning(verdict.place, Breach(rules.HOLE, cause))
        return verdict

    def _with_instant_death(self, verdict: Verdict, phases_without_active: frozenset[Phase]) -> Verdict:
        """The promoted image died, and was let go, so soon that the first snapshot may have shown that."""
        image = self.image
        died, closed = image.exited or image.died, image.closed
        if not (image.died and died and closed) or image.drains or Phase.Completed not in verdict.phases:
            return verdict
        if not (is_before_reaping(verdict.place, died) and is_before_reaping(died, closed)):
            return verdict
        phases = only(Phase.Rollback_Required) if self.previous else phases_without_active
        if self.rollback is not Rollback.No:
            phases |= {Phase.Failed, Phase.Rollback_Required}
        cause = f"the promoted image {how_it_ended(image)} just as the promotion ended"
        return verdict._replace(phases=verdict.phases | phases, cause=cause, culprit=image)

    def _across_holes(self, verdict: Verdict) -> Verdict:
        channel = self.image.channel
        positions = set(channel.positions[1:])
        is_settled = self.image.state in DONE or self.image.state is State.Active
        if self.image.has_hole and None in channel.expected and not is_settled:
            positions |= {later for position in channel.positions for later in positions_after(position)}
        others = {_phase_it_ends_in(position) for position in positions}
        if verdict.phases <= TERMINAL:
            others &= TERMINAL
        if others <= verdict.phases:
            return verdict
        cause = "; ".join(filter(None, (verdict.cause, "frames that the capture lacks could change this")))
        return verdict._replace(phases=verdict.phases | others, cause=cause)

    def _as_rollback(self, verdict: Verdict) -> Verdict:
        failing = verdict.phases & {Phase.Cancelled, Phase.Failed}
        if self.rollback is Rollback.No or not failing or Phase.Completed in verdict.phases:
            return verdict
        if self.rollback is Rollback.Maybe:
            cause = f"{verdict.cause}; if this was a rollback, any failure is Rollback_Required"
            return verdict._replace(phases=verdict.phases | {Phase.Rollback_Required}, cause=cause)
        cause = f"the rollback failed: {verdict.cause.partition(': a cancellation token')[0]}"
        phases = verdict.phases - failing | {Phase.Rollback_Required}
        verdict = verdict._replace(phases=phases, cause=cause, culprit=self.image)
        if self.starved_by and not (self.image.died or self.image.refusal):
            message = (
                f"image {self.starved_by} sat out the rollback's deadline, which left the "
                "fresh start no time: no image is serving"
            )
            return verdict.warning(verdict.place, Breach(rules.ROLLBACK_STARVED, message))
        return verdict

    def _as_returned(self, verdict: Verdict) -> Verdict:
        """Our own coordinator records its snapshots, which leave no doubt."""
        if self.returned is None:
            return verdict
        place, snapshot = self.returned
        verdict = verdict._replace(compensation=snapshot.compensation)
        if verdict.phases == {snapshot.phase}:
            return verdict
        has_failed = snapshot.phase in (Phase.Failed, Phase.Rollback_Required)
        cause = "the operator's token cancelled it" if snapshot.phase is Phase.Cancelled else ""
        if has_failed:
            was_raised = snapshot.exception_name and snapshot.operation is not Operation.Snapshot
            cause = (
                f'{snapshot.operation.name} raised "{shown(snapshot.message)}"'
                if was_raised
                else verdict.cause or "the coordinator's snapshot says so, and no record shows why"
            )
        culprit = (verdict.culprit or self.image) if has_failed else None
        place = verdict.place if snapshot.phase in verdict.phases else place
        return verdict._replace(phases=only(snapshot.phase), cause=cause, culprit=culprit, place=place)

    def breach(self, verdict: Verdict) -> Breach | None:
        """The finding that says that it failed. An error that caused the failure says so already."""
        if verdict.culprit is None or verdict.culprit.has_error:
            return None
        phases = sorted(verdict.phases)
        rule = _RULE_OF_PHASE.get(phases[0], rules.UNCERTAIN) if len(phases) == 1 else rules.UNCERTAIN
        outcome = " or ".join(phase.name for phase in phases)
        return Breach(rule, f"{outcome} in {verdict.during.name}: {verdict.cause}")

    def transaction(self, verdict: Verdict) -> Transaction:
        image, previous, culprit = self.image, self.previous, verdict.culprit
        failure = culprit and (culprit.failure or image.failure)
        tasks = [ImageTask(image.generation, task) for task in image.tasks.values()]
        if previous:
            tasks += [
                ImageTask(previous.generation, task)
                for name, task in previous.tasks.items()
                if previous is culprit or previous.task_ends.get(name, image.first) > image.first
            ]
        return Transaction(
            start=image.first,
            authority=self.authority,
            possible_phases=tuple(sorted(verdict.phases)),
            compensation=verdict.compensation or image.compensation,
            failure_bytes=failure.payload if failure else None,
            cause=verdict.cause,
            troubled=culprit is not None,
            is_rollback=self.rollback is Rollback.Yes,
            during=verdict.during,
            decided=verdict.place,
            end=self.end,
            timeline=tuple(entry for entry in image.timeline if entry[1] <= verdict.place),
            executable=image.executable,
            channel=image.id,
            previous=previous.channel.authority if previous else None,
            previous_channel=previous.id if previous else None,
            tasks=tuple(tasks),
            blamed_tasks=_blamed_tasks(culprit, verdict) if culprit else (),
        )


def _phase_it_ends_in(position: Position) -> Phase:
    return Phase.Completed if position.phase is Phase.Draining_Previous else position.phase


def _blamed_tasks(culprit: Image, verdict: Verdict) -> tuple[ImageTask, ...]:
    """Tasks that ended badly before the trouble; else those that ended unasked, or held up a drain."""
    deadline = max(verdict.place, culprit.last_reply)
    ended = [culprit.tasks[name] for name, place in culprit.task_ends.items() if place <= deadline]
    blamed = [task for task in ended if task.cause != ExitCause.Normal_Completion]
    if not blamed and verdict.during in _DRAINING and not culprit.died:
        running = [task for task in culprit.tasks.values() if task not in ended]
        blamed = running if len(running) == 1 else running[1:]  # the first task waits for those that it made
    elif not blamed and culprit.failure and not culprit.drains:
        first = next(iter(culprit.tasks.values()), None)
        asked_to_stop = min(
            (place for phase, place in culprit.timeline if Phase.Canary < phase < Phase.Promoting),
            default=deadline,
        )
        blamed = [task for task in ended if task == first and culprit.task_ends[task.name] < asked_to_stop]
        if ended and not blamed:  # one that never began
            blamed = [task for task in culprit.tasks.values() if not task.cause]
    return tuple(ImageTask(culprit.generation, task) for task in blamed)
