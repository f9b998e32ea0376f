"""The checker against the simulator, on cases that nobody chose. HYPOTHESIS_PROFILE=deep runs many more."""

from collections import Counter
from random import Random

import pytest
from hypothesis import settings

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.records import ORIGIN_SHIFT
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import Sender, sender_of
from flyology_sim.explore.agreement import damaged, is_a_coincidence, misjudged, outcomes
from flyology_sim.explore.deployments import deployment
from flyology_sim.explore.history import History
from flyology_sim.images import DescriptorFault
from flyology_sim.simulation import simulate
from tests.analysis.sweep import VIEWS, reaction_runs
from tests.analysis.test_bulk import in_bulk

CERTAIN = {"whole": 1, "strace": 0.93, "no-clock": 0.93, "tap": 0.9, "tcp": 0.9}


@pytest.fixture(scope="module")
def runs():
    return [simulate(deployment(Random(seed)), seed) for seed in range(settings().max_examples * 8)]


def hides_a_command(run):
    """A command was lost or garbled, so the record does not say which operation the operator called."""
    return any(
        isinstance(fault, WireFault) and fault.action in ("drop", "cut", "corrupt")
        for _, fault in run.fired()
        if sender_of(getattr(fault, "kind", 0)) is Sender.Coordinator
    )


def errors_of(report):
    return [finding for finding in report.findings if finding.severity is Severity.error]


@pytest.mark.parametrize("view", VIEWS)
def test_the_true_outcome_is_never_ruled_out(runs, view):
    certain = Counter()
    for run in runs:
        report = check_records(VIEWS[view](run))
        faults = sum(isinstance(fault, WireFault | DescriptorFault) for _, fault in run.fired())
        assert len(errors_of(report)) <= faults * damaged(run), run.seed
        if view == "tcp" and any(step.message.endswith(b"exited unsuccessfully") for step in run.steps):
            continue  # TCP shows no exit status
        if view == "whole" or not (hides_a_command(run) or is_a_coincidence(History(run))):
            assert list(misjudged(report, outcomes(run), damaged(run))) == [], run.seed
            certain.update(each.phase is not None for each in report.transactions)
    assert certain.total() > len(runs) * 3
    assert certain[True] / certain.total() >= CERTAIN[view]


def test_every_recorded_reaction_of_the_coordinator_is_judged_right():
    certain = Counter()
    for row, run in enumerate(reaction_runs()):
        report = check_records(VIEWS["strace"](run))
        assert list(misjudged(report, outcomes(run), is_damaged=True)) == [], row
        assert len(errors_of(report)) <= 1, row
        certain.update(each.phase is not None for each in report.transactions)
    assert certain[True] / certain.total() > 0.98


@pytest.mark.parametrize("view", ["whole", "strace"])
def test_the_bulk_path_agrees_on_deployments(runs, view):
    records = [
        record._replace(channel=record.channel ^ run.seed << ORIGIN_SHIFT, number=0)
        for run in runs
        for record in VIEWS[view](run)
    ]
    expected, (transactions, findings, _) = check_records(records), in_bulk(records, 3000)
    assert (transactions, sorted(findings)) == (expected.transactions, sorted(expected.findings))
