"""Captures through the simulator: the real recordings, planted changes, and random deployments."""

from itertools import takewhile
from random import Random

import pytest

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import Call, Hole, Return, Task, decode_event, encode_event
from flyology_scapy.capture.records import Recorder
from flyology_scapy.capture.source import Capture
from flyology_scapy.model.steps import Label
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.policy import TERMINAL, Operation, Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.explore.deployments import deployment
from flyology_sim.hosts.journal import Transition
from flyology_sim.images import HookFault, Image, KillFault
from flyology_sim.replay import replay, replay_records, scenario_of
from flyology_sim.replay.modelled.timeline import Remark
from flyology_sim.scenarios.expectations import expectation_count, unmet_expectations
from flyology_sim.scenarios.files import bundled_names, load_scenario, parse_scenario, scenario_text
from flyology_sim.scenarios.model import Scenario, Step
from flyology_sim.simulation import simulate
from tests.analysis.story import CANARY, DRAIN, GREET, PREPARE, PROMOTE, SERVING, UPGRADED, story
from tests.replay import recorders
from tests.support import CAPTURES, RUN_NAMES, recording, strace_logs, transcript

DAMAGED = {"bad-descriptor", "corrupt-frame", "cut-frame", "repeated-frame"}


def real(name):
    return list(Capture(CAPTURES / "real" / f"{name}.pcapng").records())


def numbered(records):
    return [record._replace(number=number) for number, record in enumerate(records, 1)]


def parted_at(records):
    divergence = replay_records(numbered(records)).divergence
    return divergence and divergence.packet.number


def told(moments, kind):
    return [moment.item for moment in moments if isinstance(moment.item, kind)]


def rerun(result):
    return simulate(parse_scenario(scenario_text(scenario_of(result))))


def first_terminal_phases(rows):
    """By the real coordinator's own snapshots."""
    terminal = {phase.name for phase in TERMINAL}
    for row in rows:
        phases = [entry["phase"] if isinstance(entry, dict) else entry for entry in row["history"]]
        yield row["upgrade"], next((phase for phase in phases if phase in terminal), row["phase"])


@pytest.mark.parametrize("run", RUN_NAMES)
def test_a_real_run_does_not_diverge_and_ends_as_the_real_coordinator_said(run):
    result = replay(*strace_logs(run))
    assert result.ok
    assert replay_records(transcript(run)).ok
    found = {
        (each.authority.upgrade, phase.name) for each in result.outcomes() for phase in each.possible_phases
    }
    assert set(first_terminal_phases(recording(f"runs/{run}.expect.json")["transactions"])) <= found


@pytest.mark.parametrize("run", RUN_NAMES)
def test_a_real_runs_scenario_gives_the_same_frames(run):
    def said(records):
        frames = (decode(record.data)[1] for record in records if not record.is_event)
        return sorted(frames, key=lambda frame: (frame.authority, frame.sequence, frame.kind))

    again = rerun(replay_records(real(run)))
    assert expectation_count(again) and unmet_expectations(again) == []
    assert said(again.records()) == said(real(run))


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_scenario_comes_back(name):
    records = numbered(simulate(load_scenario(name)).records())
    result = replay_records(records)
    assert result.ok == (name not in DAMAGED)
    assert not any(task.last.inferred for task in result.tasks())
    assert [t.phase for t in check_records(rerun(result).records()).transactions] == [
        t.phase for t in check_records(records).transactions
    ]
    calls = [moment for moment in result.moments() if isinstance(moment.item, Call | Return)]
    assert calls and all(moment.packet for moment in calls)


@pytest.mark.parametrize("recorder", ["by_strace", "by_tap", "over_tcp", "frames_only", "with_no_clock"])
def test_random_deployments_do_not_diverge(recorder):
    unmet = 0
    for seed in range(60):
        scenario = recorders.without_damage(deployment(Random(seed)))._replace(first_upgrade=seed + 1)
        result = replay_records(getattr(recorders, recorder)(simulate(scenario, seed).records()))
        assert result.ok, seed
        unmet += bool(unmet_expectations(rerun(result)))
    assert unmet <= 2  # a few hang on races of a millisecond


