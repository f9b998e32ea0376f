"""Judge what an agent did with any script, by what the real agent may do with it.

Allowed: any speed, any compensation result, any failure wording, readiness that comes early, late or never,
and every race that follows from those or from closing the lanes without waiting.
"""

import signal
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import tee
from typing import NamedTuple

from flyology_scapy.capture.events import Exit
from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.payloads import Provision, decode_payload, failure_text
from flyology_scapy.protocol.wire import Kind, Status
from flyology_scapy.text import counted, shown
from flyology_sim.conform.prediction import Prediction, predictions
from flyology_sim.conform.stimuli import stimuli_of
from flyology_sim.images import Await, ScriptStep, Send, Shut
from flyology_sim.peers.script import Reaction, Reply


class Judgement(StrEnum):
    CONFORMS = "conforms"
    # Notes
    STRICTER = "stricter"
    NOT_READY = "not ready"
    APPLICATION_REFUSED = "application refused"
    # Failures
    CRASH = "crash"
    HANG = "hang"
    ACCEPTED_INVALID = "accepted invalid"
    REFUSED_VALID = "refused valid"
    WRONG_REPLY = "wrong reply"
    WRONG_EXIT = "wrong exit"


_NOTES = (Judgement.STRICTER, Judgement.NOT_READY, Judgement.APPLICATION_REFUSED)
_FAILURE = Kind.Failure_Message
_WITHDRAWAL = (Kind.Admission_Revoked_Message, Kind.Drained_Message, Kind.Compensation_Message)
# The ways in which the real agent refuses: its last replies, and its exit code.
_REFUSALS = {(): 1, (_FAILURE,): 1, (*_WITHDRAWAL, _FAILURE): 0}


class Verdict(NamedTuple):
    """`matched` counts the replies that were right. `step` is the one that the agent mishandled, if any."""

    judgement: Judgement
    message: str = ""
    matched: int = 0
    step: int | None = None
    expected: str = ""

    @property
    def is_note(self) -> bool:
        return self.judgement in _NOTES

    @property
    def failed(self) -> bool:
        return self.judgement is not Judgement.CONFORMS and not self.is_note


def judge(
    steps: Sequence[ScriptStep], authority: Authority, reaction: Reaction, accepted: Provision | None = None
) -> Verdict:
    """`accepted` is a provision that the application takes, so that its refusing another is only a note.

    With none, it must take every valid one. A reaction with no exit is taken to have had all the time due.
    """
    played = steps if reaction.stalled_at is None else steps[: reaction.stalled_at + 1]
    return Oracle(played, authority, accepted).judge(reaction)


def summary(kinds: Sequence[str], how: Exit | None) -> str:
    ending = "stays" if how is None else _signal_name(how.signal) if how.signal else f"exit {how.code}"
    return ", ".join([*kinds[:12], *["..."] * (len(kinds) > 12), ending])


def reply_name(reply: Reply) -> str:
    status, frame = decode(reply.data)
    if status is Status.Need_More_Data:
        return f"{counted(len(reply.data), 'byte')} of an unfinished frame"
    return frame.kind.name if status is Status.Decoded else f"a frame with {status.name}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _difference(reply: Reply, expected: Frame) -> str | None:
    """What is wrong with a reply, as a phrase. Wording and the compensation result are the application's."""
    frame, name = reply.frame, reply_name(reply)
    if frame is None or frame.kind is not expected.kind:
        return f"{name} in place of {expected.kind.name}"
    if frame.authority != expected.authority:
        return f"{name} under the wrong authority ({frame.authority}, not {expected.authority})"
    if frame.sequence != expected.sequence:
        return f"{name} with the wrong sequence ({frame.sequence}, not {expected.sequence})"
    if (status := decode_payload(frame.kind, frame.payload)[0]) is not Status.Decoded:
        return f"{name} with a bad payload ({status.name})"
    if frame.kind in (_FAILURE, Kind.Compensation_Message) or frame.payload == expected.payload:
        return None
    return f"{name} with " + (
        "a proof that is not the provision's" if expected.payload else "a stray payload"
    )


