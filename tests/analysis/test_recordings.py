"""The checker against what the real coordinator's snapshots said."""

import pytest

from flyology_scapy.analysis.check.checking import check, check_records
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import Close, decode_event
from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.wire import Compensation, Kind
from tests.support import RECORDINGS, RUN_NAMES, RUNS, recording, strace_logs, transcript


def real_outcomes(run):
    return {
        each["upgrade"]: next((entry for entry in each["history"] if Phase[entry["phase"]] in TERMINAL), each)
        for each in recording(f"{run}.expect.json")["transactions"]
    }


def certain_and_right(run, report, real):
    assert [finding for finding in report.findings if finding.severity is Severity.error] == []
    for transaction in report.transactions:
        truth = real[transaction.authority.upgrade]
        assert Phase[truth["phase"]] in transaction.possible_phases, (run, transaction)
        assert Compensation[truth["compensation"]] in transaction.possible_compensations, (run, transaction)
        assert Phase[truth["phase"]] not in (Phase.Failed, Phase.Rollback_Required) or not report.ok
        yield transaction.phase is not None


def test_every_strace_log_gives_the_real_outcomes_and_most_are_certain():
    logs = {f"runs/{run}": strace_logs(run) for run in RUN_NAMES}
    logs |= {f"realistic/{log.name.split('.')[0]}": [log] for log in RECORDINGS.glob("realistic/*.strace.gz")}
    results = []
    for run, paths in logs.items():
        report, real = check(*paths), real_outcomes(run)
        assert [transaction.authority.upgrade for transaction in report.transactions] == list(real)
        results += certain_and_right(run, report, real)
    assert len(results) == 116
    assert sum(results) / len(results) >= 0.93


def is_cancel(record):
    return not record.is_event and decode(record.data)[1].kind is Kind.Cancel_Message


@pytest.mark.parametrize("run", RUN_NAMES)
def test_no_lost_record_of_a_real_run_rules_out_the_truth(run):
    records, real = list(Capture(*strace_logs(run)).records()), real_outcomes(f"runs/{run}")
    for index in range(len(records))[-24:]:
        report = check_records(records[:index] + records[index + 1 :])
        assert not any(finding.severity is Severity.error for finding in report.findings), index
        for each in report.transactions:
            truth = Phase[real[each.authority.upgrade]["phase"]]
            # Without that Cancel, what is left is a whole recording of an upgrade that ended Failed.
            is_untellable = run == "cancel_crosses_recovery" and is_cancel(records[index])
            assert truth in each.possible_phases or each.is_unfinished or is_untellable, index
            assert truth not in (Phase.Failed, Phase.Rollback_Required) or not report.ok, index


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
        results += certain_and_right(run, check_records(seen), real_outcomes(f"runs/{run}"))
    assert sum(results) / len(results) > 0.75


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
    assert named - {"hazard.poisoned_slot"} <= {f"hazard.{hazard}"} <= named


def test_failure_text_is_kept_whole():
    real = real_outcomes("runs/failure_texts")
    for transaction in check(*strace_logs("failure_texts")).transactions[1:]:
        said = real[transaction.authority.upgrade]["failure"].encode("latin-1")
        assert (transaction.failure_bytes or transaction.failure.encode()) == said


def test_a_log_with_cut_strings_names_the_flags():
    with pytest.raises(DamagedCapture, match="-s 4096"):
        check(RUNS / "upgrade_promote-default.strace.gz")
