"""From a judgement and its episode to a transaction and findings."""

from collections.abc import Sequence

from flyology_scapy.analysis.check import causes, rules
from flyology_scapy.analysis.check.channel import Breach
from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.followed import Sighting
from flyology_scapy.analysis.check.judgement import PLACED, Failure, Judgement, Note
from flyology_scapy.analysis.check.results import Finding, ImageTask, Place, Result, Transaction
from flyology_scapy.analysis.check.rules import Rule
from flyology_scapy.analysis.check.seen_image import SeenImage
from flyology_scapy.capture.events import Exit, Killer
from flyology_scapy.model.state import LATEST
from flyology_scapy.model.steps import Label, Mark
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Compensation, Kind

_RULE_OF_PHASE = {
    Phase.Failed: rules.UPGRADE_FAILED,
    Phase.Rollback_Required: rules.ROLLBACK_REQUIRED,
    Phase.Cancelled: rules.NOT_READY,
}
_DRAINING = (Phase.Draining_Candidate, Phase.Draining_Previous)
_BY_IMAGE = (Label.Gave_Up, Label.Died, Label.Misspoke, Label.Withdrew)
_SUMMARY = (Label.Rolled_Back, Label.Cancelled)
_MOST_URGENT = (
    Compensation.Compensation_Pending,
    Compensation.Compensation_Failed,
    Compensation.Irreversible_Effects,
    *Compensation,
)
_UNFOLLOWED = (
    "this log does not follow the images, so it lacks every frame that the coordinator did not read, such as "
    "an active image's Failure_Message: record with strace -f, and with no filter"
)
_NO_TRACE = "which may have failed: not spawned, killed before Hello, or not recorded"


def explain(episode: Episode, judgement: Judgement) -> Result:
    own = episode.images.get(LATEST)
    upgrade = own.authority.upgrade if own and judgement.stories else None
    findings = [
        Finding(place, breach.rule, upgrade or image.authority.upgrade, breach.message)
        for image in episode.images.values()
        for place, breach in image.breaches
    ]
    findings += _of_the_recording(episode, upgrade)
    faulty = {image.number for image in episode.images.values() if image.has_error}
    faulty |= {note.mark.image for note in judgement.notes if note.rule.severity is rules.Severity.error}
    for note in judgement.notes:
        # One fault gives one finding, so what an error leads to is left out.
        if not (note.mark.image in faulty and note.rule in rules.CONSEQUENCES):
            findings.append(_finding(episode, note, upgrade))
    if not (own and judgement.stories):
        return Result(None, tuple(findings))
    transaction, culprit = _transaction(episode, own, judgement)
    if transaction.troubled and not (culprit.number in faulty and transaction.has_failed):
        rule = _rule_of(transaction)
        outcome = " or ".join(phase.name for phase in transaction.possible_phases)
        findings.append(
            Finding(
                transaction.decided,
                rule,
                upgrade,
                f"{outcome} in {transaction.during.name}: {transaction.cause}",
            )
        )
    elif transaction.is_unfinished and not transaction.troubled:
        findings.append(Finding(transaction.end, rules.UNFINISHED, upgrade, transaction.cause))
    return Result(transaction, tuple(findings))


def explain_nameless(sightings: list[Sighting]) -> Result:
    """A channel that never showed an authority, and so belongs to no coordinator that we know."""
    image = SeenImage(sightings[0].record.channel, LATEST)
    for record, event, place in sightings:
        if record.is_event:
            image.event(place, record.sender, event)
        else:
            image.frame(place, record.sender, record.data)
    breaches = image.breaches
    if image.ended and image.exit and image.exit != Exit() and image.exit.killer is Killer.Other:
        message = f"an image that was started before the capture began {causes.how_it_ended(image)}"
        breaches.append((image.ended, Breach(rules.ACTIVE_DIED, message)))
    return Result(
        None, tuple(Finding(place, breach.rule, None, breach.message) for place, breach in breaches)
    )