class Oracle:
    """The steps are those that were played. The model runs only as often as a verdict needs."""

    def __init__(
        self, steps: Sequence[ScriptStep], authority: Authority, accepted: Provision | None = None
    ) -> None:
        self._steps, self._authority = steps, authority
        self._stimuli = stimuli_of(steps, authority)
        self._closes = any(stimulus.action == Shut("both") for stimulus in self._stimuli)
        self._predictions = predictions(self._stimuli, authority, accepted)

    def predictions(self) -> Iterator[Prediction]:
        self._predictions, copy = tee(self._predictions)
        return copy

    def may_send(self, kind: Kind, after: int) -> bool:
        """Whether the real agent could send this kind after its first `after` replies."""
        return any(reply.kind is kind for one in self.predictions() for reply in one.replies[after:])

    def is_settled(self, reaction: Reaction) -> bool:
        """Whether a living agent owes nothing, or has gone wrong in a way that no later reply explains."""
        verdict = self.judge(reaction)
        if verdict.judgement is Judgement.ACCEPTED_INVALID:
            return all(reply_name(reply) != _WITHDRAWAL[0].name for reply in reaction.replies)
        return not verdict.failed

    def judge(self, reaction: Reaction) -> Verdict:
        tried = []
        for prediction in self.predictions():
            matched = self._matched(reaction, prediction)
            if self._fulfils(reaction, prediction, matched):
                return self._allowed(reaction, prediction)
            tried.append((matched, prediction))
        for matched, prediction in tried:
            if verdict := self._stricter(reaction, prediction, matched):
                return verdict
        # A failing application explains nothing that it does not explain whole.
        usual = [pair for pair in tried if pair[1].application in ("healthy", "unready")]
        if Await(Kind.Ready_Message) not in self._steps:
            usual.reverse()  # Ready is not owed, so on a tie its absence is not the fault
        matched, prediction = max(usual, key=lambda pair: pair[0])
        cause = prediction.causes[matched] if matched < len(prediction.causes) else prediction.ends_at
        cause = min(cause, len(self._stimuli) - 1)
        rest = [reply.kind.name for reply in prediction.replies[matched:]]
        expected = summary(rest, None if prediction.code is None else Exit(prediction.code))
        step = self._stimuli[cause].step if self._stimuli else None
        return Verdict(*self._fault(reaction, prediction, matched, cause), matched, step, expected)

    def _is_early(self, reply: Reply, cause: int) -> bool:
        return reply.step < self._stimuli[cause].step

    def _matched(self, reaction: Reaction, prediction: Prediction) -> int:
        rows = zip(reaction.replies, prediction.replies, prediction.causes, strict=False)
        for index, (reply, expected, cause) in enumerate(rows):
            if _difference(reply, expected) or self._is_early(reply, cause):
                return index
        return min(len(reaction.replies), len(prediction.replies))

    def _fulfils(self, reaction: Reaction, prediction: Prediction, matched: int) -> bool:
        how = reaction.exit
        if matched < len(reaction.replies) or (how and how.signal):
            return False
        code = how.code if how else None
        if self._closes:  # any reply may have met the closed lane
            return code in (prediction.code, 1)
        return matched == len(prediction.replies) and code == prediction.code

    def _allowed(self, reaction: Reaction, prediction: Prediction) -> Verdict:
        count, said = len(reaction.replies), _said(reaction)
        if prediction.application == "fails":
            return Verdict(
                Judgement.APPLICATION_REFUSED, f"the application refused the provision{said}", count
            )
        if prediction.application == "fails_readiness":
            return Verdict(Judgement.NOT_READY, f"the application failed readiness{said}", count)
        stalled = None if reaction.stalled_at is None else self._steps[reaction.stalled_at]
        if prediction.application == "unready" and stalled == Await(Kind.Ready_Message) and not reaction.exit:
            return Verdict(Judgement.NOT_READY, "the application did not become ready", count)
        return Verdict(Judgement.CONFORMS, "", count)

    def _stricter(self, reaction: Reaction, prediction: Prediction, matched: int) -> Verdict | None:
        """Did it refuse, as the real agent refuses, a thing that the real agent lets pass and none sends?"""
        for index, stimulus in enumerate(self._stimuli[: min(prediction.refuses_at, prediction.ends_at + 1)]):
            if stimulus.usual:
                continue
            before = sum(cause < index for cause in prediction.causes)
            cuts = range(before, before + 1)
            if not isinstance(stimulus.action, Send):  # the other lane may overtake frames
                before = sum(reply.step < stimulus.step for reply in reaction.replies)
            if index not in prediction.causes or not isinstance(stimulus.action, Send):
                cuts = range(before, matched + 1)  # it may be noticed at any later time
            if any(cut <= matched and self._refuses_from(reaction, cut) for cut in cuts):
                message = f"refused {stimulus.text}, which the real agent lets pass"
                return Verdict(Judgement.STRICTER, message, matched, stimulus.step)
        return None

    def _refuses_from(self, reaction: Reaction, cut: int) -> bool:
        tail = reaction.replies[cut:]
        for kinds, code in _REFUSALS.items():
            frames = [Frame(kind, self._authority, cut + n) for n, kind in enumerate(kinds, 1)]
            whole = len(tail) == len(kinds) or (self._closes and len(tail) < len(kinds))
            if whole and reaction.exit == Exit(code) and not any(map(_difference, tail, frames)):
                return True
        return False

    def _fault(
        self, reaction: Reaction, prediction: Prediction, matched: int, cause: int
    ) -> tuple[Judgement, str]:
        how, refuses = reaction.exit, cause >= prediction.refuses_at
        stimulus = self._stimuli[cause].text if self._stimuli else "its start"
        if Kind.Prepared_Message in (
            frame.kind
            for frame, at in zip(prediction.replies[:matched], prediction.causes, strict=False)
            if at == cause
        ):  # the listener is dealt with, and a frame was waiting behind it
            waiting = (other for other in self._stimuli[:cause] if not other.usual)
            stimulus = next((other.text for other in waiting), stimulus)
        due = prediction.replies[matched] if matched < len(prediction.replies) else None
        if how and how.signal:
            return Judgement.CRASH, f"died by {_signal_name(how.signal)} on {stimulus}"
        if matched < len(reaction.replies):
            reply = reaction.replies[matched]
            kind, name = reply.frame.kind if reply.frame else None, reply_name(reply)
            if due and not _difference(reply, due):
                return Judgement.WRONG_REPLY, f"sent {name} before it was sent {stimulus}"
            if kind is _FAILURE and not refuses and (due or prediction.code is None):
                return Judgement.REFUSED_VALID, f"refused {stimulus}{_said(reaction)}"
            refusal_is_due = refuses and not any(
                earlier.kind in (*_WITHDRAWAL, _FAILURE) for earlier in prediction.replies[:matched]
            )
            if refusal_is_due and kind not in (None, _FAILURE, due and due.kind):
                return (
                    Judgement.ACCEPTED_INVALID,
                    f"answered {stimulus} with {name}; the real agent refuses it",
                )
            what = _difference(reply, due) if due else f"{name}, where the real agent says nothing more"
            return Judgement.WRONG_REPLY, f"on {stimulus}, sent {what}"
        if how is None:
            missing = f"sent no {due.kind.name}" if due else "did not exit"
            return Judgement.HANG, f"{missing} after {stimulus}" + ", which the real agent refuses" * refuses
        if due is None and prediction.code is not None:
            return Judgement.WRONG_EXIT, f"exited with {how.code}, not {prediction.code}, after {stimulus}"
        ending = f"exited with {how.code} on {stimulus}" + (f", with no {due.kind.name}" if due else "")
        if how.code > 1:
            return Judgement.CRASH, ending
        if due is None or (how.code and not refuses):
            return Judgement.REFUSED_VALID, ending
        return Judgement.WRONG_REPLY, ending


def _said(reaction: Reaction) -> str:
    frames = (reply.frame for reply in reaction.replies)
    texts = (failure_text(frame.payload) for frame in frames if frame and frame.kind is _FAILURE)
    return next((f': "{shown(text[:200])}"' for text in texts), "")
