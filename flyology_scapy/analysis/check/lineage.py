"""One coordinator: its active image, its transaction under way, and what it remembers between them."""

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.attempt import Attempt, Rollback
from flyology_scapy.analysis.check.channel import SEES_EVERY_SEND, Breach
from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.results import Finding, Place, Transaction
from flyology_scapy.analysis.check.verdict import (
    Verdict,
    death_of_active,
    how_it_ended,
    is_prompt,
    only,
    refused,
    send_may_have_failed,
)
from flyology_scapy.capture.events import Exit, Operation, Return, authority_of
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import DONE, State
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import PROMOTION_COMMITTED, TERMINAL, Phase
from flyology_scapy.protocol.wire import Kind

# Images that a late capture meets and that belong to no transaction. A coordinator has two at most.
MAXIMUM_BYSTANDERS = 8

# A start looks for dead images, and only then spawns. A tap on a busy machine records that this much later.
_LATEST_SPAWN_RECORD_S = 1.0

_WITHOUT_ACTIVE = {
    True: only(Phase.Rollback_Required),
    False: only(Phase.Failed),
    None: only(Phase.Failed, Phase.Rollback_Required),
}


class Results:
    """Where lineages put what they have settled."""

    def __init__(self) -> None:
        self.transactions: list[Transaction] = []
        self.findings: list[Finding] = []