def _rule_of(transaction: Transaction) -> Rule:
    if not transaction.has_failed:
        return rules.UNCERTAIN
    return next(
        (rule for phase, rule in _RULE_OF_PHASE.items() if phase in transaction.possible_phases),
        rules.UPGRADE_FAILED,
    )


def _of_the_recording(episode: Episode, upgrade: int | None) -> list[Finding]:
    own, findings = episode.images.get(LATEST), []
    if episode.first and (skipped := episode.skipped):
        ids = f"upgrades {skipped[0]} to {skipped[-1]}" if skipped[1:] else f"upgrade {skipped[0]}"
        message = f"no trace of {ids}, {_NO_TRACE}"
        findings.append(Finding(episode.first, rules.MISSING_UPGRADE, upgrade, message))
    if own and episode.began and not episode.outlook.shapes:
        if episode.sight.abilities.may_be_filtered and not own.is_watched:
            findings.append(Finding(episode.began, rules.PARTIAL, upgrade, _UNFOLLOWED))
        elif own.has_hole and bool(own.last_command) != bool(own.last_reply):
            sender = "coordinator" if own.last_command else "agent"
            message = f"the capture has only the {sender}'s direction of this channel: capture both"
            findings.append(Finding(episode.began, rules.PARTIAL, upgrade, message))
    return findings


def _finding(episode: Episode, note: Note, upgrade: int | None) -> Finding:
    image = episode.images.get(note.mark.image)
    is_placed = note.mark.label in PLACED
    place = (
        episode.places[min(note.at, len(episode.places) - 1)]
        if is_placed
        else _place_of(episode, (*note.others, note.mark)[0])
    )
    rule, message = causes.of_note(episode, note, place)
    if image and not (upgrade and (is_placed or rule.id.startswith("hazard."))):
        upgrade = image.authority.upgrade
    return Finding(place, rule, upgrade, message)


def _place_of(episode: Episode, mark: Mark) -> Place:
    """The record that best shows a labelled step."""
    assert episode.last
    image = episode.images.get(mark.image) or episode.images.get(LATEST)
    if image is None:
        return episode.last
    failure, gone = image.sent.get(Kind.Failure_Message), image.closed or image.ended
    match mark.label:
        case Label.Gave_Up | Label.Misspoke | Label.Withdrew | Label.Refused_Reply:
            error = next((place for place, _ in image.breaches if image.has_error), None) or next(
                iter(image.suspicions), None
            )
            place = error or failure or image.last_reply
        case Label.Died | Label.Found_Dead | Label.Bad_Exit | Label.Lane_Ended | Label.Send_Failed:
            place = image.ended or gone
        case Label.Deadline_Passed if mark.detail and mark.phase >= Phase.Promoting:
            place = image.sent.get(Kind.Promote_Message if mark.image == LATEST else Kind.Drain_Message)
        case Label.Cancel_Without_Time | Label.Shut_Down:
            place = image.last_command
        case Label.Outcome | Label.Cancelled:
            place = image.sent.get(Kind.Compensation_Message, image.last_reply)
        case _:
            place = gone
    return place or episode.last


