"""Labelled steps in words. No other module words a cause."""

import signal
from collections.abc import Iterable, Sequence

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.judgement import Judgement, Note, Story
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.analysis.check.seen_image import SeenImage
from flyology_scapy.model.state import LATEST, UNSEEN
from flyology_scapy.model.steps import Deed, Label, Mark
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import PROMOTION_COMMITTED, Phase
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_scapy.text import duration, shown

_L = Label
_SIGNAL_NAMES = {int(member): member.name for member in signal.Signals}
_WAITS = (  # in the order in which they come within one phase
    *(Kind.Acknowledgment, Kind.Capability_Ready, Kind.Capability_Adopted, Kind.Prepared_Message),
    *(Kind.Ready_Message, Kind.Admission_Revoked_Message, Kind.Drained_Message, Kind.Compensation_Message),
)
_DECISIVE = (_L.Rolled_Back, _L.Shut_Down, _L.Finalized, _L.Orphaned)
_DEADLINE = "before the coordinator's deadline"

# What needs no more of the capture than the image's name.
PHRASES = {
    _L.Withdrew: "{who} failed readiness",
    _L.Token_Fired: "a cancellation token fired",
    _L.Lane_Gone: "{who} was closed or killed in an earlier operation, so the coordinator cannot drain it",
    _L.Cancelled: "the operator cancelled it",
    _L.Shut_Down: "the coordinator shut down",
    _L.Finalized: "the coordinator ended with no Shutdown, and killed its images",
    _L.Initialized: "a coordinator is initialized",
    _L.Rolled_Back: "this was a rollback",
    _L.Drain_Failed: "{who} did not drain cleanly",
    _L.Drain_Skipped: "{who} was killed by the coordinator with no Drain_Message",
    _L.Orphaned: "the coordinator's process ended while {who} was running",
    _L.Started_In_Poison: "{who} was killed before any Hello, because an earlier image poisoned its slot",
    _L.Slot_Poisoned: "the lane of {who} broke inside an operation, which poisons its slot",
    _L.Poison_Survives: "a slot's poison survives Shutdown and Initialize",
    _L.Rollback_Starved: (
        "an image sat out the rollback's deadline, which left the fresh start no time: no image is serving"
    ),
    _L.Promoted_Killed: (
        "the previous image still counted as active when it ended, so the coordinator killed the promoted "
        "one: no image is serving"
    ),
    _L.Canary_Uncompensated: "the canary was admitted and never compensated, yet shows Not_Required",
    _L.Cancel_Without_Time: "readiness used up the deadline, so the canary had no time to compensate",
    _L.Wedged: "while the candidate lives, Start_Upgrade, Cancel and Promote are refused",
    _L.Failure_Unnoticed: "snapshots go on showing {who} as active until its process exits",
    _L.Failure_Erased: "the start erases the dead canary's Failed and Compensation_Pending",
    _L.Rollback_Lost: "the earlier upgrade can no longer be rolled back",
    _L.Replaced_Unseen: "{who} was drained by an upgrade to an image with no tap, which may have failed",
    _L.Second_Candidate: "{who} carried on after its coordinator had begun another upgrade",
    _L.Previous_Not_Drained: "the previous image was not drained in this promotion",
}
_LOST = {
    Deed.Command: "a command to {who}",
    Deed.Reply: "a frame from {who}",
    Deed.Handoff: "the listener's handoff to {who}",
    Deed.Close: "the closing of the lane of {who}",
}
# Each of these is told by the one that is paired with it, where both are there.
_TOLD_BY = {
    _L.Died: (_L.Gave_Up,),
    _L.Refused_Reply: (_L.Gave_Up, _L.Misspoke),
    _L.Lane_Ended: (_L.Gave_Up,),
    _L.Found_Dead: (_L.Gave_Up, _L.Died),
    _L.Bad_Exit: (_L.Gave_Up, _L.Died),
}


def how_it_ended(image: SeenImage) -> str:
    if image.exit and image.exit.signal:
        return f"was killed by {_SIGNAL_NAMES.get(image.exit.signal, f'signal {image.exit.signal}')}"
    return (
        f"exited with {image.exit.code}"
        if image.exit
        else "closed its control lane"
        if image.ended
        else "died"
    )


def _said(image: SeenImage | None) -> str:
    if image is None or image.failure is None:
        return "gave up"
    return f'reported "{shown(image.failure)}"' if image.failure else "reported a failure with no text"


def _after(earlier: Place | None, later: Place | None) -> str:
    seconds = later.seconds_since(earlier) if earlier and later and earlier < later else None
    return "" if seconds is None else f" after {duration(seconds)}"


