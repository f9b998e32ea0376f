"""Captures through the simulator: the real recordings, planted changes, and random deployments."""

from random import Random

import pytest

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.capture.events import Exit, Hole, Task, decode_event, encode_event
from flyology_scapy.capture.records import Recorder
from flyology_scapy.capture.source import Capture
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.explore.deployments import deployment
from flyology_sim.images import HookFault, Image, KillFault
from flyology_sim.replay import replay, replay_records, scenario_of
from flyology_sim.scenarios.expectations import expectation_count, unmet_expectations
from flyology_sim.scenarios.files import bundled_names, load_scenario, parse_scenario, scenario_text
from flyology_sim.scenarios.model import Scenario, Step
from flyology_sim.simulation import simulate
from tests.analysis.story import CANARY, PREPARE, PROMOTE, story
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
    assert result.ok
    assert not any(task.last.inferred for task in result.tasks())
    assert [t.phase for t in check_records(rerun(result).records()).transactions] == [
        t.phase for t in check_records(records).transactions
    ]
    assert replay_records(recorders.by_strace(records)).ok == (name not in DAMAGED)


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


def test_a_death_during_a_promotion_and_an_exit_logged_late():
    killed = Image("v2", faults=(KillFault(Kind.Acknowledgment, occurrence=2),))
    run = simulate(Scenario((Step("start_initial"), Step("start_initial", image="v2")), (killed,)))
    outcome = replay_records(recorders.by_strace(run.records())).outcomes()[1]
    assert outcome.possible_phases == (run.steps[1].snapshot.phase,) == (Phase.Rollback_Required,)
    records = real("upgrade_promote")
    records[28], records[29] = records[29], records[28]
    assert replay_records(records).outcomes()[1].possible_phases == (Phase.Completed,)


@pytest.mark.parametrize(
    "run", ["previous_fails_to_drain", "candidate_crashes_mid_operation", "upstream_smoke"]
)
def test_one_upgrade_ends_as_it_does_in_the_whole(run):
    path = CAPTURES / "real" / f"{run}.pcapng"
    for whole in replay(path).outcomes():
        result = replay(path, upgrade=whole.authority.upgrade)
        assert result.ok and whole[:2] in [outcome[:2] for outcome in result.outcomes()]


@pytest.mark.parametrize("name", sorted(DAMAGED))
def test_one_upgrade_keeps_its_simulated_damage(name):
    assert replay(CAPTURES / "simulated" / f"{name}.pcapng", upgrade=2).ok


def test_coordinators_are_followed_apart():
    one, other = real("cancel_canary"), real("previous_fails_to_drain")
    mixed = [record for pair in zip(one, other, strict=False) for record in pair] + one[len(other) :]
    result = replay_records(numbered(mixed))
    assert result.ok and len(result.coordinators) == 2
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
        if record.is_event:
            changes = [encode_event(Exit(1))] * (decode_event(data) == Exit(0))
        else:
            assert parted_at([*before, record, record, *after]) == index + 2
            changes = [poke(data, offset, 0x40) for offset in (0, 6, 23, 39)]
            if decode(data)[1].kind in (Kind.Prepared_Message, Kind.Ready_Message, Kind.Compensation_Message):
                changes.append(poke(data, len(data) - 1, 0x40))
        for changed in changes:
            assert parted_at([*before, record._replace(data=changed), *after]) == index + 1


@pytest.mark.parametrize("number", [2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 27])
def test_a_missing_step_is_found_at_the_next_packet(number):
    records = real("upgrade_promote")
    assert parted_at(records[: number - 1] + records[number:]) == number


def test_an_answer_before_its_question_diverges():
    records = real("upgrade_promote")
    records[11], records[12] = records[12], records[11]
    assert parted_at(records) == 12


def test_a_hole_is_bridged_and_never_blamed_on_a_peer():
    records = real("upgrade_promote")
    hole = records[10]._replace(is_event=True, data=encode_event(Hole(88, b"lost")))
    assert parted_at([*records[:10], hole, *records[11:]]) is None
    blind = [
        record._replace(is_event=True, data=hole.data) if not record.is_event else record
        for record in records
    ]
    assert replay_records(blind).divergence.is_doubtful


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


@pytest.mark.parametrize(("recorder", "diverges"), [(Recorder.Tap, False), (Recorder.Strace, True)])
def test_a_tap_may_be_killed_before_it_has_read_a_command(recorder, diverges):
    text = f"spawn 1; Hello; Ack; Provision; Failure no; kill Unknown; spawn 2; {PROMOTE}"
    assert replay_records(story(text, recorder)).ok is not diverges
