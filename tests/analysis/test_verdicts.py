"""Situations that no recording shows. Each outcome follows from the real coordinator's source."""

import pytest

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.wire import Compensation
from tests.analysis.story import (
    CANARY,
    DRAIN,
    GREET,
    PREPARE,
    PROMOTE,
    SERVING,
    UPGRADED,
    judged,
    story,
    summary,
)

SECOND = f"{SERVING}; spawn 2"
SLOW_ACK = f"{SECOND}; {CANARY}; Promote; wait 1; Ack; wait 0.5; on 1; {DRAIN}; on 2"
SLOW_DRAIN = f"{SECOND}; {PROMOTE}; on 1; Drain; wait 0.3; Drained"


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (f"{SECOND}; Hello; crash; close", "Cancelled|Failed"),
        (f"{SECOND}; {GREET}; close; crash", "Cancelled|Failed"),
        (f"{SECOND}; {GREET}; wait 1; close; exit 1", "Cancelled|Failed"),
        (f"{SECOND}; {GREET}; Failure no; unread 50; close; kill", "Cancelled|Failed"),
        (f"{SECOND}; kill", "Cancelled|Failed"),
        (f"{SERVING}; spawn 2 error=ENOENT", "Failed"),
        (f"{SECOND}; {PREPARE}; wait 1; crash; close", "Failed"),
        (f"{SECOND}; {PREPARE}; close; kill; on 1; {DRAIN}", "Cancelled"),
        (f"{SECOND}; {PREPARE}; wait 1; on 1; close; kill; on 2; close; kill", "Prepared"),
        (f"{SECOND}; {PREPARE}; Cancel; wait 1; close; kill", "Failed"),
        (f"{SECOND}; {PREPARE}; Cancel; Ack; wait 1; close; kill", "Cancelled"),
        (f"{SECOND}; {PREPARE}; Cancel; Ack; unread; close; kill", "Failed"),
        (
            f"{SECOND}; {PREPARE}; Start; Failure no; Cancel; Revoked; Drained; Compensation; exit 0; close",
            "Cancelled",
        ),
        (
            f"{SECOND}; {PREPARE}; Start; Revoked; Cancel; Drained; Compensation; Failure no; "
            "exit 0; unread 50; close",
            "Cancelled|Failed",
        ),
        (f"{SECOND}; {PREPARE}; Start; Revoked; wait 1; Failure stuck; close; kill", "Failed"),
        (
            f"{SECOND}; {PREPARE}; Start; Cancel; Revoked; wait 1; Failure stuck; Revoked; close; kill",
            "Failed",
        ),
        (f"{SECOND}; {CANARY}; Cancel; Revoked; Drained; crash; close", "Failed"),
        (f"{SECOND}; {CANARY}; Failure died; Promote; exit 1; close", "Rollback_Required"),
        (f"{SECOND}; {CANARY}; Failure died; Cancel; close; kill", "Failed"),
        (f"{SECOND}; {CANARY}; Failure died; Drain; close; kill", "Canary"),
        (f"{SECOND}; {CANARY}; Promote; crash; close", "Rollback_Required"),
        (f"{SECOND}; {CANARY}; Promote", "Promoting|Rollback_Required"),
        (f"{SECOND}; {CANARY}; Promote; wait 1; on 1; Drain; on 2; Ack", "Rollback_Required"),
        (f"{SECOND}; {CANARY}; Promote; wait 1; Ack; wait 1; Drain; close; kill", "Rollback_Required"),
        (f"{SLOW_ACK}; unread; Drain; close; kill", "Rollback_Required"),
        (f"{SLOW_ACK}; Drain; close; kill", "Completed|Rollback_Required"),
        (f"{SLOW_ACK}; {DRAIN}", "Completed"),
        (f"{SLOW_DRAIN}; exit 0; close; on 2; {DRAIN}", "Completed"),
        (f"{SLOW_DRAIN}; exit 0; wait 1; unread; close; on 2; close; kill", "Rollback_Required"),
        (f"{SLOW_DRAIN}; exit 0; close; on 2; close; kill", "Completed"),
        (f"{SLOW_DRAIN}; Drain; exit 0; close", "Rollback_Required"),
        (f"{SLOW_DRAIN}; wait 1; close; kill", "Rollback_Required"),
        (f"{SLOW_DRAIN}; on 2; crash; on 1; exit 0; close", "Completed|Rollback_Required"),
        (f"{SECOND}; {PROMOTE}; on 1; crash; close; on 2; close; kill", "Rollback_Required"),
        (f"{SECOND}; {GREET}; on 1; crash; on 2; wait 1; close; kill; on 1; close", "Cancelled|Failed"),
        (f"{UPGRADED}; spawn 3; {CANARY}; on 2; crash; close; on 3; close; kill", "Rollback_Required"),
        (
            f"{UPGRADED}; on 2; {DRAIN}; spawn 3 epoch=1; {GREET}; Failure no; close; kill",
            "Rollback_Required",
        ),
        (f"{UPGRADED}; on 2; {DRAIN}; spawn 3; {GREET}; Failure no; close; kill", "Failed"),
        (
            f"{UPGRADED}; on 2; wait 1; crash; close; spawn 3 epoch=1; {GREET}; Failure no; close",
            "Failed|Rollback_Required",
        ),
        (f"{UPGRADED}; on 2; wait 1; crash; close; spawn 3; {GREET}; Failure no; close", "Failed"),
        (f"{UPGRADED}; on 2; {DRAIN}; spawn 1; {GREET}; Failure no; close", "Failed"),
    ],
)
def test_the_last_transaction_ends(text, outcome):
    report = check_records(story(text))
    outcomes, _ = judged(text)
    assert outcomes[-1] == outcome
    assert set(outcomes[:-1]) == {"Completed"}
    assert [finding for finding in report.findings if finding.severity.name == "error"] == []
    last = report.transactions[-1]
    assert report.ok == (not last.troubled and not last.is_unfinished and "crash" not in text)
    assert (
        last.troubled or last.is_unfinished or not {"Failed", "Rollback_Required"} & set(outcome.split("|"))
    )


