"""However a run ends, it leaves no process and no descriptor, and its capture can be read."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from flyology_scapy import check
from flyology_sim.conform.cases import AUTHORITY
from flyology_sim.conform.suite import conform
from flyology_sim.hosts.posix import drive_process
from flyology_sim.hosts.posix_process import OUTPUT_BYTES
from flyology_sim.real_run import run_scenario
from flyology_sim.scenarios.model import Load, Scenario, Step
from tests.real.agents import living, planted
from tests.support import FLYSHARK, flyshark


@pytest.fixture
def marker():
    """A word to put among an agent's arguments. None that has it may outlive the test."""
    word = f"marker-{os.urandom(8).hex()}"
    descriptors, handler = set(os.listdir("/dev/fd")), signal.getsignal(signal.SIGTERM)
    yield word
    eventually(lambda: not living(word))
    assert set(os.listdir("/dev/fd")) <= descriptors
    assert signal.getsignal(signal.SIGTERM) == handler


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    "trait", ["hangs-on-promote", "crashes-on-oversized", "floods-output", "floods-lane"]
)
def test_nothing_is_left_of_a_bad_agent(trait, marker, tmp_path):
    agent = planted(trait, "forks", marker)
    report = conform(agent, select=["Active/bad_header:Oversized_Payload"], timeout_s=0.3)
    assert report.failures
    assert all(len(result.examined.reaction.stderr) <= OUTPUT_BYTES for result in report.failures)
    scenario = Scenario((Step("start_initial", timeout_s=0.3),), clients=Load())
    run_scenario(scenario, agent, capture=tmp_path / "run.pcapng")
    assert len(check(tmp_path / "run.pcapng").transactions) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
@pytest.mark.parametrize("command", [["conform"], ["run", "healthy-upgrade", "-w", "run.pcapng"]], ids=str)
def test_nothing_is_left_after_a_signal(command, number, marker, tmp_path):
    pids = tmp_path / "pids"
    argv = [*FLYSHARK, *command, "--", *planted("hangs-on-promote", "forks", marker)]
    options = {"cwd": tmp_path, "env": os.environ | {"PLANTED_PIDS": str(pids)}, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        argv, **options, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        eventually(pids.exists)
        process.send_signal(number)
        assert process.communicate(timeout=30)[1] == b"flyshark: interrupted\n"
    assert process.returncode == 130
    if "run" in command:
        assert len(check(tmp_path / "run.pcapng").transactions) == 1
    assert {path.name for path in tmp_path.iterdir()} <= {"pids", "run.pcapng"}


def test_an_image_starts_as_the_real_coordinator_starts_it(marker):
    code = """
import json, os, socket, sys
lanes = [socket.socket(fileno=fd) for fd in (3, 4)]
kinds = [[lane.family, lane.type, os.get_blocking(lane.fileno())] for lane in lanes]
print(json.dumps([sys.argv[2:], os.getpgrp() == os.getpid(), sys.stdin.read(), kinds]))
"""
    reaction, _ = drive_process([sys.executable, "-c", code, marker], [], AUTHORITY, linger_s=30)
    assert json.loads(reaction.stderr) == [AUTHORITY.arguments(), True, "", [[1, 1, True]] * 2]


@pytest.mark.parametrize("command", [["conform"], ["run", "healthy-upgrade"]], ids=str)
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("no-such-agent", "not found on PATH"),
        ("./absent", "no such file"),
        ("./plain", "not an executable file"),
        ("./script", "its interpreter is missing"),
    ],
)
def test_an_agent_that_cannot_run_is_one_line(command, name, said, tmp_path):
    (tmp_path / "plain").write_text("")
    (tmp_path / "script").write_text("#!/no/such/interpreter\n")
    (tmp_path / "script").chmod(0o755)
    result = flyshark(*command, "--", name, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.endswith(f": cannot run: {said}\n")