@pytest.mark.parametrize("run", ["upgrade_promote", "cancel_crosses_recovery", "promoted_raises_rollback"])
def test_a_capture_may_begin_and_end_anywhere(run):
    records = real(run)
    for cut in range(1, len(records)):
        assert parted_at(records[cut:]) is None, cut
        assert parted_at(records[:cut]) is None, cut


def test_a_death_during_a_promotion():
    killed = Image("v2", faults=(KillFault(Kind.Acknowledgment, occurrence=2),))
    run = simulate(Scenario((Step("start_initial"), Step("start_initial", image="v2")), (killed,)))
    outcome = replay_records(recorders.by_strace(run.records())).outcomes()[1]
    assert Phase.Rollback_Required is run.steps[1].snapshot.phase in outcome.possible_phases


@pytest.mark.parametrize(
    "run", ["previous_fails_to_drain", "candidate_crashes_mid_operation", "upstream_smoke"]
)
def test_one_upgrade_ends_as_it_does_in_the_whole(run):
    path = CAPTURES / "real" / f"{run}.pcapng"
    for whole in replay(path).outcomes():
        result = replay(path, upgrade=whole.authority.upgrade)
        assert result.ok and result.outcomes() == [whole]
        first_call = (Operation.Start_Upgrade, Operation.Rollback_To_Previous)[whole.is_rollback]
        before_spawn = takewhile(lambda moment: not moment.packet, result.moments())
        assert told(before_spawn, Call)[-1].operation is first_call


@pytest.mark.parametrize("name", sorted(DAMAGED))
def test_one_upgrade_diverges_where_the_whole_does(name):
    path = CAPTURES / "simulated" / f"{name}.pcapng"
    assert replay(path, upgrade=2).divergence.packet.number == replay(path).divergence.packet.number
    assert replay(path, upgrade=1).ok


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("malformed/*.pcapng")), ids=lambda path: path.stem)
def test_a_divergence_is_the_first_error_of_check(path):
    report, result = check_records(Capture(path).records()), replay(path)
    errors = [each.place.packet for each in report.findings if each.severity is Severity.error]
    assert ([result.divergence.packet.number] if result.divergence else []) == errors[:1]
    assert result.outcomes() == report.transactions
    shown = [moment.packet for moment in result.moments()]
    assert not errors or max(shown, default=0) == errors[0] - 1
    rerun(result)


@pytest.mark.parametrize(
    ("name", "kind", "sequence"),
    [("sequence.gap", Kind.Capability_Ready, 2), ("proof.mismatch", Kind.Ready_Message, 5)],
)
def test_a_divergence_has_the_models_frame(name, kind, sequence):
    packet, _, expected = replay(CAPTURES / "malformed" / f"{name}.pcapng").divergence
    frame = decode(expected)[1]
    assert (frame.kind, frame.sequence) == (kind, sequence) and expected != packet.item


def test_coordinators_are_followed_apart():
    one, other = real("cancel_canary"), real("previous_fails_to_drain")
    mixed = [record for pair in zip(one, other, strict=False) for record in pair] + one[len(other) :]
    result = replay_records(numbered(mixed))
    assert result.ok and len(result.reconstruction.courses) == 2
    assert [moment.packet for moment in result.moments() if moment.packet] == list(range(1, len(mixed) + 1))
    assert unmet_expectations(rerun(result)) == []


def poke(data, offset, mask):
    return data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]


@pytest.mark.parametrize(
    "source", ["real/upgrade_promote", "real/readiness_deadline", "simulated/never-ready"]
)
def test_a_planted_change_is_found_at_its_packet(source):
    records = list(Capture(CAPTURES / f"{source}.pcapng").records())
    for index, record in enumerate(records):
        before, after, data = records[:index], records[index + 1 :], record.data
        changes = []
        if not record.is_event:
            assert parted_at([*before, record, record, *after]) == index + 2
            changes = [poke(data, offset, 0x40) for offset in (0, 6, 23, 39)]
            if decode(data)[1].kind in (Kind.Prepared_Message, Kind.Ready_Message, Kind.Compensation_Message):
                changes.append(poke(data, len(data) - 1, 0x40))
        for changed in changes:
            assert parted_at([*before, record._replace(data=changed), *after]) == index + 1


