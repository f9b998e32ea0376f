import os
import shlex

import pytest

from flyology_scapy.analysis.check.judgement import Judgement
from flyology_scapy.protocol.policy import TRANSITIONS, Phase
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_sim.explore import examine, explore
from flyology_sim.explore.deployments import FAULTS
from flyology_sim.explore.hazards import HAZARDS
from flyology_sim.explore.invariants import INVARIANTS
from flyology_sim.explore.search import UNREACHABLE
from flyology_sim.images import Image, KillFault
from flyology_sim.peers.agent import Agent
from flyology_sim.peers.coordinator import Coordinator
from flyology_sim.peers.slot import Slot
from flyology_sim.scenarios.files import bundled_names, load_scenario
from flyology_sim.scenarios.model import Scenario, Step
from flyshark.cli import run
from tests.support import ROOT, flyshark

FIVE = [name.removeprefix("hazard-") for name in bundled_names() if name.startswith("hazard-")]


@pytest.fixture(scope="module")
def default():
    return explore(jobs=1)


def test_the_defaults_find_the_five_hazards_and_nothing_new(default):
    assert len(FIVE) == 5
    assert default.new == []
    assert all(len(default.findings[name].scenario.steps) <= 5 for name in FIVE)
    assert min(default.findings[name].runs for name in FIVE) >= 15  # so no seed will miss one


def test_the_defaults_cover_every_fault_and_reachable_transition(default):
    assert set(default.faults) == set(FAULTS)
    assert set(default.transitions) == set(TRANSITIONS) - UNREACHABLE


def test_each_file_shows_its_finding_and_no_step_can_go(default, tmp_path):
    for name, finding in default.findings.items():
        scenario = load_scenario(finding.save(tmp_path))
        assert name in [each.name for each in examine(scenario, finding.seed)]
        for at in range(len(scenario.steps)):
            fewer = scenario._replace(steps=scenario.steps[:at] + scenario.steps[at + 1 :])
            assert name not in [each.name for each in examine(fewer, finding.seed)]


@pytest.mark.parametrize("name", FIVE)
def test_each_bundled_hazard_is_known_by_its_name(name):
    findings = examine(load_scenario(f"hazard-{name}"))
    assert name in [finding.name for finding in findings]
    assert all(finding.hazard for finding in findings)


def test_a_previous_image_that_exits_badly_stays_the_active_one():
    previous, start = Image("v1", (KillFault(Kind.Drained_Message),)), Step("start_initial")
    steps = (start._replace(image="v1"), start, Step("kill_candidate", seconds=1), start)
    assert [each.name for each in examine(Scenario(steps, (previous,)))] == ["phantom-active-image"]


def test_each_hazard_is_documented():
    page = (ROOT / "docs" / "explore.md").read_text()
    assert [name for name in (*(h.name for h in HAZARDS), *INVARIANTS) if f"`{name}`" not in page] == []


def after(method, change):
    """A method of the model, with something more done each time that it succeeds."""

    async def planted(self, *arguments, **options):
        result = await method(self, *arguments, **options)
        await change(self)
        return result

    return planted


async def kill_the_active_image(coordinator):
    if coordinator._has_active:
        await coordinator._active.clean_up()


async def stay_admitted(coordinator):
    coordinator._admitted = True


async def poison_the_slot(slot):
    slot._control_poisoned = True


async def do_nothing(*_):
    pass


async def forget_compensation(coordinator):
    if coordinator._phase is Phase.Failed:
        coordinator._compensation = Compensation.Not_Required


async def forget_failure(coordinator):
    coordinator._failure = b""


PLANTED = {
    "something-accepts": (Coordinator, "cancel", after(Coordinator.cancel, kill_the_active_image)),
    "admitted-exists": (Coordinator, "cancel", after(Coordinator.cancel, stay_admitted)),
    "compensation-follows-quiescence": (Agent, "_await_drain", do_nothing),
    "canary-is-accounted-for": (
        Coordinator,
        "_reconcile",
        after(Coordinator._reconcile, forget_compensation),
    ),
    "losses-are-reported": (Coordinator, "_reconcile", after(Coordinator._reconcile, forget_failure)),
    "healthy-upgrade-succeeds": (Slot, "wait_and_release", after(Slot.wait_and_release, poison_the_slot)),
    "checker-agrees": (Judgement, "phases", property(lambda _: (Phase.Completed,))),
    "model-runs": (Coordinator, "_follow_recovery", None),
}


@pytest.mark.parametrize("invariant", PLANTED)
def test_a_planted_fault_is_new_and_shrunk(invariant, monkeypatch):
    """Most have the symptom of a known hazard, and another cause."""
    monkeypatch.setattr(*PLANTED[invariant])
    finding = explore(runs=100, jobs=1).findings[invariant]
    assert finding.hazard is None
    assert len(finding.scenario.steps) <= 5


def test_every_invariant_has_a_planted_fault():
    assert set(INVARIANTS) <= set(PLANTED)


def test_a_new_finding_gives_exit_1_and_a_file_that_simulate_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(*PLANTED["admitted-exists"])
    assert run(["explore", "--runs", "20", "--jobs", "1", "-o", str(tmp_path / "a b")]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("NEW: 1 new finding")
    command = shlex.split(next(line for line in lines if "flyshark simulate" in line))
    assert "admitted-exists" in command[2]
    assert run(command[1:]) == 0


def test_the_bytes_depend_on_neither_the_hash_seed_nor_the_jobs(tmp_path):
    outputs = []
    for number in ("1", "2"):
        (folder := tmp_path / number).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": number}
        result = flyshark(
            "explore", "--runs", 210, "--seed", 3, "--jobs", number, cwd=folder, env=environment
        )
        assert (result.returncode, result.stderr) == (0, "")
        outputs.append((result.stdout, {path.name: path.read_bytes() for path in folder.glob("*/*.toml")}))
    assert outputs[0] == outputs[1]
    assert len(outputs[0][1]) >= 5


def test_an_unwritable_folder_does_not_lose_the_result(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert run(["explore", "--runs", "10", "--jobs", "1", "-o", str(tmp_path / "file" / "folder")]) == 2
    out, err = capsys.readouterr()
    assert out.startswith("OK")
    assert err.count("\n") == 1
