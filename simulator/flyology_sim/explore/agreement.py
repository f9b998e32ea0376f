"""Hold the checker's verdicts against what the simulated coordinator's snapshots showed."""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Report, check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import Call, Return, Task, encode_event
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.wire import Compensation, Sender, sender_of
from flyology_sim.explore.history import History, Violation
from flyology_sim.hosts.journal import Fact, Fired, Transition
from flyology_sim.images import DescriptorFault
from flyology_sim.scenarios.run import Run

_UNSEEN = frozenset({Fact, Fired, Transition, Call, Return, Task})
_ORIGIN = origin_id(Recorder.Strace, b"explore")


class Outcome(NamedTuple):
    phase: Phase
    compensation: Compensation


def outcomes(run: Run) -> dict[int, Outcome]:
    """By upgrade id: the first terminal phase that a snapshot showed, else the last that was not Stable."""
    found: dict[int, Outcome] = {}
    for result in run.steps:
        seen = result.snapshot
        earlier = found.get(seen.authority.upgrade)
        if seen.phase is not Phase.Stable and not (earlier and earlier.phase in TERMINAL):
            found[seen.authority.upgrade] = Outcome(seen.phase, seen.compensation)
    return found


def damaged(run: Run) -> bool:
    """Whether anything may have crossed a lane that no real peer sends."""
    return any(image.script is not None for image in run.scenario.images) or any(
        isinstance(fault, DescriptorFault | WireFault) and fault[0] != "delay" for _, fault in run.fired()
    )


def hides_a_command(run: Run) -> bool:
    """A command was lost or changed on the wire, so no record says what the coordinator asked for."""
    return any(
        isinstance(fault, WireFault)
        and fault.action in ("drop", "cut", "corrupt")
        and sender_of(fault.kind) is Sender.Coordinator
        for _, fault in run.fired()
    )


def traced(run: Run) -> list[Record]:
    """The records that strace would give: none of the calls, snapshots and tasks."""
    seen = (entry for entry in run.journal.framed() if type(entry[3]) not in _UNSEEN)
    return [
        Record(time_ns, _ORIGIN | image, sender, False, item, number)
        if type(item) is bytes
        else Record(time_ns, _ORIGIN | image, sender, True, encode_event(item), number)  # type: ignore[arg-type]
        for number, (time_ns, image, sender, item) in enumerate(seen, 1)
    ]


def disagreements(history: History) -> Iterator[Violation]:
    """The checker gets what strace would see, and never the snapshots that it is held against."""
    run = history.run
    if hides_a_command(run):
        return
    report, is_damaged = check_records(traced(run)), damaged(run)
    for upgrade, message in misjudged(report, outcomes(run), is_damaged):
        life = history.by_upgrade.get(upgrade)
        yield Violation(history.step_at(life.spawned if life else 0), life, message)


def misjudged(report: Report, truths: dict[int, Outcome], is_damaged: bool) -> Iterator[tuple[int, str]]:
    """Each upgrade that the report has wrong, and how."""
    for each in report.transactions:
        upgrade = each.authority.upgrade
        phase, compensation = truths[upgrade]
        if phase not in each.possible_phases:
            said = " or ".join(phase.name for phase in each.possible_phases)
            yield upgrade, f"upgrade {upgrade} ended {phase.name}, and the checker says {said}"
        elif compensation not in each.possible_compensations:
            yield upgrade, f"upgrade {upgrade} shows {compensation.name}, not {each.compensation.name}"
    for finding in () if is_damaged else report.findings:
        if finding.severity is Severity.error:
            yield finding.upgrade or 0, f"the checker reports {finding.rule.id}: {finding.message}"