def phrase(episode: Episode, mark: Mark, who: str) -> str:
    image, label = episode.images.get(mark.image), mark.label
    if label in PHRASES:
        return PHRASES[label].format(who=who)
    if image is None and label not in (Label.Lost, Label.Unfinished):
        return f"{who} {'died' if label in (Label.Died, Label.Found_Dead) else 'did not drain cleanly'}"
    ended = how_it_ended(image) if image else "died"
    awaited = Kind(mark.detail).name if mark.detail in tuple(Kind) else ""
    match label:
        case Label.Gave_Up:
            return f"{who} {_said(image)}"
        case Label.Died | Label.Found_Dead:
            return f"{who} {ended}"
        case Label.Lane_Ended:
            return f"the lane of {who} ended while {awaited} was awaited"
        case Label.Send_Failed:
            return f"{awaited or 'the listener'} could not be sent to {who}"
        case Label.Bad_Exit:
            return f"{who} finished its work, but then {ended}"
        case Label.Spawn_Failed if image:
            return f"{shown(image.executable)} could not be started: {shown(image.spawn_failure or b'')}"
        case Label.Refused_Reply | Label.Misspoke:
            return _refusal(image, awaited, who)
        case Label.Deadline_Passed:
            return _timeout(image, mark, who)
        case Label.Unfinished:
            silent = ", and a timeout there would leave no record" * (mark.phase in PROMOTION_COMMITTED)
            return f"the capture ends in {mark.phase.name}, before the upgrade has an outcome{silent}"
        case Label.Lost:
            return f"the capture lacks {_LOST.get(Deed(mark.detail), 'the end of {who}').format(who=who)}"
    return f"a record of {who} fits no run of a real coordinator"


def _refusal(image: SeenImage | None, awaited: str, who: str) -> str:
    errors = (
        [breach for _, breach in image.breaches if breach.rule.severity is Severity.error] if image else []
    )
    if breach := next(iter(errors or (image.suspicions.values() if image else ())), None):
        return breach.message
    if image and image.failure is not None:
        return f"{who} {_said(image)}"
    return f"{who} sent another frame where {awaited} was awaited" if awaited else f"{who} spoke out of turn"


def _timeout(image: SeenImage | None, mark: Mark, who: str) -> str:
    waited = _after(image.last_command, image.closed or image.ended) if image else ""
    if not mark.detail:
        has_drained = mark.phase is not Phase.Cancelled
        return f"{who} {'drained' if has_drained else 'answered'}, but never exited {_DEADLINE}"
    if mark.detail == Kind.Drained_Message:
        return f"{who} did not drain {_DEADLINE}"
    if mark.phase is Phase.Promoting:
        return f"Promote_Message was not acknowledged {_DEADLINE}"
    if mark.detail == Kind.Ready_Message and image:
        waited = _after(image.sent.get(Kind.Start_Canary_Message), image.sent.get(Kind.Cancel_Message))
    return f"the coordinator gave up waiting for {Kind(mark.detail).name}{waited}"


def _role(mark: Mark, marks: Sequence[Mark]) -> str:
    """What the image is to the transaction."""
    is_promoting = any(
        each.phase in PROMOTION_COMMITTED for each in marks if each.label is not Label.Rolled_Back
    )
    if mark.image == LATEST:
        return (
            "the promoted image"
            if mark.label in (Label.Died, Label.Gave_Up) and mark.detail == State.Active
            else "the candidate"
        )
    role = "previous" if is_promoting else "active"
    return f"the {role} image, which is not in the capture," if mark.image == UNSEEN else f"the {role} image"


def _distinct(marks: Iterable[Mark]) -> list[Mark]:
    """One for each label and image. Of waits that were given up, the last is the one that shows."""
    subjects: dict[tuple[Label, int], Mark] = {}
    for mark in marks:
        subjects.setdefault((mark.label, mark.image), mark)
    return list(subjects.values())


def _is_told(mark: Mark, others: Iterable[Mark]) -> bool:
    return any(each.image == mark.image and each.label in _TOLD_BY.get(mark.label, ()) for each in others)


def _is_in(mark: Mark, marks: Iterable[Mark]) -> bool:
    return any(each[:2] == mark[:2] for each in marks)


def _lateness(story: Story) -> list[tuple[Phase, int]]:
    """Paths differ in which wait a deadline ended. The capture shows the last of those waits."""
    waits = (mark for mark in story.causes if mark.label is Label.Deadline_Passed)
    return [
        (mark.phase, _WAITS.index(mark.detail) if mark.detail in _WAITS else len(_WAITS)) for mark in waits
    ]