@pytest.mark.parametrize("number", [3, 4, 6, 7, 8, 9, 10, 11, 12, 27])
def test_a_lost_packet_is_assumed_in_its_place(number):
    records = real("upgrade_promote")
    result = replay_records(records[: number - 1] + records[number:])
    assert result.ok
    assert len(result.reconstruction.assumed) == 1
    kinds = [decode(data)[1].kind for data in told(result.moments(), bytes)]
    assert kinds == [decode(record.data)[1].kind for record in records if not record.is_event]


def test_an_answer_before_its_question_diverges():
    records = real("upgrade_promote")
    records[11], records[12] = records[12], records[11]
    assert parted_at(records) == 12


def test_a_hole_is_bridged_and_never_blamed_on_a_peer():
    records = real("upgrade_promote")
    hole = records[10]._replace(is_event=True, data=encode_event(Hole(88, b"lost")))
    result = replay_records([*records[:10], hole, *records[11:]])
    assert result.ok and [packet.item for packet in result.reconstruction.assumed] == [records[10].data]


@pytest.mark.parametrize("run", ["upgrade_promote", "cancel_canary", "readiness_deadline"])
def test_the_frames_before_a_late_start_are_assumed(run):
    def said(frames):
        return sorted(decode(data)[1][:3] for data in frames if decode(data)[1].authority.upgrade == 2)

    records = real(run)
    own = [
        index
        for index, each in enumerate(records)
        if each.channel == records[15].channel and not each.is_event
    ]
    for cut in own:
        result = replay_records(records[cut:])
        assert said(told(result.moments(), bytes)) == said(records[index].data for index in own), cut


@pytest.mark.parametrize("recorder", ["by_strace", "by_tap", "over_tcp"])
@pytest.mark.parametrize(
    "name", ["healthy-upgrade", "cancel-canary", "rollback-after-promotion", "never-ready"]
)
def test_the_phases_are_the_simulated_coordinators(name, recorder):
    run = simulate(load_scenario(name))
    result = replay_records(getattr(recorders, recorder)(run.records()))
    assert told(result.moments(), Transition) == [
        item for *_, item in run.journal.entries if type(item) is Transition
    ]


def test_a_forced_step_follows_its_cause_and_a_call_waits_for_its_first_record():
    records = story(f"spawn 1; {PREPARE}; wait 0.01; Start; Ready")
    moments = list(replay_records(records).moments())
    returned, called = [each for each in moments if isinstance(each.item, Call | Return)][1:3]
    assert (returned.item.phase, returned.time_ns) == (Phase.Prepared, records[-3].time_ns)
    assert (called.item.operation, called.time_ns) == (Operation.Begin_Canary, records[-2].time_ns)


def test_hazards_a_late_snapshot_and_a_rollback_are_in_the_timeline():
    moments = list(replay_records(real("previous_raises_while_draining")).moments())
    assert [each.label for each in told(moments, Remark) if each.is_hazard] == [
        Label.Wedged,
        Label.Promoted_Killed,
    ]
    calls = [each.operation.name for each in told(moments, Call)]
    assert calls[-4:] == ["Promote", "Snapshot", "Rollback_To_Previous", "Shutdown"]


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (f"spawn 1; {CANARY}; Cancel; Revoked; Drained; Compensation; exit 0; close", []),
        (f"spawn 1; {GREET}; wait 1; close; kill", [Label.Deadline_Passed]),
        (f"{SERVING}; spawn 2; kill", [Label.Token_Fired]),
    ],
)
def test_the_likeliest_cause_is_shown(text, causes):
    assert [each.label for each in told(replay_records(story(text)).moments(), Remark)] == causes


