import os
import signal
import socket
import subprocess
import sys
import time
from itertools import count, islice
from pathlib import Path

import pytest

from flyology_scapy.errors import FlysharkError
from flyology_sim import campaign as campaigns
from flyology_sim.campaign import Campaign
from tests.explore import units

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("jobs", [1, 2])
def test_results_come_in_unit_order_from_a_bounded_number_in_flight(jobs):
    numbers = count()
    with Campaign(jobs) as campaign:
        assert list(islice(campaign.map(units.square, numbers), 12)) == [n * n for n in range(12)]
        assert next(numbers) <= 12 + jobs * campaigns.UNITS_PER_JOB
        results = campaign.map(units.square, [3, -1])
        assert next(results) == 9
        with pytest.raises(ValueError, match="unit -1"):
            next(results)


def test_a_dead_worker_process_is_one_line():
    with pytest.raises(FlysharkError, match="a worker process died"), Campaign(2) as campaign:
        list(campaign.map(units.die, range(4)))


@pytest.mark.parametrize("ending", ["ctrl-c", "killed"])
def test_no_worker_outlives_the_campaign_and_units_unwind(tmp_path, ending):
    program = (
        "import functools, sys; from flyology_sim.campaign import Campaign; from tests.explore import units\n"
        "with Campaign(2) as each: list(each.map(functools.partial(units.hang, sys.argv[1]), range(9)))"
    )
    arguments = [sys.executable, "-c", program, tmp_path]
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, start_new_session=True) as parent:
        while len(list(tmp_path.glob("began-*"))) < 2:
            assert parent.poll() is None
            time.sleep(0.02)
        if ending == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            parent.kill()
        _, errors = parent.communicate(timeout=60)  # the workers hold this pipe too
    assert len(list(tmp_path.glob("unwound-*"))) == 2
    assert errors.count(b"Traceback") == (ending == "ctrl-c")


def test_an_unreachable_scheduler_is_one_line(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(campaigns, "CONNECTING_S", 0.2)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(FlysharkError, match=f"{address}: cannot reach a Dask scheduler"):
            Campaign(scheduler=address)


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(FlysharkError, match=r"dask\[distributed\]"):
        Campaign(scheduler="unused")
