"""Real logs as `strace -f -p COORDINATOR` would have left them: late, and blind to earlier images."""

import gzip
import io
import re

import pytest

from flyology_scapy.analysis.check import check_records
from flyology_scapy.analysis.rules import Severity
from flyology_scapy.capture.strace import read_logs
from flyology_scapy.protocol.policy import Phase
from flyology_sim.replay import replay_records
from tests.support import RUN_NAMES, recording, strace_logs

ONE_LOG_RUNS = [run for run in RUN_NAMES if not run.endswith("-ff")]
CUTS = 25
BIRTH = re.compile(rb"(?m)^(\d+) +\S+ (?:<\.\.\. )?clone3?\b.* = (\d+)$")


def attached_at(lines, cut, images):
    """`images` are the pids of all the run's images."""
    hidden = images & {line.split()[0] for line in lines[:cut]}
    for parent, child in BIRTH.findall(b"".join(lines)):
        hidden |= {child} if parent in hidden else set()
    text = b"".join(line for line in lines[cut:] if line.split()[0] not in hidden)
    return list(read_logs([("attached.log", lambda: io.BytesIO(text))]))


@pytest.mark.parametrize("run", ONE_LOG_RUNS)
def test_an_attached_strace_gives_no_error_no_divergence_and_no_wrong_phase(run):
    lines = gzip.decompress(strace_logs(run)[0].read_bytes()).splitlines(keepends=True)
    images = {b"%d" % row["pid"] for row in recording(f"runs/{run}.jsonl") if row["event"] == "spawn"}
    whole = {
        each.authority: set(each.possible_phases)
        for each in check_records(attached_at(lines, 0, images)).transactions
    }
    for cut in range(0, len(lines), len(lines) // CUTS):
        records = attached_at(lines, cut, images)
        report = check_records(records)
        assert [each for each in report.findings if each.severity is Severity.error] == [], cut
        assert replay_records(records).ok, cut
        for number, each in enumerate(report.transactions):
            # A rollback whose drains came before the log looks like any start.
            also = {Phase.Rollback_Required} if number == 0 and each.troubled else set()
            assert whole[each.authority] & {*each.possible_phases, *also}, (cut, each.cause)