@pytest.mark.parametrize(
    ("steps", "compensation"),
    [
        (f"{PREPARE}; Start; crash; close", Compensation.Compensation_Pending),
        (f"{CANARY}; wait 1; crash; close", Compensation.Compensation_Pending),
        (f"{CANARY}; Promote; crash; close", Compensation.Not_Required),
        (f"{CANARY}; Cancel; Revoked; Drained; close; Compensation; kill", Compensation.Compensation_Pending),
        (f"{PREPARE}; Cancel; crash; close", Compensation.Not_Required),
    ],
)
def test_compensation(steps, compensation):
    assert check_records(story(f"spawn 1; {steps}")).transactions[0].compensation is compensation


STUCK = f"{SECOND}; {PROMOTE}; on 1; Drain; wait 1; on 2; crash; wait 1; close; spawn 3"


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        # The previous image outlives a failed promotion, and is still the active one.
        (
            f"{STUCK}; {CANARY}; on 1; Drained; exit 0; wait 1; unread; close; on 3; close; kill",
            "Rollback_Required " * 2,
        ),
        (f"{STUCK}; {PROMOTE}; on 1; Drain; wait 1; Drained; exit 0; close", "Rollback_Required Completed"),
        (f"{STUCK}; {PROMOTE}; on 1; Drain; wait 1; Drain; wait 1; close; kill", "Rollback_Required " * 2),
        # A command that is sent to an image just dead leaves no record.
        (f"{SECOND}; {CANARY}; crash; close; spawn 3; kill", "Failed|Rollback_Required Cancelled|Failed"),
        (f"{SECOND}; {CANARY}; crash; wait 0.1; close", "Failed"),
        (f"{SECOND}; {CANARY}; Promote poke=7:1; hangup; close; exit 1", "Failed|Rollback_Required"),
        # Frames that come twice, or not at all.
        (f"{SECOND}; {CANARY}; Ready seq=5; Promote; close; exit 1", "Rollback_Required"),
        (f"{SECOND}; {PROMOTE}; on 1; Drain; Drained; Drained seq=7; exit 0; unread; close", "Completed"),
        (f"{SECOND}; {CANARY}; Cancel; Revoked; Drained lost=1; Compensation; close; kill", "Failed"),
    ],
)
def test_the_later_transactions_end(text, outcomes):
    assert judged(text)[0] == ["Completed", *outcomes.split()]


def test_timings_end_before_the_terminal_phase():
    text = f"spawn 1; {PREPARE}; Start; Revoked; Drained; Compensation; Failure no; exit 0; close"
    assert check_records(story(text)).transactions[0].timings[-1][0].name == "Compensating"


def test_a_tap_cannot_tell_who_killed_an_image():
    killed = f"{CANARY}; wait 1; kill Unknown"
    assert judged(f"spawn 1; {killed}", Recorder.Tap) == (
        ["Canary|Failed|Rollback_Required"],
        ["upgrade.uncertain"],
    )
    # A coordinator that ends kills the active image too.
    assert judged(f"{SECOND}; {killed}", Recorder.Tap) == (["Completed", "Failed"], ["upgrade.failed"])


def test_a_tap_on_only_the_new_image_does_not_vouch_for_the_old_one():
    expected = ["Completed|Rollback_Required"], ["upgrade.uncertain"]
    assert judged(f"spawn 5; {PROMOTE}; wait 1; {DRAIN}", Recorder.Tap) == expected
    assert not check_records(story(f"spawn 5; {PROMOTE}", Recorder.Tap)).ok
    assert judged(f"spawn 5; {PROMOTE}") == (["Completed"], [])