def test_a_start_with_a_new_provision_after_the_drains_was_no_rollback():
    result = replay_records(story(f"{UPGRADED}; on 2; {DRAIN}; spawn 3; {PROMOTE}"))
    calls = [each.operation.name for each in told(result.moments(), Call)]
    assert calls[-4:] == ["Shutdown", "Start_Upgrade", "Begin_Canary", "Promote"]
    assert unmet_expectations(rerun(result)) == []


@pytest.mark.parametrize(
    "text",
    [
        "spawn 1; Hello; Failure odd; exit 1; close",
        f"spawn 1; {GREET}; Capability_Ready; listener; Adopted; Failure odd; exit 3; close",
        f"{SERVING}; spawn 2; {PROMOTE}; on 1; Drain; Drained; exit 70; close",
        f"{SERVING}; spawn 2; {CANARY}; Failure odd; exit 1; wait 1; close",
    ],
)
def test_an_agent_may_fail_in_a_way_that_the_simulator_lacks(text):
    result = replay_records(story(text))
    assert result.ok and result.outcomes()[-1].has_failed
    assert check_records(rerun(result).records()).transactions[-1].phase is result.outcomes()[-1].phase


@pytest.mark.parametrize(
    ("run", "image", "cause"),
    [
        ("upgrade_promote", 1, ExitCause.Normal_Completion),
        ("previous_raises_while_draining", 1, ExitCause.Unhandled_Exception),
        ("server_stops_after_readiness", 2, ExitCause.Normal_Completion),
        ("cancel_does_not_drain", 2, 0),
        ("candidate_killed_in_canary", 2, 0),
    ],
)
def test_the_servers_end_is_inferred_on_the_captures_clock(run, image, cause):
    records = real(run)
    result = replay_records(records)
    (server,) = (task for task in result.tasks() if (task.image, task.last.name) == (image, b"server"))
    own = [record for record in records if record.channel == server.channel]
    started = next(r for r in own if not r.is_event and decode(r.data)[1].kind is Kind.Start_Canary_Message)
    assert (server.last.cause, server.last.inferred, server.began_ns) == (cause, True, started.time_ns)
    assert server.ended_ns in [record.time_ns for record in own if record.sender is Sender.Agent]


def test_the_written_run_is_the_capture_with_inferred_tasks():
    records = real("prepare_raises")
    written = list(replay_records(records).records())
    tasks = [record for record in written if record.is_event and isinstance(decode_event(record.data), Task)]
    assert len(tasks) == 6 and all(decode_event(task.data).inferred for task in tasks)
    assert [record for record in written if record not in tasks] == [r._replace(number=0) for r in records]


def test_steps_that_change_the_coordinator():
    steps = (
        Step("start_initial", image="v1"),
        Step("start_initial", upgrade=7, generation=9),
        Step("rollback", image="slow"),
        Step("shutdown", timeout_s=0.5),
        Step("initialize", coordinator=4, upgrade=2),
        Step("start_initial"),
        Step("finalize"),
    )
    run = simulate(Scenario(steps, (Image("v1"), Image("slow", linger_s=1))))
    assert [str(run.steps[index].snapshot.authority) for index in (1, 2, 5)] == ["1/7/9", "1/8/10", "4/2/2"]
    assert (run.steps[3].message, run.accepting()) == (b"subprocess pipe deadline expired", [])


@pytest.mark.parametrize(
    "ending",
    [
        f"{PROMOTE}; Drain; Failure no",
        f"{CANARY}; Cancel; Failure no",
        f"{PREPARE}; Start; wait 1; Failure no",
    ],
)
def test_a_stop_hook_may_raise_after_it_has_stopped_the_server(ending):
    result = replay_records(story(f"spawn 1; {ending}; exit 1; close"))
    assert result.ok
    assert (
        HookFault("request_stop", "stops_then_raises", message=b"no") in scenario_of(result).images[0].faults
    )
    assert unmet_expectations(rerun(result)) == []


def test_a_tap_may_be_killed_before_it_has_read_a_command():
    text = f"spawn 1; Hello; Ack; Provision; Failure no; kill Unknown; spawn 2; {PROMOTE}"
    assert replay_records(story(text, Recorder.Tap)).ok