class Lineage:
    latest_upgrade = 0
    active: Image | None = None
    attempt: Attempt | None = None
    bystanders: tuple[Image, ...] = ()
    lingering: Image | None = None  # see Image.lingers; it may yet prove to be the active image
    retained: bool | None = False  # a previous executable; None where the capture began too late to tell
    retained_provision: bytes | None = None
    can_roll_back = False
    slot_poisoned = False
    phantom_active = False
    saw_handoffs = False
    # An image was drained outside a promotion: by a rollback, if the coordinator goes on.
    has_retired = False
    retired_provision: bytes | None = None
    starved_by: int | None = None
    overlapped_at: Place | None = None  # see `split_off`

    def __init__(self, results: Results) -> None:
        self.results = results

    @property
    def images(self) -> list[Image]:
        candidate = self.attempt.image if self.attempt else None
        return [*filter(None, (candidate, self.active, self.lingering)), *self.bystanders]

    def begin(self, authority: Authority, image: Image) -> None:
        """A new transaction. The one before it has been settled."""
        self.attempt = attempt = Attempt(authority, image, self.active)
        recorder, skipped = image.channel.recorder, authority.upgrade - self.latest_upgrade - 1
        attempt.past_is_unseen = skipped > 0 and not self.latest_upgrade
        if skipped and recorder is Recorder.Tap:
            self.retained = self.retained or None
            attempt.previous_is_unseen = True
        if skipped and self.latest_upgrade and (recorder is Recorder.Tap or self.slot_poisoned):
            ids = f"{self.latest_upgrade + 1}" + (f" to {authority.upgrade - 1}" if skipped > 1 else "")
            message = f"no trace of upgrade {ids}: not spawned, killed before Hello, or not recorded"
            self._report(image.first, Breach(rules.MISSING_UPGRADE, message), authority.upgrade)
        if self.can_roll_back and not self.active:
            attempt.rollback = Rollback.Yes if self.has_retired and self.retained else Rollback.Maybe
            attempt.starved_by = self.starved_by
        attempt.previous_is_phantom = self.phantom_active and not self.has_retired
        self.latest_upgrade = authority.upgrade

    def join(self, authority: Authority, image: Image) -> None:
        """An image whose beginning the capture lacks."""
        attempt = self.attempt
        is_older = authority.upgrade < self.latest_upgrade
        if not self.latest_upgrade or is_older:
            self.retained = self.retained or None
        if not is_older and not image.is_retiring and not attempt:
            self.begin(authority, image)
        elif self.active is None and (attempt is None or is_older):
            self.active = image
            if attempt:
                attempt.previous, attempt.previous_is_unseen = image, False
            self.can_roll_back |= attempt is None
        else:
            self.bystanders += (image,)
            if len(self.bystanders) > MAXIMUM_BYSTANDERS:
                self._release(self.bystanders[0], continued=False)
                self.bystanders = self.bystanders[1:]
        self.latest_upgrade = max(self.latest_upgrade, authority.upgrade)

    def returned(self, place: Place, snapshot: Return) -> None:
        attempt = self.attempt
        if attempt and authority_of(snapshot) == attempt.authority and not attempt.returned:
            is_rollback = snapshot.operation is Operation.Rollback_To_Previous
            if attempt.rollback is Rollback.Maybe:
                attempt.rollback = Rollback.Yes if is_rollback else Rollback.No
            if snapshot.phase in TERMINAL:
                attempt.returned = place, snapshot

    def settle_if_shut_down(self) -> None:
        """When a promoted image has left in good order, nothing can change its transaction."""
        attempt = self.attempt
        if attempt and not self.lingering and _left_cleanly(attempt.image, alone=not attempt.previous):
            previous = attempt.previous
            if previous is None or _left_cleanly(previous, alone=False):
                self._settle_attempt(attempt, continued=False)

    def split_off(self) -> "Lineage":
        """Move the transaction under way, which the next one overlaps, to a lineage of its own."""
        alone = Lineage(self.results)
        alone.attempt, self.attempt = self.attempt, None
        alone.slot_poisoned, alone.retained = self.slot_poisoned, self.retained
        if attempt := alone.attempt:
            attempt.previous, alone.overlapped_at = None, attempt.image.last
            self.can_roll_back &= attempt.rollback is not Rollback.No
        self._forget_retired()
        return alone

    def finish(self) -> None:
        """The coordinator has ended, or the capture has."""
        has_ended_unseen = False
        if self.attempt and self.overlapped_at:
            image = self.attempt.image
            went_on = min(
                (place for place in image.sent.values() if place > self.overlapped_at), default=None
            )
            if went_on:
                message = "this candidate carried on after its coordinator had begun another upgrade"
                self._report(went_on, Breach(rules.SECOND_CANDIDATE, message), image.upgrade)
            has_ended_unseen = went_on is None
        self.settle(continued=has_ended_unseen)
        self.settle(continued=False)

    def settle(self, continued: bool) -> None:
        """Judge what has ended: all of it, unless the coordinator `continued` to another transaction."""
        if self.attempt:
            self._settle_attempt(self.attempt, continued)
        for image in self.bystanders:
            self._release(image, continued)
        self.bystanders = ()
        if self.active and (self.active.is_over or self.active.drains or not continued):
            self._release(self.active, continued)
            self._drop_active(continued and not self.active.drains)
        if not continued:
            self.lingering = None

    def _drop_active(self, may_linger: bool) -> None:
        image, self.active = self.active, None
        if not (image and may_linger) or image.channel.recorder is Recorder.Unknown:
            return
        if not image.closed or (image.sees_exits and not image.exited):  # poison closes a living image's lane
            self.lingering = image
            image.linger()

    def _recall_lingering(self, attempt: Attempt) -> None:
        """If the coordinator still held that image during this transaction, it was the active one."""
        image, began = self.lingering, attempt.image.first
        if image is None or attempt.previous:
            self.lingering = None
            return
        ends = [place for place in (image.closed, image.exited) if place and (image.exited or place > began)]
        if image.drains or (max(ends) > began if ends else image.sees_exits):
            attempt.previous, attempt.rollback, self.active = image, Rollback.No, image
            attempt.previous_is_phantom = False
        elif ends and (began.seconds_since(max(ends)) or 0) < _LATEST_SPAWN_RECORD_S:
            attempt.may_have_counted_on = image
        if ends or attempt.previous or attempt.image.promoted:
            self.lingering = None

    def _settle_attempt(self, attempt: Attempt, continued: bool) -> None:
        self._recall_lingering(attempt)
        image, previous = attempt.image, attempt.previous
        self.attempt = None
        if image.provision and self.retained_provision not in (None, image.provision):
            if attempt.rollback is Rollback.Yes:  # so that was a shutdown, and this is a new life
                self.retained = False
            attempt.rollback = Rollback.No
        if attempt.rollback is Rollback.Maybe and _was_cancelled_by_the_operator(image):
            attempt.rollback = Rollback.No
        self.saw_handoffs |= image.handed_listener
        for each in filter(None, (image, previous)):
            each.excuse_losses(self.saw_handoffs)
        verdict = attempt.judge(continued, self.slot_poisoned, _WITHOUT_ACTIVE[self.retained])
        self.results.transactions.append(attempt.transaction(verdict))
        upgrade = attempt.authority.upgrade
        if breach := attempt.breach(verdict):
            self._report(verdict.place, breach, upgrade)
        for place, warning in verdict.warnings:
            if not any(warning.rule is noted.rule for _, noted in image.breaches):
                self._report(place, warning, upgrade)
        if previous:
            self._report_breaches(previous, upgrade)
        self._report_breaches(image, upgrade)
        self._remember(attempt, verdict)
        self._forget_retired()
        self._hand_over(attempt, verdict, continued)

    def _remember(self, attempt: Attempt, verdict: Verdict) -> None:
        image, previous = attempt.image, attempt.previous
        if image.phase in PROMOTION_COMMITTED and previous:
            self.retained, self.retained_provision = True, previous.provision
        elif previous and image.phase is Phase.Canary and Phase.Rollback_Required in verdict.phases:
            if verdict.culprit is image:  # a Promote_Message may have been refused unseen
                self.retained, self.retained_provision = self.retained or None, None
        elif Phase.Completed in verdict.phases and attempt.rollback is not Rollback.No:
            # A rollback that succeeds retains what it rolled back from, if any of that was still running.
            self.retained = True if self.has_retired else False if attempt.rollback is Rollback.Yes else None
            self.retained_provision = self.retired_provision
        can_follow = not verdict.phases.isdisjoint((Phase.Completed, Phase.Rollback_Required))
        self.can_roll_back = can_follow and self.retained is not False
        self.slot_poisoned |= any(map(_poisoned_its_slot, filter(None, (image, previous))))
        self.phantom_active = attempt.previous_is_phantom and Phase.Completed not in verdict.phases

    def _hand_over(self, attempt: Attempt, verdict: Verdict, continued: bool) -> None:
        """Decide which image is now the active one, and account for the end of the other."""
        image, previous, upgrade = attempt.image, attempt.previous, attempt.authority.upgrade
        was_promoted = image.phase in PROMOTION_COMMITTED
        if was_promoted and Phase.Completed in verdict.phases:
            self.active = image
            if image.refusal and image.refusal.read_in not in (None, Phase.Draining_Previous):
                image.refusal = None  # the coordinator went on, so it cannot fail the next upgrade's drain
            if previous and not (previous.drains or previous.is_over) and continued:
                is_proven = previous.channel.recorder in SEES_EVERY_SEND and not previous.has_hole
                message = f"image {previous.generation} was not drained before the next upgrade began"
                rule = rules.PREVIOUS_NOT_DRAINED if is_proven else rules.HOLE
                self._report(attempt.end, Breach(rule, message), upgrade)
            return
        if image.orphaned and not (previous and previous.orphaned):
            self._report_orphan(image)
        if image.drains:
            self._retire(image, is_explained=verdict.culprit is image or was_promoted)
        if was_promoted and previous and (previous.drains or previous.is_over):
            # Its end is this transaction's failure, not a finding of its own.
            drains_in_promotion = 1 if image.promoted else 0
            if len(previous.drains) > drains_in_promotion:
                self._retire(previous, is_explained=drains_in_promotion > 0)
                if not image.drains:  # a rollback retains the candidate, unless it has found it dead
                    self.retired_provision = None
            if previous.orphaned:
                self._report_orphan(previous)
            self.phantom_active = bool(previous.closed) and Kind.Drained_Message in previous.sent
            self.phantom_active &= bool(image.died) and (
                previous.was_killed or previous.exit not in (None, Exit())
            )
            self._drop_active(continued and not self.has_retired)

    def _release(self, image: Image, continued: bool) -> None:
        """Account for an image that is part of no transaction any more."""
        image.excuse_losses(self.saw_handoffs)
        had_error = image.has_error
        self._report_breaches(image, image.upgrade)
        self.slot_poisoned |= _poisoned_its_slot(image)
        death = death_of_active(image, continued)
        if image.orphaned:
            self._report_orphan(image)
        elif image.drains or image.state is State.Drained:
            self._retire(image, is_explained=had_error)
        elif death and death[1]:
            self.can_roll_back = self.retained is not False
            message = f"the active image, generation {image.generation}, {how_it_ended(image)}"
            if not (had_error or image.lingers):
                self._report(death[0], Breach(rules.ACTIVE_DIED, message), image.upgrade)
        elif image.gone and image.sees_exits:
            how = "was killed" if death else "was killed by the coordinator"
            rule = rules.ACTIVE_DIED if death else rules.DRAIN_SKIPPED
            message = f"the active image, generation {image.generation}, {how} with no Drain_Message"
            self._report(image.gone, Breach(rule, message), image.upgrade)

    def _retire(self, image: Image, is_explained: bool) -> None:
        if not self.has_retired:
            self.has_retired, self.retired_provision = True, image.provision
        if _sat_out_its_drain(image):
            self.starved_by = image.generation
        if is_explained or image.has_hole:
            return
        who = f"image {image.generation}"
        if image.refusal:
            place, message = image.refusal.place, refused(image, image.refusal, who)
        elif image.died:
            place, message = image.died, f"{who} {how_it_ended(image)}"
        elif image.gone and (image.was_killed or image.state not in DONE):
            place, message = image.gone, f"{who} was killed before it had finished"
        else:
            return
        self._report(
            place, Breach(rules.DRAIN_FAILED, f"in a rollback or a shutdown, {message}"), image.upgrade
        )

    def _forget_retired(self) -> None:
        self.has_retired, self.retired_provision, self.starved_by = False, None, None

    def _report_orphan(self, image: Image) -> None:
        message = f"the coordinator's process ended while image {image.generation} was running"
        self._report(image.closed or image.last, Breach(rules.COORDINATOR_DIED, message), image.upgrade)

    def _report_breaches(self, image: Image, upgrade: int | None) -> None:
        for place, breach in image.breaches[image.breaches_reported :]:
            self._report(place, breach, upgrade)
        image.breaches_reported = len(image.breaches)

    def _report(self, place: Place, breach: Breach, upgrade: int | None) -> None:
        self.results.findings.append(Finding(place, breach.rule, upgrade, breach.message))