def test_a_hole_that_hides_the_answer_leaves_the_outcome_open():
    text = f"spawn 1; {CANARY}; Cancel; Revoked; Drained; Compensation lost=1; hole Agent; close"
    assert judged(text, Recorder.Tcp) == (["Cancelled|Failed"], ["capture.hole", "upgrade.uncertain"])


def test_a_missing_frame_is_an_error_where_tcp_shows_that_nothing_was_lost():
    text = f"spawn 1; {PREPARE}; Start lost=1; Ready; Promote; Ack"
    assert judged(text, Recorder.Tcp)[1][0] == "order.unexpected"
    assert judged(text, Recorder.Strace)[1] == ["capture.hole"]


def test_the_task_whose_end_caused_a_failure_is_named():
    text = f"spawn 1; {PREPARE}; Start; task server; task worker; task worker raises=boom; Revoked; Drained"
    (transaction,) = check_records(story(f"{text}; Compensation; Failure no; exit 0; close")).transactions
    assert [entry.task.name for entry in transaction.tasks] == [b"server", b"worker"]
    assert [(entry.image, entry.task.message) for entry in transaction.blamed_tasks] == [(1, b"boom")]


def test_a_frame_that_an_image_outlived_does_not_fail_the_next_upgrade():
    odd = f"spawn 1; {GREET}; Capability_Ready; Adopted; Prepared; Start lost=1; Ready; Promote; Ack"
    outcomes, findings = judged(f"{odd}; spawn 2; {PROMOTE}; on 1; {DRAIN}", Recorder.Model)
    assert (outcomes, findings) == (["Completed", "Completed"], ["capture.hole"])


def test_a_tap_records_a_spawn_late_so_the_start_may_have_missed_a_death_just_before():
    text = f"{SECOND}; {PROMOTE}; on 1; Drain; Drained; exit 0; on 2; Failure died; exit 1; wait 0.04"
    outcomes, _ = judged(f"{text}; spawn 3; {PREPARE}; close; kill Unknown", Recorder.Tap)
    assert outcomes[-1] == "Prepared|Cancelled|Failed|Rollback_Required"


@pytest.mark.parametrize(
    ("recorder", "wait_s", "outcome"),
    [
        (Recorder.Tap, 0.3, "Completed|Rollback_Required"),
        (Recorder.Tcp, 0.3, "Completed|Rollback_Required"),
        (Recorder.Tap, 0, "Completed"),
        (Recorder.Strace, 0.3, "Completed"),
    ],
)
def test_only_strace_sees_that_a_slow_first_promotion_was_in_time(recorder, wait_s, outcome):
    text = f"spawn 1; {CANARY}; Promote; wait {wait_s}; Ack; wait 1; close; kill Unknown"
    assert judged(text, recorder)[0] == [outcome]


def test_a_promoted_image_that_is_let_go_before_the_previous_one_answers_shows_a_timeout():
    text = f"{SECOND}; {PROMOTE}; on 1; Drain; on 2; close; on 1; Drained; close"
    assert judged(text.replace("Drain; on", "Drain; wait 1; on"), Recorder.Tcp)[0] == [
        "Completed",
        "Rollback_Required",
    ]


def test_in_bare_frames_an_active_image_that_has_failed_may_be_gone():
    text = f"{SERVING}; Failure died; wait 1; spawn 2; {PROMOTE}; wait 1; Drain; Drained"
    assert judged(text, Recorder.Unknown) == (["Completed", "Completed"], ["active.died"])


@pytest.mark.parametrize(("wait_s", "outcome"), [(0.3, "Completed|Rollback_Required"), (0, "Completed")])
def test_a_tap_cannot_tell_who_killed_the_promoted_image_after_a_slow_drain(wait_s, outcome):
    text = f"{SECOND}; {PROMOTE}; on 1; Drain; wait {wait_s}; Drained; exit 0; wait 1; on 2; kill Unknown"
    assert judged(text, Recorder.Tap)[0] == ["Completed", outcome]


def test_a_log_with_no_closes_still_shows_that_the_coordinator_killed_the_promoted_image():
    text = (
        f"{SECOND}; {PROMOTE}; on 1; Drain; wait 1; Drained; exit 0; wait 1; on 2; kill; spawn 3; {PROMOTE}"
    )
    assert judged(text)[0] == ["Completed", "Rollback_Required", "Completed"]


def test_a_transaction_outlives_a_record_that_fits_nowhere():
    told = f"spawn 1; {GREET}; Capability_Ready; read; unsent; unsent Drain_Message; read End_Of_File; close"
    outcomes, rules = judged(told)
    assert (len(outcomes), rules[0]) == (1, "order.unexpected")


def test_bare_frames_do_not_vouch_for_a_canary_that_a_shutdown_never_drains():
    report = check_records(story(f"{SECOND}; {CANARY}; on 1; Drain; Drained", Recorder.Unknown))
    assert (summary(report)[0][-1], report.ok) == ("Canary|Failed", False)
