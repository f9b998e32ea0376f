"""How a transaction ended that reached Promote_Message.

A failed promotion sends nothing and kills nothing, so its only traces are in what happens next.
"""

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.channel import FROM_STRACE, SEES_EVERY_SEND, Breach
from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.verdict import (
    Verdict,
    after,
    how_it_ended,
    is_before_reaping,
    is_prompt,
    may_have_died,
    only,
    refused,
)
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind

_ROLLBACK = only(Phase.Rollback_Required)
_EITHER = only(Phase.Completed, Phase.Rollback_Required)
_PREVIOUS = "the previous image"


class PromotionJudge:
    """`continued` says that the coordinator went on to another transaction."""

    def __init__(self, image: Image, previous: Image | None, continued: bool) -> None:
        self.image, self.previous, self.continued = image, previous, continued
        self.asked = image.sent.get(Kind.Promote_Message, image.first)
        # No upgrade can begin while a failed promotion's candidate lives.
        self.outlived = continued and image.state is State.Active and not image.gone
        if previous and not image.sees_exits and (previous.failure or len(previous.drains) > 1):
            self.outlived = False  # then it ended unseen

    def verdict(self) -> Verdict:
        verdict = self._unacknowledged() or self._undrained() or self._completed()
        image, previous = self.image, self.previous
        if verdict.phases == _ROLLBACK and previous and self._killed_after(previous):
            message = (
                "the previous image still counted as active when it ended, so the coordinator killed the "
                "promoted one: no image is serving"
            )
            return verdict.warning(image.gone or image.last, Breach(rules.PROMOTED_KILLED, message))
        return verdict

    def _killed_after(self, previous: Image) -> bool:
        image = self.image
        was_asked = image.drains or image.garbled_command
        if was_asked or image.died or image.failure or image.orphaned or previous.was_killed:
            return False
        return bool(previous.gone and image.gone and previous.gone < image.gone)

    def _unacknowledged(self) -> Verdict | None:
        image, previous = self.image, self.previous
        if self.outlived:
            return None

        def failed(cause: str, place: Place, phases: frozenset[Phase] = _ROLLBACK) -> Verdict:
            return Verdict(phases, cause, place, Phase.Promoting, image)

        if (refusal := image.refusal) and refusal.read_in is Phase.Promoting:
            return failed(refused(image, refusal, "the candidate"), refusal.place)
        first_drain = min((*image.drains, *(previous.drains if previous else ())), default=None)
        if late := self._late_acknowledgment(first_drain):
            cause = (
                f"Promote_Message was acknowledged{after(self.asked, late)}, past the coordinator's deadline"
            )
            return failed(cause, late).warning(late, Breach(rules.LATE, "the Acknowledgment came too late"))
        if image.phase is Phase.Draining_Previous:
            return None
        if image.has_hole and not image.failure:
            cause = "no Acknowledgment of Promote_Message is in the capture, which has a hole"
            return failed(cause, self.asked, _EITHER)
        if image.died and not (first_drain and first_drain < image.died):
            return failed(
                f"the candidate {how_it_ended(image)} before it acknowledged its promotion", image.died
            )
        if image.orphaned or not (first_drain or image.gone or self.continued):
            cause = "Promote_Message is unanswered where the record ends, and a timeout would leave no trace"
            return failed(cause, self.asked, only(Phase.Promoting, Phase.Rollback_Required))
        cause = "Promote_Message was not acknowledged before the coordinator's deadline"
        return failed(
            cause + (", or the candidate died" if not first_drain and may_have_died(image) else ""),
            self.asked,
        )

    def _late_acknowledgment(self, first_drain: Place | None) -> Place | None:
        image, previous = self.image, self.previous
        if not image.promoted:
            return None
        if first_drain and first_drain < image.promoted:
            return image.promoted
        if image.has_error:  # then unread bytes need not be the Acknowledgment
            return None
        if image.failure:
            return (
                image.promoted if image.unread_at_close > image.failure_length and not image.drains else None
            )
        # A coordinator that reads the Acknowledgment drains the previous image at once.
        skipped_previous = previous and not (
            previous.drains or previous.gone or _may_have_left_unseen(previous)
        )
        never_read = image.unread_at_drain or (image.unread_at_close and not image.drains)
        return image.promoted if never_read or (skipped_previous and image.drains) else None

    def _undrained(self) -> Verdict | None:
        image, previous = self.image, self.previous
        if previous is None:
            return None

        def failed(cause: str, place: Place, phases: frozenset[Phase] = _ROLLBACK) -> Verdict:
            return Verdict(phases, cause, place, Phase.Draining_Previous, previous)

        if self.outlived:
            return None
        if _may_have_left_unseen(previous):
            cause = f"{_PREVIOUS} was never drained: it had ended unseen, or the promotion ran out of time"
            return failed(cause, image.promoted or self.asked, _EITHER)
        if previous.refusal:
            return failed(refused(previous, previous.refusal, _PREVIOUS), previous.refusal.place)
        answer = previous.sent.get(Kind.Drained_Message)
        asked_again = min((*previous.drains[1:], *image.drains), default=None)
        if previous.died and not (asked_again and asked_again < previous.died):
            when = "after it had drained" if answer else "before it had drained"
            return failed(f"{_PREVIOUS} {how_it_ended(previous)} {when}", previous.died)
        finished = (previous.exited or previous.closed) if previous.sees_exits else answer
        went_unread = previous.unread_at_close and not previous.has_error  # else it sent a frame too many
        if answer and image.closed and image.closed < answer:  # a promotion lets go of nothing as it waits
            went_unread = True
        in_time = answer and not (went_unread or len(previous.drains) > 1 or previous.was_killed)
        if in_time and finished and not (asked_again and asked_again < finished):
            return None
        asked = previous.drains[0] if previous.drains else image.promoted or self.asked
        if previous.orphaned or not (asked_again or previous.gone or image.gone or self.continued):
            cause = f"{_PREVIOUS} has not finished where the record ends, and a timeout would leave no trace"
            return failed(cause, asked, only(Phase.Draining_Previous, Phase.Rollback_Required))
        if previous.has_hole:
            return failed(f"the capture lacks the end of {_PREVIOUS}'s drain", asked, _EITHER)
        cause = f"{_PREVIOUS} did not {'finish' if answer else 'drain'} before the coordinator's deadline"
        return failed(cause + (", or died" if not asked_again and may_have_died(previous) else ""), asked)

    def _completed(self) -> Verdict:
        image, previous = self.image, self.previous
        place = image.promoted or self.asked
        if previous:
            place = max(place, previous.exited or previous.sent.get(Kind.Drained_Message, place))
        verdict = Verdict(only(Phase.Completed), "", place, Phase.Draining_Previous)
        if self.outlived:
            return verdict
        dead, returned = image.died and image.found_dead, (previous and previous.closed) or place
        if previous and dead and dead < returned:
            cause = f"the promoted image {how_it_ended(image)} while {_PREVIOUS} was draining"
            phases = _EITHER if is_before_reaping(dead, returned) else _ROLLBACK
            return Verdict(phases, cause, dead, Phase.Draining_Previous, image)
        if previous and previous.drains and (late := self._killed_for_a_late_drain(previous)):
            return verdict._replace(phases=late[0], cause=late[1], culprit=previous)
        if self._drain_met_a_stale_reply():
            cause = "the Acknowledgment may have missed the deadline: the image's later drain got no time"
            return verdict._replace(phases=_EITHER, cause=cause, culprit=image)
        if self._was_let_go_after_a_slow_answer():
            cause = (
                "the Acknowledgment was slow and may have missed the deadline: the image was never drained"
            )
            return verdict._replace(phases=_EITHER, cause=cause, culprit=image)
        return verdict

    def _killed_for_a_late_drain(self, previous: Image) -> tuple[frozenset[Phase], str] | None:
        """An image that drains too late stays the active one, and the promoted one is killed at its end."""
        image, ended = self.image, previous.closed or previous.exited
        if not (ended and image.gone and self._killed_after(previous)):
            return None
        if self.continued and not may_have_died(image):
            return _ROLLBACK, f"{_PREVIOUS} did not finish before the coordinator's deadline"
        was_slow = is_prompt(previous.drains[0], ended) is False
        if not previous.closed:  # nothing shows when the coordinator noticed that end
            cause = f"the promoted image was killed, perhaps because {_PREVIOUS} drained too late"
            return (_EITHER, cause) if was_slow else None
        if (was_slow or self.continued) and is_prompt(ended, image.gone):
            return _EITHER, f"both images were let go: {_PREVIOUS} drained too late, or the coordinator ended"
        return None

    def _was_let_go_after_a_slow_answer(self) -> bool:
        """With no previous image to drain, only a recorder that sees reads can tell that it came in time."""
        image = self.image
        if self.previous or self.continued or image.channel.recorder in SEES_EVERY_SEND:
            return False
        is_let_go = image.gone and not (image.drains or image.died or image.failure)
        return bool(is_let_go and image.promoted and is_prompt(self.asked, image.promoted) is False)

    def _drain_met_a_stale_reply(self) -> bool:
        """For recorders that cannot see reads, the only sign of an Acknowledgment that came too late."""
        image = self.image
        if image.channel.recorder is Recorder.Model or image.failure or image.died:
            return False
        if not (image.drains and image.promoted and image.gone):
            return False
        cut_short = image.was_killed or image.state is State.Draining
        is_unproven = image.state is State.Draining and image.channel.recorder not in FROM_STRACE
        may_be_late = is_unproven or is_prompt(self.asked, image.promoted) is False
        return cut_short and may_be_late and bool(is_prompt(image.drains[0], image.gone))


def _may_have_left_unseen(previous: Image) -> bool:
    is_blind = previous.has_hole or previous.channel.recorder is Recorder.Unknown
    return is_blind and previous.state in (State.Active, State.Failed_Active) and not previous.gone
