"""Scenarios on real processes, against the same scenarios on virtual time."""

import re
from collections import Counter

import pytest

from flyology_scapy import FlysharkError, check
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Kind
from flyology_sim.hosts.posix_scenario import inside_faults
from flyology_sim.images import Image, KillFault
from flyology_sim.real_run import run_scenario
from flyology_sim.scenarios.files import bundled_names, load_scenario, save_scenario
from flyology_sim.scenarios.model import Expect, Load, Scenario, Step
from flyology_sim.simulation import simulate
from flyshark.views.real_run import real_run_lines
from tests.real.agents import OURS, planted
from tests.simulator.recorded import outcome_of
from tests.support import flyshark

FROM_OUTSIDE = [
    name for name in bundled_names() if not any(any(inside_faults(i)) for i in load_scenario(name).images)
]
SERVING = Scenario((Step("start_initial"), Step("sleep", seconds=0.2), Step("shutdown")), clients=Load(0.005))


def outcomes(run):
    return [outcome_of(result) for result in run.steps]


def failed_tasks(run):
    """An image may see its lanes close, and stop its tasks, just before it is killed."""
    return {
        task: end if end and end.cause is not ExitCause.Normal_Completion else None
        for task, end in run.tasks().items()
    }


def phases(run):
    return [(result.raised, result.snapshot.phase, result.snapshot.has_active) for result in run.steps]


@pytest.mark.parametrize("name", bundled_names())
def test_our_agent_ends_as_simulated(name, tmp_path):
    scenario = load_scenario(name)
    real = run_scenario(scenario, OURS, capture=tmp_path / "run.pcapng")
    assert (real.findings, real.unchecked) == ([], []), "\n".join(real_run_lines(real))
    models = [simulate(scenario, seed) for seed in range(10)]
    assert outcomes(real.run) in [outcomes(model) for model in models]
    assert failed_tasks(real.run) in [failed_tasks(model) for model in models]
    assert len(check(tmp_path / "run.pcapng").transactions) == len(real.run.facts()) + ("missing" in name)


def test_an_exit_during_a_sleep_is_seen_with_no_pidfd(monkeypatch):
    monkeypatch.delattr("os.pidfd_open", raising=False)
    assert run_scenario(load_scenario("hazard-snapshot-kills-promoted-image"), OURS).findings == []


@pytest.mark.parametrize("name", FROM_OUTSIDE)
def test_a_foreign_agent_ends_as_simulated(name):
    scenario = load_scenario(name)
    real = run_scenario(scenario, planted("irreversible"), any_application=True)
    assert real.findings == []
    assert phases(real.run) in [phases(simulate(scenario, seed)) for seed in range(10)]


@pytest.mark.parametrize("agent", [OURS, planted()], ids=["ours", "foreign"])
def test_a_kill_before_the_agents_frame_loses_that_frame(agent):
    image = Image(faults=(KillFault(Kind.Prepared_Message, "before"),))
    real = run_scenario(Scenario((Step("start_upgrade"),), (image,)), agent)
    assert phases(real.run) == phases(simulate(real.run.scenario))
    assert real.run.steps[0].raised == "Upgrade_Error"


def test_a_users_own_expectation_of_compensation_holds_a_foreign_agent():
    (finding,) = run_scenario(load_scenario("cancel-canary"), planted("irreversible")).findings[:1]
    assert finding.endswith("expected Compensated, found Irreversible_Effects")


def test_a_fault_inside_a_foreign_agent_is_refused_by_name():
    with pytest.raises(FlysharkError, match="image v2: cannot cause prepare-raises inside a foreign agent"):
        run_scenario(load_scenario("prepare-raises"), planted())


def test_lost_requests_are_a_finding(tmp_path):
    save_scenario(SERVING, tmp_path / "serving.toml")
    result = flyshark("run", tmp_path / "serving.toml", "--", *planted("drops"))
    assert result.returncode == 1
    assert re.search(r"lost: the request made at .*the upgrade lost \d+ requests?;", result.stdout, re.S)
    assert "accepting at the end" not in result.stdout


@pytest.mark.parametrize(("traits", "answer"), [(["mute"], b""), ([], b"HTTP")])
def test_a_request_that_is_never_answered_is_neither_served_nor_lost(traits, answer):
    real = run_scenario(SERVING, planted(*traits), answer=answer)
    assert {client.outcome for client in real.run.clients} - {"waiting"} == {"accepted"}
    assert real.findings == []
    assert real.unchecked[0].startswith("lost requests: none was ever answered")


def test_clients_that_no_image_took_are_waiting():
    steps = Step("start_upgrade"), Step("sleep", seconds=0.05), Step("shutdown")
    real = run_scenario(SERVING._replace(steps=steps), planted())
    assert Counter(client.outcome for client in real.run.clients).keys() == {"waiting"}


def test_a_step_that_ends_unlike_the_model_is_a_finding():
    real = run_scenario(SERVING, planted("picky"))
    assert real.findings == [
        'step 1 (start_initial) ended Failed with Upgrade_Error: "incompatible \\x1b[31mimage" (if the agent '
        "rejects the provision, see --signature and --provision-from); the model ends Completed"
    ]


def test_a_scenario_may_expect_what_the_model_does_not_do():
    steps = Step("start_initial", expect=Expect(raises="Upgrade_Error")), Step("snapshot")
    assert run_scenario(Scenario(steps), planted("picky")).findings == []


def test_provision_flags_replace_the_scenarios():
    flags = "--signature", "99", "--epoch", "3", "--role", "Fenced"
    result = flyshark("run", "healthy-upgrade", *flags, "--", *planted("picky"))
    assert result.returncode == 0, result.stdout
    assert "not checked: tasks" in result.stdout
