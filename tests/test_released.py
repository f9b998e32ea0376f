"""Files as each release stored them. Unlike captures/ and bundled scenarios, they are never rewritten."""

import pytest

from flyology_scapy.capture.events import decode_event
from flyology_scapy.capture.source import Capture
from tests.support import ROOT, flyshark

RELEASED = ROOT / "tests" / "released"


def stored(pattern):
    paths = sorted(RELEASED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


@stored("*.pcapng")
def test_a_capture_opens_whole_and_matches_its_expectation(path):
    capture = Capture(path)
    records = list(capture.records())
    assert len(records) == capture.packets
    assert all(decode_event(record.data) is not None for record in records if record.is_event)
    assert flyshark("check", path, "--expect", path.with_suffix(".expect.json")).returncode == 0


@stored("*.toml")
def test_a_scenario_runs_and_its_expectations_hold(path):
    done = flyshark("simulate", path)
    assert (done.returncode, done.stderr) == (0, "")
