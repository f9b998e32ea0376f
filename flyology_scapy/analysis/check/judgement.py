"""What the surviving paths through an episode say together. It is all data: explanations.py has the words."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.model.state import LATEST, UNSEEN
from flyology_scapy.model.steps import Deed, Label, Mark
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation

# A path's marks. Each has the index of its observation, where it needs one.
Account = tuple[tuple[Mark, int], ...]

_L = Label
PLACED = (_L.Lost, _L.Violation, _L.Second_Candidate)  # these belong to one observation
_ENDS = (_L.Outcome, _L.Unfinished)
_UNASKED = (_L.Gave_Up, _L.Died)
_FAILING = frozenset({*_UNASKED, _L.Misspoke, _L.Withdrew, _L.Refused_Reply, _L.Started_In_Poison})
_CAUSES = _FAILING | {
    *(_L.Lane_Ended, _L.Send_Failed, _L.Deadline_Passed, _L.Token_Fired, _L.Bad_Exit, _L.Spawn_Failed),
    *(_L.Lane_Gone, _L.Found_Dead, _L.Cancelled, _L.Shut_Down, _L.Finalized, _L.Orphaned, _L.Rolled_Back),
    _L.Unfinished,
}
_RULES = {
    _L.Orphaned: rules.COORDINATOR_DIED,
    _L.Replaced_Unseen: rules.MISSING_UPGRADE,
    _L.Drain_Failed: rules.DRAIN_FAILED,
    _L.Drain_Skipped: rules.DRAIN_SKIPPED,
    _L.Slot_Poisoned: rules.POISONED_SLOT,
    _L.Started_In_Poison: rules.POISONED_SLOT,
    _L.Rollback_Starved: rules.ROLLBACK_STARVED,
    _L.Promoted_Killed: rules.PROMOTED_KILLED,
    _L.Canary_Uncompensated: rules.UNCOMPENSATED_CANARY,
    _L.Cancel_Without_Time: rules.CANCEL_WITHOUT_TIME,
}
_VIOLATIONS = {
    _L.Violation: rules.UNEXPECTED_FRAME,
    _L.Second_Candidate: rules.SECOND_CANDIDATE,
    _L.Previous_Not_Drained: rules.PREVIOUS_NOT_DRAINED,
}
_NOT_UNDONE = (
    Compensation.Compensation_Pending,
    Compensation.Irreversible_Effects,
    Compensation.Compensation_Failed,
)
# A promotion's timeout leaves no record, so one that the capture ends in may already have failed.
_MAY_HAVE_TIMED_OUT = (Phase.Promoting, Phase.Draining_Previous)


class Failure(IntEnum):
    No = 0
    Maybe = 1
    Yes = 2


class Story(NamedTuple):
    """How the transaction ends on some paths, and the marks that led there."""

    phase: Phase
    compensation: Compensation | None
    has_failed: bool
    is_unfinished: bool
    causes: tuple[Mark, ...]


class Note(NamedTuple):
    """A finding, before it has words. `others` are the marks that bear on it."""

    rule: Rule
    mark: Mark
    at: int = 0  # the index of its observation, where it has one
    others: tuple[Mark, ...] = ()


class Judgement(NamedTuple):
    """With no `stories`, the episode has no transaction that the capture can judge."""

    stories: tuple[Story, ...]
    notes: tuple[Note, ...]
    always_fails: bool  # on every path something fails, if not the same thing

    @property
    def phases(self) -> tuple[Phase, ...]:
        phases = {story.phase for story in self.stories}
        if any(story.is_unfinished and story.phase in _MAY_HAVE_TIMED_OUT for story in self.stories):
            phases.add(Phase.Rollback_Required)
        return tuple(sorted(phases))

    @property
    def failure(self) -> Failure:
        failed = [story.has_failed for story in self.stories]
        if not any(failed):
            return Failure.No
        return Failure.Yes if all(failed) or self.always_fails else Failure.Maybe


def _story(marks: list[Mark]) -> Story | None:
    last = next((index for index, mark in enumerate(marks) if mark.label in _ENDS), None)
    if last is None:
        return None
    end, before = marks[last], marks[: last + 1]
    met = {LATEST, *(mark.image for mark in before if mark.label in _CAUSES and mark.label not in _UNASKED)}
    causes = tuple(mark for mark in before if mark.label in _CAUSES and mark.image in met)
    is_blamed = any(mark.label in _FAILING and mark.image == LATEST for mark in causes)
    # What a promoted image does next is the active image's doing.
    has_failed = end.phase in (Phase.Failed, Phase.Rollback_Required) or (
        is_blamed and end.phase is not Phase.Completed
    )
    compensation = Compensation(end.detail) if end.detail else None
    return Story(end.phase, compensation, has_failed, end.label is Label.Unfinished, causes)


def _notes(marks: list[Mark], story: Story | None) -> Iterator[Note]:
    blamed = {mark.image for mark in story.causes} | {LATEST} if story and story.has_failed else set()
    for at, mark in enumerate(marks):
        label, image = mark.label, mark.image
        if label in _UNASKED and image != UNSEEN:
            if mark.detail == State.Active or (
                story is None and mark.detail in (State.Prepared, State.Canary)
            ):
                blamed.add(image)
                yield Note(rules.ACTIVE_DIED, mark)
        elif label is Label.Drain_Failed and image != UNSEEN and image not in blamed:
            reasons = [each for each in marks[:at] if each.image == image and each.label in _CAUSES]
            yield Note(rules.DRAIN_FAILED, mark, 0, tuple(reasons[-1:]))
        elif label in _RULES and label is not Label.Drain_Failed and image != UNSEEN:
            yield Note(_RULES[label], mark)
    if story and story.phase is Phase.Cancelled and story.compensation in _NOT_UNDONE:
        yield Note(rules.INCOMPLETE_COMPENSATION, Mark(Label.Outcome, LATEST, story.compensation))


def _anomalies(accounts: list[Account]) -> Iterator[Note]:
    """Violations and lost records, where every path needs one or the other."""
    violations = [[(mark, at) for mark, at in each if mark.label in _VIOLATIONS] for each in accounts]
    losses = [[(mark, at) for mark, at in each if mark.label is Label.Lost] for each in accounts]
    if not all(violation or loss for violation, loss in zip(violations, losses, strict=True)):
        return
    if all(violations):
        by_image = {mark.image: (mark, at) for mark, at in reversed(max(violations, key=_places))}
        yield from (Note(_VIOLATIONS[mark.label], mark, at) for mark, at in by_image.values())
        return
    lost, at = max(
        (loss for violation, loss in zip(violations, losses, strict=True) if not violation), key=_places
    )[0]
    if any(violations):
        mark, at = max(filter(None, violations), key=_places)[0]
        yield Note(rules.LOSS_OR_VIOLATION, mark, at, (lost,))
    elif lost.detail not in (Deed.Send_Failure, Deed.Read_End):  # a filter can hide these
        yield Note(rules.HOLE, lost, at)


def _places(entries: list[tuple[Mark, int]]) -> list[int]:
    """The latest place is where the capture stops fitting, and any earlier one is a guess."""
    return [at for _, at in entries]


def _subjects(notes: Iterable[Note]) -> dict[tuple[Rule, int, bool], Note]:
    return {(note.rule, note.mark.image, note.mark.label is Label.Started_In_Poison): note for note in notes}


@lru_cache(maxsize=4_000)
def judge(accounts: frozenset[Account]) -> Judgement:
    ordered = sorted(accounts)
    paths = [[mark for mark, _ in account] for account in ordered]
    found = list(map(_story, paths))
    stories = found if all(found) else [None] * len(found)
    noted = [_subjects(_notes(marks, story)) for marks, story in zip(paths, stories, strict=True)]
    failures = [[note for note in each.values() if note.rule.severity is Severity.failure] for each in noted]
    always_fails = all(
        failure or (story and story.has_failed) for failure, story in zip(failures, stories, strict=True)
    )
    notes = [note for subject, note in noted[0].items() if all(subject in each for each in noted)]
    is_reported = any(note.rule.severity is Severity.failure for note in notes)
    if not is_reported and any(failures) and not any(story and story.has_failed for story in stories):
        suspects = list(_subjects(note for each in failures for note in each).values())
        rule = suspects[0].rule if always_fails else rules.SERVICE_UNCERTAIN
        notes.append(Note(rule, suspects[0].mark, 0, tuple(note.mark for note in suspects[1:])))
    distinct = tuple(dict.fromkeys(filter(None, stories)))
    return Judgement(distinct, (*notes, *_anomalies(ordered)), bool(always_fails))
