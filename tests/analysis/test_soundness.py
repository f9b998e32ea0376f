"""The checker against the simulator, on cases that nobody chose. HYPOTHESIS_PROFILE=deep runs many more.

The checker never gets a snapshot here.
"""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flyology_scapy.analysis.check import judgement, tracker
from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.gate import Verdict
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.records import ORIGIN_SHIFT
from flyology_scapy.model.steps import Label
from flyology_scapy.protocol.policy import Phase
from flyology_sim.explore.agreement import misjudged, outcomes, traced
from flyology_sim.simulation import simulate
from tests.analysis.soundness import (
    VIEWS,
    faulty_run,
    healthy_run,
    is_beyond,
    parts,
    report_on,
    seen_by,
    wrongs,
)
from tests.analysis.test_bulk import in_bulk
from tests.simulator.recorded import scenario_of, script_step
from tests.support import recording

each_view = pytest.mark.parametrize("view", VIEWS)
seeds = st.integers(0, 2**32)
EXAMPLES = settings().max_examples


@each_view
@given(seed=seeds)
@settings(max_examples=EXAMPLES // 2)
def test_no_part_of_a_faulty_run_is_misjudged(view, seed):
    run = faulty_run(seed)
    if (records := seen_by(view, run)) and not is_beyond(view, run):
        for name, part, stop_ns in parts(records, Random(seed)):
            assert list(wrongs(run, report_on(view, part), stop_ns)) == [], name


@each_view
@given(seed=seeds)
@settings(max_examples=EXAMPLES // 6)
def test_a_healthy_run_is_ok_and_no_part_of_it_is_blamed(view, seed):
    run = healthy_run(seed)
    for name, part, stop_ns in parts(seen_by(view, run), Random(seed)):
        report = report_on(view, part)
        assert list(wrongs(run, report, stop_ns)) == [], name
        assert report.verdict not in (Verdict.Failed, Verdict.Violation), name
        assert report.ok or name != "whole"


@each_view
def test_no_capture_that_stops_before_an_outcome_passes(view):
    run = healthy_run(1)
    records, truths = seen_by(view, run), outcomes(run)
    for length in range(1, len(records)):
        report = report_on(view, records[:length])
        is_decided = all(
            each.possible_phases == (truths[each.authority.upgrade].phase,) for each in report.transactions
        )
        assert report.verdict is (Verdict.Ok if is_decided else Verdict.Unfinished) or "no-clock" in view, (
            length
        )
        assert is_decided or not report.ok


@pytest.fixture(scope="module")
def runs():
    return [faulty_run(seed) for seed in range(EXAMPLES * 3)]


@each_view
def test_most_transactions_are_certain(runs, view):
    reports = (report_on(view, seen_by(view, run)) for run in runs)
    certain = Counter(each.phase is not None for report in reports for each in report.transactions)
    assert certain[True] / certain.total() > 0.85


def test_a_planted_fault_in_the_judgement_is_caught(runs, monkeypatch):
    def deaf_to_deadlines(accounts):
        kept = frozenset(
            each for each in accounts if all(mark.label is not Label.Deadline_Passed for mark, _ in each)
        )
        return judgement.judge(kept or accounts)

    monkeypatch.setattr(tracker, "judge", deaf_to_deadlines)
    monkeypatch.setattr(tracker, "passage", tracker.Passage)
    monkeypatch.setattr("flyology_scapy.analysis.check.checker.follow", tracker.follow.__wrapped__)
    found = (wrong for run in runs for wrong in wrongs(run, report_on("trace", seen_by("trace", run)), None))
    assert any(Phase.Failed.name in wrong for wrong in found)


def reaction_runs():
    """Each row of the real coordinator's reactions, then a pause, a healthy upgrade and a shutdown."""
    for row in recording("coordinator-reactions.jsonl"):
        lines = [step.get("call", step.get("next_image")) for step in row["script"]]
        script = tuple(script_step(step) for step, line in zip(row["script"], lines, strict=True) if not line)
        lines = [
            line
            for step, line in zip(row["script"], lines, strict=True)
            if "call" in step or line == "stand-in"
        ]
        yield simulate(scenario_of([*lines, "sleep ms=100", "start_upgrade", "shutdown"], script))


def test_every_recorded_reaction_of_the_coordinator_is_judged_right():
    certain = Counter()
    for row, run in enumerate(reaction_runs()):
        report = check_records(traced(run))
        assert list(misjudged(report, outcomes(run), is_damaged=True)) == [], row
        assert sum(finding.severity is Severity.error for finding in report.findings) <= 1, row
        certain.update(each.phase is not None for each in report.transactions)
    assert certain[True] / certain.total() > 0.8


@pytest.mark.parametrize("view", ["trace", "tap", "simulator"])
def test_the_bulk_path_agrees_on_deployments(runs, view, monkeypatch):
    records = [
        record._replace(channel=record.channel ^ run.seed << ORIGIN_SHIFT, number=0)
        for run in runs
        for record in (run.records() if view == "simulator" else seen_by(view, run))
    ]
    expected = check_records(records)
    with_pauses = in_bulk(records, 3000)[0]
    for exact, paused in zip(expected.transactions, with_pauses, strict=True):
        assert set(exact.possible_phases) <= set(paused.possible_phases)
    monkeypatch.setattr(Episode, "may_pause", lambda _: False)
    transactions, findings, repeated = in_bulk(records, 3000)
    assert transactions == expected.transactions
    assert sorted(findings) == sorted(expected.findings)
    assert repeated > len(transactions) * 0.5
