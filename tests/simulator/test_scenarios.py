import os
import subprocess
import sys

import pytest

from flyology_scapy.capture.events import Carried, decode_event
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.policy import TRANSITIONS, Command, Phase, phase_after
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_sim import images
from flyology_sim.images import SITUATIONS, Image, KillFault
from flyology_sim.scenarios.expectations import expectation_count, unmet_expectations
from flyology_sim.scenarios.files import bundled_names, load_scenario, parse_scenario, save_scenario
from flyology_sim.scenarios.model import Load, Scenario, Step
from flyology_sim.simulation import simulate
from tests.support import flyshark

START = (Step("start_initial"), Step("start_upgrade", "new"))
CANARY = (*START, Step("begin_canary"))


def run_with(fault, *steps, **settings):
    return simulate(
        Scenario(steps, (Image("new", (fault,) if fault else (), ready_timeout_s=1),), **settings)
    )


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_scenario_holds_under_any_seed_and_fires_its_faults(name):
    scenario = load_scenario(name)
    for seed in range(15):
        run = simulate(scenario, seed)
        assert expectation_count(run) and unmet_expectations(run) == []
        assert {fault for _, fault in run.fired()} == {f for image in scenario.images for f in image.faults}
    records = list(run.records())
    assert [record.time_ns for record in records] == sorted(record.time_ns for record in records)
    assert all(decode_event(record.data) for record in records if record.is_event)


def test_a_saved_scenario_loads_the_same(tmp_path):
    faults = (
        images.HookFault("prepare", "raises", 0.25, b"caf\xe9\x00"),
        images.TaskFault("server", "hangs", message=rb"\xe9"),
        KillFault(),
        images.DescriptorFault((), b"\0"),
        WireFault("corrupt", Kind.Hello, mask=1),
    )
    script = (
        images.Await(), images.Await(Kind.Hello), images.Send(b"FLYU\0"), images.Pause(0.5),
        images.SendDescriptors((Carried.Not_A_Socket,)), images.Shut("both"), images.Quit(0), images.Quit(),
    )  # fmt: skip
    odd = Scenario(
        (Step("start_initial", "é", token_s=0.0, epoch=2**64 - 1, digest=bytes(range(32))),),
        (Image("é", faults), Image("stand-in", script=script), Image("mute", script=())),
        clients=Load(),
    )
    for scenario in [odd, *map(load_scenario, bundled_names())]:
        save_scenario(scenario, tmp_path / "saved.toml")
        assert repr(load_scenario(tmp_path / "saved.toml")) == repr(scenario)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "steps: missing"),
        ("steps = [", "Invalid value"),
        ("version = 2\nnovel = 1", "version: this release reads version 1 only"),
        ("step = []", "unknown key 'step'; choose from steps, images"),
        ("steps = [{}]", "steps[1].do: missing value; choose from start_initial"),
        ("steps = [{do = 'promot'}]", "steps[1].do: unknown value 'promot'; choose from start_initial"),
        ("steps = [{do = 'sleep', timeout_s = 1}]", "'timeout_s'; choose from do, seconds, expect"),
        ("steps = [{do = 'sleep', seconds = nan}]", "steps[1].seconds: expected seconds from 0"),
        ("steps = [{do = 'start_initial', image = 'v9'}]", "unknown image 'v9'; choose from app"),
        ("steps = [{do = 'start_initial', epoch = 0}]", "steps[1].epoch: expected an integer from 1"),
        ("steps = [{do = 'start_initial', digest = 'ab'}]", "steps[1].digest: expected 32 bytes"),
        (
            "steps = [{do = 'cancel', expect = {phase = 'Done'}}]",
            "expect.phase: unknown value 'Done'; choose",
        ),
        ("steps = []\nimages = [{faults = ['slow']}]", "images[1].faults[1]: unknown fault 'slow'; choose"),
        ("steps = []\nimages = [{faults = [{}]}]", "faults[1].type: missing type; choose from hook, task"),
        ("steps = []\nimages = [{faults = ['never-ready', 'ready-slow']}]", "hook ready has a fault already"),
        (
            "steps = []\nimages = [{faults = [{type = 'task', task = 'w', action = 'hangs'}]}]",
            "choose from server",
        ),
        ("steps = []\nimages = [{}, {}]", "images[2].name: another image is named 'app'"),
        pytest.param("steps = " + "[" * 5000, "nested", id="deep"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_choices(text, complaint):
    with pytest.raises(FlysharkError, match=r"^mine\.toml: ") as raised:
        parse_scenario(text, "mine.toml")
    assert complaint in str(raised.value)


@pytest.mark.parametrize("name", SITUATIONS)
def test_every_named_fault_can_fire(name):
    endings = [(Step("promote"), Step("sleep", seconds=1), Step("shutdown")), (Step("cancel"),)]
    assert any(
        run_with(SITUATIONS[name], *CANARY, *steps).fired() == [(2, SITUATIONS[name])] for steps in endings
    )


def test_every_phase_and_every_transition_is_reached():
    runs = [simulate(load_scenario(name)) for name in bundled_names()]
    runs.append(run_with(None, Step("start_upgrade", token_s=0.0001)))
    runs.append(run_with(KillFault(Kind.Cancel_Message, "before"), *START, Step("cancel")))
    runs.append(run_with(SITUATIONS["killed-in-compensate"], *CANARY, Step("cancel")))
    taken = {transition for run in runs for transition in run.transitions()}
    assert {transition.after for transition in taken} == set(Phase)
    # The policy allows these, but no path of the real coordinator applies them.
    never_applied = {
        (Phase.Prepared, Command.Promote_Upgrade): Phase.Promoting,
        (Phase.Prepared, Command.Record_Failure): Phase.Failed,
        (Phase.Canary, Command.Record_Failure): Phase.Failed,
        (Phase.Committing, Command.Require_Rollback): Phase.Rollback_Required,
    }
    assert {key: phase_after(*key) for key in never_applied} == never_applied
    applied = {(before, command): after for before, command, after in taken if command is not None}
    assert len(applied) == 24 and applied | never_applied == TRANSITIONS


def test_a_failure_waits_for_the_server_task_before_it_is_reported():
    image = Image("new", (SITUATIONS["server-drains-slowly"], SITUATIONS["promoted-raises"]))
    promote = simulate(Scenario((*CANARY, Step("promote")), (image,))).steps[-1]
    assert promote.message == b"promotion hook failed"
    assert promote.ended_ns - promote.began_ns > 300_000_000


def test_a_killed_canary_loses_only_the_clients_that_it_held():
    steps = (*CANARY, Step("sleep", seconds=0.1), Step("kill_candidate"), Step("shutdown"))
    run = run_with(None, *steps, clients=Load(every_s=0.005, service_s=0.05))
    assert {client.image for client in run.clients if client.outcome == "lost"} == {2}
    assert {client.outcome for client in run.clients if client.image == 1} == {"served"}
    assert run.steps[-2].snapshot.compensation is Compensation.Compensation_Pending


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, check=True
    )


