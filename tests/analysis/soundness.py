"""Simulated deployments, as each recorder sees them: whole, begun late, stopped early, less a record."""

from itertools import dropwhile
from random import Random
from unittest.mock import patch

from benchmarks import traced_simulation
from benchmarks.traced_simulation import simulate_traced
from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.gate import Verdict
from flyology_scapy.capture import events
from flyology_scapy.capture.doubtful_reads import settles_a_doubt
from flyology_scapy.capture.events import Close, Exit, Killer, decode_event, encode_event, event_record
from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id, recorder_of
from flyology_scapy.model.silence import SILENCE_NS
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_sim.explore.agreement import outcomes
from flyology_sim.explore.deployments import deployment
from flyology_sim.images import DescriptorFault
from flyology_sim.scenarios.model import Scenario, Step

START_NS = 1_700_000_000_000_000_001
READS = (events.Read, events.SendFailed)


def faulty_run(seed):
    """With only the faults that real peers and lanes can have."""

    def is_real(fault):
        return (
            fault.action == "delay"
            if isinstance(fault, WireFault)
            else not isinstance(fault, DescriptorFault)
        )

    scenario = deployment(Random(seed))
    images = (image._replace(faults=tuple(filter(is_real, image.faults))) for image in scenario.images)
    return simulate_traced(scenario._replace(images=tuple(images)), seed)


def healthy_run(seed):
    random, steps, may_roll_back = Random(seed), ["start_initial"], False
    for _ in range(random.randint(1, 4)):
        plans = ["begin_canary promote"] * 3 + [
            "begin_canary sleep promote sleep",
            "cancel",
            "begin_canary cancel",
        ]
        plan = (
            "rollback" if may_roll_back and random.random() < 0.4 else f"start_upgrade {random.choice(plans)}"
        )
        steps += plan.split()
        may_roll_back = "cancel" not in plan
    return simulate_traced(
        Scenario(tuple(Step(do, seconds=do == "sleep") for do in [*steps, "shutdown"])), seed
    )


def _as_strace(event):
    return None if isinstance(event, READS) else event


def _by_a_tap(event):
    if type(event) is Exit and event.killer is Killer.Coordinator:
        return event._replace(killer=Killer.Unknown)
    return None if isinstance(event, (*READS, events.Unread, events.SpawnFailed)) else event


def _over_tcp(event):
    return Close() if type(event) in (Close, Exit) else None


def _with_no_clock(reply, *_):
    return settles_a_doubt(reply, 0, 0)


VIEWS = {
    "trace": (Recorder.Trace, lambda event: event),
    "trace-with-no-clock": (Recorder.Trace, lambda event: event),
    "strace-of-0.1.0": (Recorder.Strace, _as_strace),
    "tap": (Recorder.Tap, _by_a_tap),
    "tcp": (Recorder.Tcp, _over_tcp),
    "bare-frames": (Recorder.Unknown, lambda event: None),
}


def seen_by(view, run):
    recorder, change = VIEWS[view]
    origin, records, spoken, exited = origin_id(recorder, b""), [], set(), set()
    with patch.object(
        traced_simulation, "settles_a_doubt", _with_no_clock if "no-clock" in view else settles_a_doubt
    ):
        traced = list(traced_simulation.traced_records(run, START_NS))
    for record in traced:
        if not record.is_event:
            spoken.add(record.channel)
        else:
            event = decode_event(record.data)
            is_hidden = recorder is Recorder.Tap and record.channel in exited  # a tap ends with its image
            is_hidden |= recorder is Recorder.Tcp and record.channel not in spoken
            exited |= {record.channel} if type(event) is Exit else set()
            if is_hidden or (event := change(event)) is None:
                continue
            record = record._replace(data=encode_event(event))
        records.append(record._replace(channel=origin | record.channel & IMAGE_MASK))
    return records


def parts(records, random):
    """Each with its name, and the time at which it stops."""
    first, last, lost = (random.randrange(len(records)) for _ in range(3))
    yield "whole", records, None
    yield f"from {first}", records[first:], None
    yield f"up to {last}", records[: last + 1], records[last].time_ns
    gone = records[lost]
    is_counted = (
        recorder_of(gone.channel) is Recorder.Tcp and not gone.is_event
    )  # TCP's own numbers show the loss
    hole = [event_record(gone.time_ns, gone.channel, gone.sender, events.Hole(len(gone.data), b"lost"))]
    yield f"less {lost}", records[:lost] + hole * is_counted + records[lost + 1 :], None


def report_on(view, records):
    return check_records(
        [record._replace(time_ns=0) for record in records] if "no-clock" in view else records
    )


def wrongs(run, report, stop_ns):
    """Each way in which the report is false to what the coordinator's own snapshots showed."""
    truths = outcomes(run)
    if report.verdict is Verdict.Violation or any(each.severity.name == "error" for each in report.findings):
        yield "a violation"
    for each in report.transactions:
        upgrade = each.authority.upgrade
        phase = truths[upgrade].phase
        if stop_ns is not None and _decided_ns(run, upgrade) > stop_ns:
            continue  # the capture stops before the operation does
        if phase not in each.possible_phases and not (each.is_unfinished and _may_hide_the_end(each, report)):
            yield f"upgrade {upgrade} ended {phase.name}, not {each.possible_phases}"
        if phase in (Phase.Failed, Phase.Rollback_Required) and report.ok:
            yield f"upgrade {upgrade} failed, and passes"


def _decided_ns(run, upgrade):
    steps = dropwhile(lambda step: step.snapshot.authority.upgrade != upgrade, run.steps)
    decided = (s for s in steps if s.snapshot.phase in TERMINAL or not s.snapshot.initialized)
    return START_NS + next(decided, run.steps[-1]).ended_ns


def _may_hide_the_end(transaction, report):
    """A recorder that sees no process shows nothing of how a last transaction was ended."""
    return recorder_of(transaction.channel) is Recorder.Unknown and transaction is report.transactions[-1]


def is_beyond(view, run):
    """A deadline of a few milliseconds breaks the assumption `silence`, and these views show no kill."""
    is_hasty = any(
        b"deadline" in each.message and each.step.timeout_s < SILENCE_NS / 1e9 for each in run.steps
    )
    return is_hasty and view in ("tcp", "bare-frames")
