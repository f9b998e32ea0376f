"""The checker against what the real coordinator's snapshots said."""

import pytest

from flyology_scapy.analysis.check.checking import check, check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import Close, decode_event
from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.protocol.policy import TERMINAL, Phase
from tests.support import RUN_NAMES, RUNS, recording, strace_logs, transcript


def real_outcomes(run):
    return {
        each["upgrade"]: next((entry for entry in each["history"] if Phase[entry["phase"]] in TERMINAL), each)
        for each in recording(f"runs/{run}.expect.json")["transactions"]
    }


def certain_and_right(run, report, real):
    assert [finding for finding in report.findings if finding.severity is Severity.error] == []
    for transaction in report.transactions:
        truth = real[transaction.authority.upgrade]
        assert Phase[truth["phase"]] in transaction.possible_phases, (run, transaction)
        yield transaction.phase is not None and transaction.compensation.name == truth["compensation"]


def test_every_strace_log_gives_the_real_outcomes():
    uncertain = []
    for run in RUN_NAMES:
        report, real = check(*strace_logs(run)), real_outcomes(run)
        assert [transaction.authority.upgrade for transaction in report.transactions] == list(real)
        uncertain += [run for right in certain_and_right(run, report, real) if not right]
    assert uncertain == ["provisioning_deadline", "token_provisioning", "upstream_smoke"]


@pytest.mark.parametrize("recorder", [Recorder.Tcp, Recorder.Unknown])
def test_frames_alone_never_rule_out_the_real_outcome(recorder):
    results = []
    for run in RUN_NAMES:
        if recorder is Recorder.Unknown and run == "active_dies_during_canary":
            continue  # without its closes, this is a capture that ends during a healthy canary
        seen = [
            record._replace(channel=origin_id(recorder, b"") | record.channel & IMAGE_MASK)
            for record in transcript(run)
            if not record.is_event or (recorder is Recorder.Tcp and decode_event(record.data) == Close())
        ]
        results += certain_and_right(run, check_records(seen), real_outcomes(run))
    assert sum(results) / len(results) > 0.85


@pytest.mark.parametrize(
    ("run", "hazard"),
    [
        ("candidate_crashes_mid_operation", "poisoned_slot"),
        ("previous_fails_to_drain", "rollback_starved"),
        ("previous_raises_while_draining", "promoted_killed"),
        ("active_dies_during_canary", "uncompensated_canary"),
        ("shutdown_canary", "uncompensated_canary"),
        ("readiness_deadline_coordinator", "cancel_without_time"),
    ],
)
def test_each_hazard_is_named_in_its_recording(run, hazard):
    named = {f.rule.id for f in check(*strace_logs(run)).findings if f.rule.id.startswith("hazard.")}
    assert named == {f"hazard.{hazard}"}


def test_failure_text_is_kept_whole():
    real = real_outcomes("failure_texts")
    for transaction in check(*strace_logs("failure_texts")).transactions[1:]:
        said = real[transaction.authority.upgrade]["failure"].encode("latin-1")
        assert (transaction.failure_bytes or transaction.failure.encode()) == said


def test_a_log_with_cut_strings_names_the_flags():
    with pytest.raises(DamagedCapture, match="-s 4096"):
        check(RUNS / "upgrade_promote-default.strace.gz")