def test_one_seed_gives_the_same_bytes_under_any_hash_seed():
    code = (
        "from flyology_sim.scenarios.files import *; from flyology_sim.simulation import simulate\n"
        "for name in bundled_names(): print(list(simulate(load_scenario(name), 7).records()))"
    )
    first, second = python(code, PYTHONHASHSEED="1"), python(code, PYTHONHASHSEED="2")
    assert first.stdout == second.stdout and first.stderr == ""
    scenario = load_scenario("healthy-upgrade")
    assert simulate(scenario, 1).journal.entries != simulate(scenario, 2).journal.entries


def test_an_agent_imports_nothing_heavy():
    loaded = python("import sys, flyology_sim.peers.image; print(*sys.modules)").stdout.split()
    assert not {"numpy", "msgspec", "click", "scapy", "flyology_scapy.protocol.conversation"} & set(loaded)


def test_simulate_lists_the_bundled_scenarios():
    names = [line.split()[0] for line in flyshark("simulate", "--list").stdout.splitlines()]
    assert names == bundled_names() and len(names) >= 20


def test_simulate_prints_a_timeline_and_writes_a_capture(tmp_path):
    done = flyshark("simulate", "server-task-raises", "-w", tmp_path / "run.pcapng")
    assert done.returncode == 0
    assert "server Unhandled_Exception: CONSTRAINT_ERROR: no route table" in done.stdout
    assert "Compensating -> Cancelled" in done.stdout
    assert b"no route table" in (tmp_path / "run.pcapng").read_bytes()


def test_simulate_exits_1_for_an_unmet_expectation_and_2_for_a_mistake(tmp_path):
    path = tmp_path / "my scénario.toml"
    path.write_bytes(b'\xef\xbb\xbf[[steps]]\r\ndo = "promote"\r\nexpect.phase = "Completed"\r\n')
    done = flyshark("simulate", path)
    assert done.returncode == 1
    assert "unmet: step 1 (promote): phase: expected Completed, found Stable" in done.stdout
    done = flyshark("simulate", "healthy-upgrad")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean healthy-upgrade" in done.stderr
