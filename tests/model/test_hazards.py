"""Each hazard of the real coordinator is a labelled step, on the path through a run that shows it."""

import pytest

from flyology_scapy.capture.records import Recorder
from flyology_scapy.capture.source import Capture
from flyology_scapy.model.steps import Label
from flyology_sim.replay import replay_records
from flyology_sim.replay.modelled.timeline import Remark
from tests.analysis.story import CANARY, DRAIN, PREPARE, PROMOTE, SERVING, UPGRADED, story
from tests.support import RECORDINGS, strace_logs

FAULTS = RECORDINGS / "faults"


def hazards_in(records):
    items = (moment.item for moment in replay_records(list(records)).moments())
    return {item.label for item in items if isinstance(item, Remark) and item.is_hazard}


@pytest.mark.parametrize(
    ("paths", "hazard"),
    [
        (strace_logs("candidate_crashes_mid_operation"), Label.Started_In_Poison),
        (strace_logs("previous_fails_to_drain"), Label.Rollback_Starved),
        (strace_logs("previous_raises_while_draining"), Label.Promoted_Killed),
        (strace_logs("active_dies_during_canary"), Label.Canary_Uncompensated),
        (strace_logs("shutdown_canary"), Label.Canary_Uncompensated),
        (strace_logs("readiness_deadline_coordinator"), Label.Cancel_Without_Time),
        ([FAULTS / "hazard-wedged.strace.gz"], Label.Wedged),
        ([FAULTS / "active-gives-up-then-rollback.strace.gz"], Label.Failure_Unnoticed),
        ([FAULTS / "tap-coordinator-crash.pcapng"], Label.Orphaned),
    ],
)
def test_a_real_run_takes_the_step(paths, hazard):
    assert hazard in hazards_in(Capture(*paths).records())


@pytest.mark.parametrize(
    ("told", "hazard"),
    [
        (
            f"{SERVING}; spawn 2; {CANARY}; crash; close; spawn 3; {PROMOTE}; on 1; {DRAIN}",
            Label.Failure_Erased,
        ),
        (f"{UPGRADED}; spawn 3; {PREPARE}; Cancel; Ack; exit 0; close", Label.Rollback_Lost),
    ],
)
def test_a_story_takes_the_step(told, hazard):
    assert hazard in hazards_in(story(told, Recorder.Trace))


def test_a_healthy_run_takes_none():
    assert hazards_in(Capture(*strace_logs("upgrade_promote")).records()) == set()