def _left_cleanly(image: Image, alone: bool) -> bool:
    if image.state is not State.Drained or image.breaches or len(image.channel.positions) > 1:
        return False
    if image.sees_exits:
        return image.exit == Exit() and image.closed is not None
    return alone or image.closed is not None


def _was_cancelled_by_the_operator(image: Image) -> bool:
    """A rollback is one operation with no token: it cancels only a canary that has not become ready."""
    cancel, started = image.sent.get(Kind.Cancel_Message), image.sent.get(Kind.Start_Canary_Message)
    return cancel is not None and started is None and not image.has_hole


def _poisoned_its_slot(image: Image) -> bool:
    """The coordinator met a bad frame or the end of the stream, or may have, inside an operation."""
    if image.died_in_operation or any(
        refusal.poisons for refusal in (image.refusal, image.unready) if refusal
    ):
        return True
    if image.state in (State.Prepared, State.Canary) and send_may_have_failed(image):
        return True
    if image.died and image.failure and image.drains and image.last_reply < image.drains[-1] < image.died:
        return not (image.unread_at_drain or image.lingers)  # its last words were read, so this met the end
    # Its answer to a Failure_Message during readiness can meet a closed lane.
    return image.died is not None and image.state in (State.Failed_Unready, State.Failed_Revoking)


def _sat_out_its_drain(image: Image) -> bool:
    if not (image.drains and image.gone) or image.died or image.exit == Exit():
        return False
    return is_prompt(image.drains[-1], image.gone) is not True and image.last_reply < image.drains[-1]
