"""A real Dask cluster, of our own processes, on loopback."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from flyology_sim.explore import explore

RUNS = 500


def test_a_cluster_that_loses_a_worker_gives_the_same_result(tmp_path):
    pytest.importorskip("distributed")
    file = tmp_path / "scheduler.json"
    with ExitStack() as processes:

        def start(program, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
            process = processes.enter_context(subprocess.Popen([*command, *arguments], cwd=tmp_path))
            processes.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        options = ("--no-nanny", "--nthreads", "1", "--local-directory", tmp_path)
        workers = [start("worker", *options)]
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)

        def replace_the_worker(so_far):
            """It is the only one, so it holds every unit in flight."""
            if so_far.runs == 100:
                workers[0].kill()
                workers.append(start("worker", *options))

        address = json.loads(file.read_text())["address"]
        result = explore(RUNS, seed=5, scheduler=address, progress=replace_the_worker)
        assert [worker.poll() for worker in workers] == [-9, None]
    assert result == explore(RUNS, seed=5, jobs=1)
