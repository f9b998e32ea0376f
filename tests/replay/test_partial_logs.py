"""Real logs as an strace that saw less would have left them."""

import re
from itertools import combinations

import pytest

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.protocol.policy import Phase
from flyology_sim.replay import replay_records
from tests.capture.test_strace_recordings import FILTERED_RUNS, keeping, read_text, text_of, undecorated
from tests.support import RUN_NAMES, recording

ONE_LOG_RUNS = [run for run in RUN_NAMES if not run.endswith("-ff")]
CUTS = 25
NETWORK = rb"socketpair|(?:send|recv)\w+"
OTHER_CALLS = (b"execve|clone3?|waitid|kill|exit_group", b"close", b"dup2")  # the first is %process
BIRTH = re.compile(rb"(?m)^(\d+) +\S+ (?:<\.\.\. )?clone3?\b.* = (\d+)$")


def frames(records):
    return [(record.sender, record.data) for record in records if not record.is_event]


def attached_at(lines, cut, images):
    """As by `strace -f -p COORDINATOR`. `images` are the pids of all the run's images."""
    hidden = images & {line.split()[0] for line in lines[:cut]}
    for parent, child in BIRTH.findall(b"".join(lines)):
        hidden |= {child} if parent in hidden else set()
    return list(read_text(b"".join(line for line in lines[cut:] if line.split()[0] not in hidden)))


@pytest.mark.parametrize("run", ONE_LOG_RUNS)
def test_an_attached_strace_gives_no_error_no_divergence_and_no_wrong_phase(run):
    lines = text_of(run).splitlines(keepends=True)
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


@pytest.mark.parametrize("run", FILTERED_RUNS)
@pytest.mark.parametrize("spelling", [bytes, undecorated], ids=["-yy", "bare"])
def test_any_usual_filter_gives_the_same_frames_and_phases(run, spelling):
    text = spelling(text_of(run))
    whole = list(read_text(text))
    phases = {each.authority: set(each.possible_phases) for each in check_records(whole).transactions}
    for size in range(len(OTHER_CALLS) + 1):
        for calls in combinations(OTHER_CALLS, size):
            records = list(read_text(keeping(text, b"|".join([NETWORK, *calls]))))
            assert frames(records) == frames(whole), calls
            report = check_records(records)
            assert [each for each in report.findings if each.severity is Severity.error] == [], calls
            assert all(phases[each.authority] & set(each.possible_phases) for each in report.transactions)
            assert replay_records(records).ok, calls


# The smoke test runs operations on other threads too.
@pytest.mark.parametrize("run", [run for run in ONE_LOG_RUNS if run != "upstream_smoke"])
def test_a_log_of_the_coordinators_first_thread_does_not_diverge(run):
    lines = text_of(run).splitlines(keepends=True)
    text = b"".join(line for line in lines if line.split()[0] == lines[0].split()[0])
    assert replay_records(read_text(text)).ok
