"""How a transaction ended that never reached Promote_Message."""

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.channel import Breach
from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.verdict import (
    Verdict,
    after,
    death_of_active,
    how_it_ended,
    is_before_reaping,
    is_prompt,
    may_have_died,
    only,
    refused,
    said,
    send_may_have_failed,
    waiting_for,
)
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import IDLE, State
from flyology_scapy.protocol.policy import TERMINAL, Phase, phase_after_failure
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_scapy.text import shown

_PENDING = Compensation.Compensation_Pending
_NOT_UNDONE = (_PENDING, Compensation.Irreversible_Effects, Compensation.Compensation_Failed)
_TOKEN_OR_DEADLINE = "a cancellation token (Cancelled) and a deadline (Failed) look alike on the wire"


class CandidateJudge:
    """`continued` says that the coordinator went on to another transaction."""

    def __init__(
        self, image: Image, previous: Image | None, continued: bool, slot_poisoned: bool, past_is_unseen: bool
    ) -> None:
        self.image, self.previous, self.past_is_unseen = image, previous, past_is_unseen
        self.continued, self.slot_poisoned = continued, slot_poisoned

    def verdict(self, phases_without_active: frozenset[Phase]) -> Verdict:
        own = self._own_verdict()
        image, previous = self.image, self.previous
        death = previous and death_of_active(previous, self.continued)
        if not previous or not death or image.drains or not (previous.found_dead or not previous.sees_exits):
            return own
        # Each snapshot first looks for dead images, so a death before the operation returns overrides it.
        place, is_certain = max(previous.found_dead or death[0], image.first), death[1]
        returned = image.closed or image.exited or (own.place if own.phases <= TERMINAL else None)
        reaped = max(returned, image.exited or returned) if returned else None
        if reaped and reaped < place:
            return own
        if not is_certain:
            cause = "both images were let go: the active one died, or the coordinator ended with no shutdown"
            return own._replace(phases=own.phases | phases_without_active, cause=cause, culprit=previous)
        cause = f"the active image {how_it_ended(previous)}"
        was_noticed = bool(returned and previous.closed and previous.closed < returned)
        has_own_end = image.died or image.state not in IDLE or image.garbled_command
        if not was_noticed and returned and is_before_reaping(place, returned) and own.phases <= TERMINAL:
            cause = f"{own.cause}; and {cause} as the operation ended"
            return own._replace(phases=own.phases | phases_without_active, cause=cause, culprit=previous)
        if has_own_end:
            return own._replace(
                phases=phases_without_active, cause=f"{own.cause}; and {cause}", culprit=previous
            )
        cause += ", so the coordinator kills the candidate"
        if len(phases_without_active) > 1:
            cause += (
                "; the phase depends on whether an earlier executable is retained, which the capture lacks"
            )
        return self._uncompensated(Verdict(phases_without_active, cause, place, image.phase, previous))

    def _own_verdict(self) -> Verdict:
        image = self.image
        if image.spawn_failure is not None:
            cause = f"{shown(image.executable)} could not be started: {shown(image.spawn_failure)}"
            return self._trouble(cause, Phase.Failed)
        if (image.drains or image.state is State.Finished) and image.phase in (Phase.Prepared, Phase.Canary):
            cause, asked = (
                "the coordinator shut down, and drained the candidate",
                (*image.drains, image.first)[0],
            )
            return self._uncompensated(Verdict(only(image.phase), cause, asked, image.phase))
        if (refusal := image.refusal) and refusal.read_in is not None:
            cause = self._with_readiness(refused(image, refusal, "the candidate"))
            phases = only(phase_after_failure(refusal.read_in))
            if refusal.read_in is Phase.Provisioning and image.unread_at_close >= image.failure_length > 0:
                phases |= {Phase.Cancelled}
                cause += f", which the coordinator never read: {_TOKEN_OR_DEADLINE}"
            return Verdict(phases, cause, refusal.place, refusal.read_in, image)
        if image.phase is Phase.Cancelled:
            return self._cancelled()
        if image.garbled_command and image.gone and image.state in IDLE:
            return self._in_unknown_operation(self._trouble("the coordinator's command was damaged"))
        if image.died or image.failure or image.phase is Phase.Failed:
            return self._death()
        if image.orphaned:
            cause = "the coordinator's process ended"
            return self._uncompensated(
                Verdict(only(image.phase), cause, image.gone or image.last, image.phase)
            )
        if image.gone or self.continued or (image.state not in IDLE and self._previous_was_drained_later()):
            return self._let_go()
        verdict = Verdict(only(image.phase), "the capture ends here", image.last, image.phase)
        if image.state in IDLE:
            return verdict
        message = f"the capture ends in {image.phase.name}, before the operation does"
        return verdict.warning(image.last, Breach(rules.UNFINISHED, message))

    def _previous_was_drained_later(self) -> bool:
        return bool(
            self.previous and self.previous.drains and self.previous.drains[0] > self.image.last_reply
        )

    def _trouble(self, cause: str, *phases: Phase) -> Verdict:
        image = self.image
        return Verdict(only(*phases), cause, image.gone or image.last, image.phase, image)

    def _with_readiness(self, cause: str) -> str:
        image = self.image
        if image.unready:
            return f"{refused(image, image.unready, 'the candidate')}; then, in the cancellation, {cause}"
        return f"the candidate failed readiness; then {cause}" if image.recovered_alone else cause

    def _death(self) -> Verdict:
        image = self.image
        cause = f"the candidate {how_it_ended(image)}"
        if image.state not in IDLE and waiting_for(image):
            cause += f" while {waiting_for(image)} was awaited"
        verdict = self._trouble(self._with_readiness(cause), Phase.Failed)
        if image.failure:
            verdict = verdict._replace(place=image.sent.get(Kind.Failure_Message, verdict.place))
        during = next(phase for phase, _ in reversed(image.timeline) if phase is not Phase.Failed)
        verdict = verdict._replace(during=during, compensation=_PENDING if during is Phase.Canary else None)
        if image.state in IDLE and send_may_have_failed(image):
            verdict = self._in_unknown_operation(verdict)
            if len(verdict.phases) > 1:
                return verdict._replace(cause=f"{verdict.cause}, perhaps just as a command was sent to it")
        return verdict

    def _in_unknown_operation(self, verdict: Verdict) -> Verdict:
        """An operation failed at its first step, and no record says which it was."""
        image = self.image
        phases = {Phase.Failed, Phase.Rollback_Required} if image.phase is Phase.Canary else {Phase.Failed}
        if not self.continued:
            phases.add(image.phase)  # a shutdown
        return verdict._replace(phases=frozenset(phases))

    def _cancelled(self) -> Verdict:
        image = self.image
        (during, _), (_, place) = image.timeline[-2:]
        if image.unread_at_close > image.failure_length and not image.has_error:
            verdict = self._trouble(
                "the cancellation ran out of time before its last reply was read", Phase.Failed
            )
            compensation = None if during is Phase.Cancelling else _PENDING
            return self._without_time(verdict._replace(during=during, compensation=compensation))
        verdict = Verdict(only(Phase.Cancelled), "the operator cancelled it", place, during)
        if image.unready:
            cause = refused(image, image.unready, "the candidate")
            verdict = Verdict(verdict.phases, cause, image.unready.place, Phase.Canary, image)
        elif image.failure or image.recovered_alone:
            cause = f"the candidate failed readiness: {said(image)}".removesuffix(": ")
            verdict = Verdict(verdict.phases, cause, image.last_reply, Phase.Canary, image)
        if (
            image.channel.recorder is Recorder.Tap
            and image.was_killed
            and is_prompt(place, image.gone or place)
        ):
            cause = "it was killed as it answered, and a tap cannot see whether the answer came in time"
            return verdict._replace(phases=only(Phase.Cancelled, Phase.Failed), cause=cause, culprit=image)
        if image.compensation in _NOT_UNDONE:
            message = f"the canary's compensation ended {image.compensation.name}"
            return verdict.warning(place, Breach(rules.INCOMPLETE_COMPENSATION, message))
        return verdict

    def _let_go(self) -> Verdict:
        """The channel ended with no word from the agent."""
        image = self.image
        if image.state is State.Spawned:
            return self._never_greeted()
        if image.state in IDLE:
            return self._let_go_while_idle()
        waited = after(max(image.sent.values(), default=image.first), image.gone) if image.gone else ""
        cause = f"the coordinator gave up waiting for {waiting_for(image) or 'the candidate'}{waited}"
        if may_have_died(image):
            cause += ", or the candidate died"
        if image.phase in (Phase.Starting, Phase.Provisioning):
            return self._trouble(f"{cause}: {_TOKEN_OR_DEADLINE}", Phase.Cancelled, Phase.Failed)
        return self._without_time(self._trouble(self._with_readiness(cause), Phase.Failed))

    def _never_greeted(self) -> Verdict:
        cause = "the image was killed before any Hello"
        if not self.slot_poisoned:
            cause += ": by a cancellation token (Cancelled), or for a slot poisoned earlier (Failed)"
            return self._trouble(cause, Phase.Cancelled, Phase.Failed)
        verdict = self._trouble(
            f"{cause}, because an earlier image poisoned its slot's channel", Phase.Failed
        )
        message = (
            "a poisoned slot is never reset: every upgrade into it fails until the coordinator is restarted"
        )
        return verdict.warning(verdict.place, Breach(rules.POISONED_SLOT, message))

    def _let_go_while_idle(self) -> Verdict:
        image = self.image
        readings: dict[str, frozenset[Phase]] = {}
        if not (self.continued or self._previous_was_drained_later()):
            readings["the coordinator ended with no shutdown"] = only(image.phase)
        if (
            image.state is State.Prepared
            and is_prompt(image.last_reply, image.gone or image.last) is not False
        ):
            readings["a token or a deadline fired as it became prepared"] = only(
                Phase.Cancelled, Phase.Failed
            )
        if may_have_died(image):
            readings["it died"] = only(Phase.Failed)
        if self.past_is_unseen and not self.previous:
            readings["an active image died unseen"] = only(Phase.Failed, Phase.Rollback_Required)
        elif not readings:
            readings["an active image died unseen"] = only(Phase.Failed)
        cause = "the candidate was let go between operations: " + ", or ".join(readings)
        verdict = self._trouble(cause, *frozenset().union(*readings.values()))
        if verdict.phases == {image.phase}:
            return self._uncompensated(verdict._replace(culprit=None))
        if verdict.phases == {Phase.Failed} and may_have_died(image) and image.phase is Phase.Canary:
            return verdict._replace(compensation=_PENDING)
        return verdict

    def _without_time(self, verdict: Verdict) -> Verdict:
        sent, gone = self.image.sent, self.image.gone
        started, cancel = sent.get(Kind.Start_Canary_Message), sent.get(Kind.Cancel_Message)
        if not (started and cancel and gone and is_prompt(cancel, gone)) or self.image.unready:
            return verdict
        if sent.get(Kind.Ready_Message, cancel) < cancel:
            return verdict
        cause = (
            f"the candidate was not ready{after(started, cancel)}, and was killed as soon as Cancel was sent"
        )
        message = "readiness used up the deadline, so the canary had no time to drain or compensate"
        verdict = verdict._replace(cause=cause, place=cancel, during=Phase.Canary)
        return verdict.warning(cancel, Breach(rules.CANCEL_WITHOUT_TIME, message))

    def _uncompensated(self, verdict: Verdict) -> Verdict:
        if self.image.phase is not Phase.Canary:
            return verdict
        message = f"the canary was admitted and never compensated, yet shows {self.image.compensation.name}"
        if self.image.compensation is _PENDING:
            return verdict
        return verdict.warning(verdict.place, Breach(rules.UNCOMPENSATED_CANARY, message))
