"""The model against what the real Flyology did."""

import pytest

from flyology_scapy.capture.events import Close, Descriptor, Exit, Killer, Spawn, Unread, decode_event
from flyology_scapy.capture.records import IMAGE_MASK
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.wire import Sender
from flyology_sim.images import SITUATIONS, Await, Image
from flyology_sim.simulation import simulate, simulate_agent
from tests.simulator.recorded import comparable, outcome_of, recorded_outcome, scenario_of, script_step
from tests.support import RUN_NAMES, recording, transcript

SEEDS = range(3)
RACING_SEEDS = range(40)
AGENT_ROWS = recording("agent-reactions.jsonl")
COORDINATOR_ROWS = recording("coordinator-reactions.jsonl")
SCRIPTED_RUNS = [
    name for name in RUN_NAMES if "-" not in name and recording(f"runs/{name}.expect.json")["script"]
]


def states_of(rows):
    return sorted({row["state"] for row in rows})


def described(frame):
    return {"kind": frame.kind.name, "sequence": frame.sequence, "payload_hex": frame.payload.hex()}


@pytest.mark.parametrize("state", states_of(AGENT_ROWS))
@pytest.mark.parametrize("seed", SEEDS)
def test_the_agent_reacts_as_recorded(state, seed):
    image = Image(faults=(SITUATIONS["never-ready"],) if state == "awaiting_readiness" else ())
    for row in (row for row in AGENT_ROWS if row["state"] == state):
        steps = [script_step(step) for step in row["script"]]
        reaction = simulate_agent(steps, Authority(17, 5, 9), image, seed, linger_s=0.6)
        replies = [described(reply.frame) for reply in reaction.replies if reply.step >= row["stimulus_at"]]
        if row["stimulus"] == "silence":
            replies = [described(reply.frame) for reply in reaction.replies[awaited(steps) :]]
        assert reaction.stalled_at is None, row["stimulus"]
        assert replies == [{k: v for k, v in r.items() if k != "text"} for r in row["replies"]], row[
            "stimulus"
        ]
        assert (reaction.exit.code if reaction.exit else "alive") == row["exit"], row["stimulus"]
        assert reaction.stderr.decode().strip().split(".")[-1] == row["stderr"].split(".")[-1], row[
            "stimulus"
        ]


def awaited(steps):
    return sum(isinstance(step, Await) and step.kind is not None for step in steps)


def coordinator_reaction(row, seed):
    lines, script = [], []
    for step in row["script"]:
        if "call" in step:
            lines.append(step["call"])
        elif step.get("next_image") == "stand-in":
            lines.append("stand-in")
            stand_in = sum(line.startswith("start_") for line in lines) + 1
        elif "next_image" not in step:
            script.append(script_step(step))
    run = simulate(scenario_of([*lines, "sleep ms=100", "start_upgrade"], tuple(script)), seed)
    *_, result, later, following = run.steps
    items = [(s, item) for _, image, s, item in run.journal.entries[: later.position] if image == stand_in]
    before = [script_step(step) for step in row["script"][: row["stimulus_at"]] if "await" in step]
    sent = [item for sender, item in items if sender is Sender.Coordinator and isinstance(item, bytes)]
    how = next((item for _, item in items if isinstance(item, Exit)), None)
    exited = how is not None and how.killer is not Killer.Coordinator
    closed = any(sender is Sender.Coordinator and isinstance(item, Close) for sender, item in items)
    return {
        **outcome_of(result),
        "later": outcome_of(later._replace(exception="")),
        "sent": [described(decode(data)[1]) for data in sent[awaited(before) :]],
        "descriptors_sent": sum(type(item) is Descriptor for _, item in items)
        - (len(before) - awaited(before)),
        "control_closed": None if exited else closed,
        "stand_in": "exited" if exited else "killed_by_coordinator" if how else "alive",
        "next_start_upgrade": comparable(following.message.decode()) if following.exception else None,
    }


def recorded_reaction(row):
    keys = ("sent", "descriptors_sent", "control_closed", "stand_in", "next_start_upgrade")
    later = recorded_outcome({"exception": None, "snapshot": row.get("snapshot_later", row["snapshot"])})
    return recorded_outcome(row) | {"later": later} | {key: row[key] for key in keys}


@pytest.mark.parametrize("state", states_of(COORDINATOR_ROWS))
def test_the_coordinator_reacts_as_recorded(state):
    for row in (row for row in COORDINATOR_ROWS if row["state"] == state):
        expected = recorded_reaction(row)
        races = any("exit" in step for step in row["script"])
        if not (races and any(coordinator_reaction(row, seed) == expected for seed in RACING_SEEDS)):
            assert coordinator_reaction(row, 0) == expected, (row["stimulus"], row["then"])


def lanes_of(records):
    """For each image and sender, its frames and what else strace saw, in order."""
    lanes, authorities = {}, {}
    for record in records:
        item = decode_event(record.data) if record.is_event else record.data
        if type(item) is Spawn:
            authorities[record.channel] = item[:3]
        elif type(item) in (bytes, Descriptor, Close, Exit):
            shape = {bytes: item, Descriptor: "descriptor", Close: "close", Exit: item[:2]}[type(item)]
            lanes.setdefault((authorities[record.channel], record.sender), []).append(shape)
    return lanes


@pytest.mark.parametrize("name", SCRIPTED_RUNS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_gives_the_recorded_frames(name, seed):
    run = simulate(scenario_of(recording(f"runs/{name}.expect.json")["script"]), seed)
    assert lanes_of(run.records()) == lanes_of(transcript(name))


@pytest.mark.parametrize("name", SCRIPTED_RUNS)
def test_a_run_gives_the_recorded_snapshots(name):
    recorded = recording(f"runs/{name}.expect.json")
    scenario = scenario_of(recorded["script"])
    expected = [
        (recorded_outcome(row), row.get("returned") if row["op"] == "cancel" else None)
        for row in recorded["operations"]
        if row["op"] not in ("init", "agent")
    ]

    def outcomes(seed):
        return [(outcome_of(s), s.returned and s.returned.name) for s in simulate(scenario, seed).steps]

    races = name == "candidate_crashes_mid_operation"
    if not (races and any(outcomes(seed) == expected for seed in RACING_SEEDS)):
        for seed in SEEDS:
            assert outcomes(seed) == expected


@pytest.mark.parametrize(
    "name", ["cancel_crosses_recovery", "server_stops_after_readiness", "upgrade_promote"]
)
def test_bytes_left_unread_are_recorded(name):
    recorded = recording(f"runs/{name}.expect.json")
    records = simulate(scenario_of(recorded["script"])).records()
    events = [
        (record.channel & IMAGE_MASK, decode_event(record.data)) for record in records if record.is_event
    ]
    unread = {image: event.length for image, event in events if type(event) is Unread}
    assert unread == {
        i["image"]: i["unread_by_coordinator"] for i in recorded["images"] if i["unread_by_coordinator"]
    }
