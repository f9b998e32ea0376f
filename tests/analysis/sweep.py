"""Simulated runs, as each recorder would have seen them."""

from flyology_scapy.capture.events import Close, Exit, Killer, SpawnFailed, Unread, decode_event, encode_event
from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id
from flyology_sim.explore.agreement import traced
from flyology_sim.simulation import simulate
from tests.simulator.recorded import scenario_of, script_step
from tests.support import recording


def seen_by(recorder, run, change):
    """`change` gives the event that this recorder has in place of one of strace's, or None."""
    origin, records = origin_id(recorder, b""), []
    for record in traced(run):
        event = record.is_event and change(decode_event(record.data))
        if event is not None:
            data = encode_event(event) if record.is_event else record.data
            records.append(record._replace(channel=origin | record.channel & IMAGE_MASK, data=data))
    return records


def by_a_tap(event):
    if type(event) is Exit and event.killer is Killer.Coordinator:
        return event._replace(killer=Killer.Unknown)
    return None if type(event) in (Unread, SpawnFailed) else event


def over_tcp(event):
    return Close() if type(event) in (Close, Exit) else None


VIEWS = {
    "whole": lambda run: list(run.records()),
    "strace": traced,
    "no-clock": lambda run: [record._replace(time_ns=0) for record in traced(run)],
    "tap": lambda run: seen_by(Recorder.Tap, run, by_a_tap),
    "tcp": lambda run: seen_by(Recorder.Tcp, run, over_tcp),
}


def reaction_runs():
    """Each row of the real coordinator's reactions, then a pause, a healthy upgrade and a shutdown."""
    for row in recording("coordinator-reactions.jsonl"):
        lines = [step.get("call", step.get("next_image")) for step in row["script"]]
        script = tuple(script_step(step) for step, line in zip(row["script"], lines, strict=True) if not line)
        lines = [
            line
            for step, line in zip(row["script"], lines, strict=True)
            if "call" in step or line == "stand-in"
        ]
        yield simulate(scenario_of([*lines, "sleep ms=100", "start_upgrade", "shutdown"], script))
