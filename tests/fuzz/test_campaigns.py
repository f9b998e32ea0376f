import os
import signal
import subprocess
import time

import pytest

from flyology_scapy.errors import FlysharkError
from flyology_scapy.record import procfs
from flyology_sim.fuzz import fuzzing, store
from flyology_sim.fuzz.fuzzing import fuzz
from tests.fuzz.bugs import AGENT
from tests.support import FLYSHARK

COMMAND = [*AGENT, "shadow-uncompensated"]
CASES = 64


@pytest.fixture(scope="module", autouse=True)
def short_rounds():
    """So that few cases are enough for later rounds to be steered by earlier ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fuzzing, "FIRST_ROUND", 24)
        patch.setattr(fuzzing, "CASES_PER_UNIT", 6)
        yield


def results(run):
    progress = store.load(run.folder / store.CAMPAIGN, store.Progress)
    findings = [(finding.name, finding.number, finding.steps) for finding in run.findings]
    return run.cases, findings, progress.steering, progress.pending


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    found = results(fuzz(COMMAND, tmp_path_factory.mktemp("alone"), cases=CASES, jobs=1))
    assert found[0] == CASES and len(found[1]) == 1
    return found


def test_more_jobs_and_a_resumed_campaign_give_the_same_results(tmp_path, alone):
    assert fuzz(COMMAND, tmp_path, cases=31, jobs=2).cases == 31
    assert results(fuzz(COMMAND, tmp_path, cases=CASES, jobs=3)) == alone
    with pytest.raises(FlysharkError, match="another command"):
        fuzz(AGENT, tmp_path, cases=1, jobs=1)
    with pytest.raises(FlysharkError, match="seed 0"):
        fuzz(COMMAND, tmp_path, cases=1, jobs=1, seed=1)


def test_a_cluster_that_loses_a_worker_gives_the_same_results(tmp_path, alone):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    with distributed.LocalCluster(2, threads_per_worker=1, silence_logs=50, **options) as cluster:
        victims = [cluster.workers[0].pid]

        def kill_one(run):
            if run.cases >= 30 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        run = fuzz(
            COMMAND, tmp_path / "out", cases=CASES, scheduler=cluster.scheduler_address, watch=kill_one
        )
    assert not victims and results(run) == alone


def test_a_finding_that_has_been_mended_no_longer_counts(tmp_path):
    agent = tmp_path / "agent.py"
    command = [*AGENT[:-1], agent]
    program = "import runpy, sys; sys.argv += {}; runpy.run_path({!r})"
    agent.write_text(program.format(["fails-after-drain"], AGENT[-1]))
    found = fuzz(command, tmp_path / "out", cases=1, jobs=1).findings
    agent.write_text(program.format([], AGENT[-1]))
    run = fuzz(command, tmp_path / "out", cases=2, jobs=1)
    assert (len(found), run.fixed, run.findings) == (1, found, [])


def survivors(path):
    pids = map(int, path.read_text().split())
    return [pid for pid in pids if b"buggy_agent" in procfs.read(pid, "cmdline")]


@pytest.mark.parametrize("trait", ["floods-lane", "floods-output", "forks"])
def test_nothing_is_left_running(tmp_path, monkeypatch, trait):
    monkeypatch.setenv("PLANTED_PIDS", str(tmp_path / "pids"))
    run = fuzz([*AGENT, trait], tmp_path / "out", cases=1, jobs=1, timeout_s=0.3)
    assert len(run.findings) == (trait != "forks")
    assert survivors(tmp_path / "pids") == []


def test_ctrl_c_keeps_everything_and_leaves_nothing_running(tmp_path):
    folder, pids = tmp_path / "out", tmp_path / "pids"
    command = [*FLYSHARK, "fuzz", "--seconds", "600", "--jobs", "2", "-o", folder, "--", *COMMAND]
    command.append("lingers-after-second-start")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | {"PLANTED_PIDS": str(pids)}, **options) as process:
        while not list(folder.glob("*/reproduce.sh")):
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    progress = store.load(folder / store.CAMPAIGN, store.Progress)
    assert (process.returncode, "Traceback" in errors, survivors(pids)) == (1, False, [])
    assert f"{progress.cases} cases" in output and progress.findings[0].name in output
    assert progress.cases + len(progress.pending) == progress.planned