def of_transaction(episode: Episode, judgement: Judgement) -> str:
    """What every path shares, then what each phase would need besides."""
    if judgement.phases == (Phase.Completed,):
        return ""
    stories = sorted(judgement.stories, key=_lateness, reverse=True)
    everything = [mark for story in stories for mark in story.causes]
    shared = [
        mark for mark in _distinct(stories[0].causes) if all(_is_in(mark, each.causes) for each in stories)
    ]

    def words(marks: Iterable[Mark], joint: str) -> str:
        return joint.join(
            dict.fromkeys(phrase(episode, mark, _role(mark, everything)) for mark in _distinct(marks))
        )

    asides = (Label.Rolled_Back, Label.Cancelled) if judgement.failure else (Label.Rolled_Back,)
    told = [mark for mark in shared if mark.label not in asides and not _is_told(mark, shared)]
    parts = [words(told, "; then ")]
    if any(mark.label is Label.Found_Dead and mark.detail for mark in shared) and all(
        mark.image != LATEST for mark in told
    ):
        parts[0] += ", so the coordinator kills the candidate"
    conditions = _conditions(stories, shared)
    if len(conditions) > 1:
        parts += _by_phase(
            {
                phase: "" if None in marks else words(filter(None, marks), ", or ")
                for phase, marks in conditions.items()
            }
        )
    elif not told:
        parts.append(
            words(
                (
                    mark
                    for mark in everything
                    if mark in (*conditions.values(),)[0] and mark.label not in asides
                ),
                ", or ",
            )
        )
    if judgement.failure and not any(parts):
        parts.append("no record shows why" if episode.began else "the capture begins too late to show why")
    if len(conditions) > 1 or len({story.has_failed for story in stories}) > 1:
        parts.append(episode.sight.abilities.blind_spot)
    text = "; ".join(filter(None, parts))
    has_failed_rollback = Mark(Label.Rolled_Back) in shared and all(story.has_failed for story in stories)
    return f"the rollback failed: {text}" if has_failed_rollback else text


def _conditions(stories: list[Story], shared: list[Mark]) -> dict[Phase, list[Mark | None]]:
    """For each path, the mark that best sets it apart from those that end in other phases, if any does."""
    conditions: dict[Phase, list[Mark | None]] = {}
    for story in sorted(stories, key=lambda story: story.phase):
        besides = [mark for mark in story.causes if not (_is_in(mark, shared) or _is_told(mark, shared))]
        rivals = [mark for other in stories if other.phase is not story.phase for mark in other.causes]
        best = min(
            besides, key=lambda mark: (_is_in(mark, rivals), mark.label not in _DECISIVE), default=None
        )
        conditions.setdefault(story.phase, []).append(best)
    return conditions


def _by_phase(conditions: dict[Phase, str]) -> list[str]:
    phases: dict[str, list[str]] = {}
    for phase, condition in conditions.items():
        phases.setdefault(f"if {condition}" if condition else "otherwise", []).append(phase.name)
    if len(phases) == 1:
        doubt = "the phase depends on when the coordinator noticed that, or on what came before the capture"
        return [*(each.removeprefix("if ") for each in phases if each != "otherwise"), doubt]
    ordered = sorted(phases.items(), key=lambda item: item[0] == "otherwise")
    return [f"{' or '.join(names)} {condition}" for condition, names in ordered]


def _name(episode: Episode, mark: Mark) -> str:
    image = episode.images.get(mark.image)
    if image is None:
        return "an image that is not in the capture"
    is_active = mark.label is Label.Drain_Skipped or (
        mark.label in (Label.Died, Label.Gave_Up) and mark.detail == State.Active
    )
    generation = image.authority.candidate
    return f"the active image, generation {generation}," if is_active else f"image {generation}"


def of_note(episode: Episode, note: Note, place: Place) -> tuple[Rule, str]:
    """The rule is the channel's own, where that has a closer one for the record."""
    rule, mark, _, others = note
    image = episode.images.get(mark.image)
    text, *besides = (phrase(episode, each, _name(episode, each)) for each in (mark, *others))
    suspicion = image.suspicions.get(place) if image else None
    if mark.label is Label.Violation and suspicion:
        text = suspicion.message
    if rule is rules.UNEXPECTED_FRAME:
        return suspicion.rule if suspicion else rule, text
    if rule is rules.LOSS_OR_VIOLATION:
        return rule, f"either {text}, which no real peer does, or {besides[0]}"
    if rule is rules.SERVICE_UNCERTAIN:
        blind_spot = episode.sight.abilities.blind_spot or "the capture does not show which"
        return rule, f"either {', or '.join([text, *besides])}, or the coordinator ended it; {blind_spot}"
    if rule is rules.DRAIN_FAILED:
        return rule, f"in a rollback or a shutdown, {(besides or [text])[0]}"
    if rule is rules.INCOMPLETE_COMPENSATION:
        return rule, f"the canary's compensation ended {Compensation(mark.detail).name}"
    if rule is rules.POISONED_SLOT:
        return rule, f"{text}; every upgrade into it fails until the coordinator's process is restarted"
    if (
        mark.label is Label.Gave_Up
        and image
        and image.exit
        and image.ended
        and not (image.closed and image.closed < image.ended)
    ):
        text += f" and {how_it_ended(image)}"
    return rule, ", or ".join([text, *besides])