def _transaction(episode: Episode, own: SeenImage, judgement: Judgement) -> tuple[Transaction, SeenImage]:
    """With the image that is to blame, if it failed."""
    assert episode.first and episode.last
    stories, failure, phases = judgement.stories, judgement.failure, judgement.phases
    told = max(
        stories, key=lambda story: (story.has_failed, story.phase not in (Phase.Cancelled, Phase.Completed))
    )
    marks = [mark for mark in told.causes if mark.label not in _SUMMARY] or told.causes
    culprit = episode.images.get(marks[0].image, own) if marks else own
    previous = _previous(episode)
    timeline = [(Phase.Starting, episode.began)] if episode.began else []
    timeline += [
        (position.phase, place) for position, place in own.timeline if position.phase is not Phase.Starting
    ]
    if told.phase is Phase.Completed:
        ends = [own.sent.get(Kind.Promote_Message), timeline[-1][1] if timeline else episode.first]
        if previous:
            ends.append(previous.ended if previous.exit and previous.ended else previous.last_reply)
        decided = max(filter(None, ends))
        during = Phase.Draining_Previous
    else:
        decided = _place_of(episode, marks[0]) if marks else episode.last
        during = _during(marks, told.phase, timeline)
    compensations = {
        each for story in stories for each in ([story.compensation] if story.compensation else Compensation)
    }
    tasks = [ImageTask(own.authority.candidate, task) for task in own.tasks.values()]
    if previous:
        blamed = failure and previous is culprit
        tasks += [
            ImageTask(previous.authority.candidate, task)
            for name, task in previous.tasks.items()
            if blamed or name in previous.task_ends
        ]
    said = culprit.failure if culprit.failure is not None else own.failure
    transaction = Transaction(
        start=episode.began or episode.first,
        authority=own.authority,
        possible_phases=phases,
        compensation=next(each for each in _MOST_URGENT if each in compensations),
        failure_bytes=said if failure else None,
        cause=causes.of_transaction(episode, judgement),
        troubled=failure is not Failure.No,
        is_rollback=all(Mark(Label.Rolled_Back) in story.causes for story in stories),
        during=during,
        decided=decided,
        end=episode.last,
        timeline=tuple(entry for entry in timeline if entry[1] <= decided),
        executable=own.executable,
        channel=own.id,
        previous=previous.authority if previous else None,
        previous_channel=previous.id if previous else None,
        tasks=tuple(tasks),
        blamed_tasks=_blamed_tasks(culprit, decided, during) if failure else (),
        has_failed=failure is Failure.Yes,
        is_unfinished=any(story.is_unfinished for story in stories),
        possible_compensations=tuple(sorted(compensations)),
    )
    return transaction, culprit


def _previous(episode: Episode) -> SeenImage | None:
    """The image that was active when the transaction began."""
    others = [image for image in episode.by_channel.values() if image.number != LATEST]
    return max(others, key=lambda image: (bool(image.sent), -image.number), default=None)


def _during(marks: Sequence[Mark], outcome: Phase, timeline: list[tuple[Phase, Place]]) -> Phase:
    """An image's own marks may have been made before the coordinator had caught up, so its phase counts."""
    if any(mark.label is Label.Withdrew for mark in marks):
        return Phase.Canary
    phases = [mark.phase for mark in marks if mark.label not in _BY_IMAGE + _SUMMARY] + [
        phase for phase, _ in timeline[::-1]
    ]
    return next((phase for phase in phases if phase not in TERMINAL), outcome)


def _blamed_tasks(culprit: SeenImage, decided: Place, during: Phase) -> tuple[ImageTask, ...]:
    """Tasks that ended badly before the trouble; else those that ended unasked, or held up a drain."""
    deadline = max(decided, culprit.last_reply or decided)
    ended = [
        task
        for name, task in culprit.tasks.items()
        if task.status and culprit.task_ends.get(name, deadline) <= deadline
    ]
    blamed = [task for task in ended if task.cause != ExitCause.Normal_Completion]
    has_died = culprit.ended and culprit.ended < (
        culprit.closed or deadline._replace(order=culprit.ended.order + 1)
    )
    if not blamed and during in _DRAINING and not has_died:
        running = [task for task in culprit.tasks.values() if task not in ended]
        blamed = running if len(running) == 1 else running[1:]  # the first task waits for those that it made
    elif not blamed and culprit.failure is not None and Kind.Drain_Message not in culprit.sent:
        first = next(iter(culprit.tasks.values()), None)
        stops = (
            place for position, place in culprit.timeline if Phase.Canary < position.phase < Phase.Promoting
        )
        asked_to_stop = min(stops, default=deadline)
        blamed = [
            task
            for task in ended
            if task == first and culprit.task_ends.get(task.name, deadline) < asked_to_stop
        ]
        if ended and not blamed:  # one that never began
            blamed = [task for task in culprit.tasks.values() if not task.cause]
    return tuple(ImageTask(culprit.authority.candidate, task) for task in blamed)
