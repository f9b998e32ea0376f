"""The command, as a user runs it. Live agents are `flyshark agent` and the stand-in that replay writes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import flyology_scapy
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.events import Spawn, decode_event, encode_event
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.wire import Kind
from flyology_sim.replay.live.at_agent import replay_at_agent
from tests.support import CAPTURES, FLYSHARK, RECORDINGS, flyshark, strace_logs

AGENT = [*FLYSHARK, "agent"]


def real(name):
    return CAPTURES / "real" / f"{name}.pcapng"


def stand_in(tmp_path, name, *options):
    path = tmp_path / "stand in"
    assert flyshark("replay", "--as-agent", real(name), "--write-wrapper", path, *options).returncode == 0
    return str(path)


def phases(capture):
    return [(str(each.authority), each.phase.name) for each in flyology_scapy.check(capture).transactions]


def test_steps_a_capture_and_a_scenario(tmp_path):
    capture, scenario = tmp_path / "model.pcapng", tmp_path / "model.toml"
    done = flyshark("replay", real("cancel_does_not_drain"), "-w", capture, "--scenario", scenario)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Draining_Candidate -> Failed" in done.stdout and "server created (inferred)" in done.stdout
    tasks = json.loads(flyshark("check", "--json", capture).stdout)["transactions"][1]["tasks"]
    assert tasks and all(task["inferred"] for task in tasks)
    assert flyshark("simulate", scenario).returncode == 0


def test_a_divergence_names_its_packet():
    done = flyshark("replay", "-q", CAPTURES / "malformed" / "authority.mismatch.pcapng")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "DIVERGED at packet 3, image 1 (17/1/1)",
        "  capture: < Acknowledgment #1, as 17/2/1",
        "  model:   < Acknowledgment #1, as 17/1/1",
        "  authority.mismatch: the agent sent Acknowledgment as 17/2/1 on the channel of 17/1/1",
    ]


@pytest.mark.parametrize(
    "name", ["replay-sigsegv.strace.gz", "replay-attach-reinit.pcapng", "replay-exit-after-drain.strace.gz"]
)
def test_whatever_a_real_agent_or_operator_does_is_no_divergence(name, tmp_path):
    done = flyshark("replay", RECORDINGS / "faults" / name, "--scenario", tmp_path / "s.toml")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_lost_record_is_no_divergence_and_gets_both_readings(tmp_path):
    records = list(Capture(real("upgrade_promote")).records())
    write_capture(source := tmp_path / "in.pcapng", batched(records[:24] + records[25:]))
    done = flyshark("replay", source)
    assert done.returncode == 0 and "> Promote_Message #5 (assumed)" in done.stdout
    assert "packet 25: either the agent sent Acknowledgment" in done.stdout
    assert "or the capture lacks a command to image 2" in done.stdout


def test_a_scenario_says_when_it_cannot_reproduce_an_outcome(tmp_path):
    """The slot was poisoned before this upgrade."""
    capture = real("candidate_crashes_mid_operation")
    done = flyshark("replay", "-q", capture, "--upgrade", 3, "--scenario", tmp_path / "s.toml")
    assert done.returncode == 0 and "not reproduced: step" in done.stderr


def test_one_upgrade_keeps_its_packet_numbers():
    done = flyshark("replay", "--upgrade", 2, real("upgrade_promote"))
    assert done.returncode == 0
    assert " 27      2  frame   > Drain_Message #6\n" in done.stdout and "Hello #1 (assumed)" in done.stdout
    assert "17/2/2  image 1  Completed" in done.stdout and "17/1/1  image" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([real("initial_only"), "--speed", "2"], "--speed does not go with the simulator"),
        ([real("initial_only"), "--speed", "nan", "--", "true"], "a factor above 0"),
        ([real("initial_only"), "--authority", "1/0/1", "--", "true"], "three nonzero ids"),
        ([real("initial_only"), "--"], "Give AGENT"),
        ([real("initial_only"), "-w", real("initial_only")], "is also an input"),
        ([real("initial_only"), "--upgrade", "9"], "no transaction has upgrade id 9"),
        ([real("initial_only"), "--as-agent"], "have a coordinator start this command"),
        (strace_logs("upgrade_promote-default"), "strace cut this string short"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint):
    done = flyshark("replay", *arguments)
    assert done.returncode == 2 and complaint in done.stderr and done.stderr.count("\n") == 1


def test_a_live_agent_under_another_authority_and_nothing_is_left(tmp_path):
    trap = tmp_path / "named"
    trap.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    trap.chmod(0o755)
    records = [
        r._replace(data=encode_event(spawn._replace(executable=bytes(trap))))
        if r.is_event and isinstance(spawn := decode_event(r.data), Spawn)
        else r
        for r in Capture(real("upgrade_promote")).records()
    ]
    write_capture(source := tmp_path / "in.pcapng", batched(records))
    before, live = os.listdir("/dev/fd"), tmp_path / "live.pcapng"
    result = replay_at_agent(source, agent=AGENT, authority=Authority(3, 40, 50), output=live)
    assert (result.ok, result.matched, os.listdir("/dev/fd")) == (True, 14, before)
    assert phases(live) == [("3/40/50", "Completed"), ("3/41/51", "Completed")]
    assert not (tmp_path / "ran").exists()


def test_a_difference_is_shown_side_by_side():
    done = flyshark("replay", real("initial_only"), "--", *AGENT, "--fault", "promoted-raises")
    assert done.returncode == 1 and "DIVERGED at packet 13" in done.stdout
    assert "! < Failure_Message #6: promotion hook failed" in done.stdout


@pytest.mark.parametrize("run", ["ready_cancel_crossing", "token_readiness", "cancel_crosses_recovery"])
@pytest.mark.parametrize("speed", [10.0, float("inf")])
def test_ready_may_cross_cancel_either_way(run, speed):
    assert replay_at_agent(real(run), agent=AGENT, upgrade=2, speed=speed).ok


def test_failure_wording_is_not_compared(tmp_path):
    records = list(Capture(real("prepare_raises")).records())[13:21]
    write_capture(source := tmp_path / "in.pcapng", batched(records))
    assert replay_at_agent(source, agent=[*AGENT, "--fault", "prepare-raises"]).ok
    assert (
        decode(replay_at_agent(source, agent=AGENT).difference.rows[-1].live)[1].kind is Kind.Capability_Ready
    )


@pytest.mark.parametrize(
    "program",
    [
        "pass",
        "import time; time.sleep(99)",
        "import os\nwhile True: os.write(3, bytes(4096)); os.write(1, b'x')",
    ],
)
def test_an_exit_a_hang_and_a_flood_are_differences(program):
    result = replay_at_agent(real("initial_only"), agent=[sys.executable, "-c", program], patience_s=0.2)
    assert result.difference.packet.number in (2, 3)
    pid = next(item.pid for *_, item in result.journal.entries if isinstance(item, Spawn))
    with pytest.raises(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


def test_ctrl_c_ends_the_agent_and_keeps_the_recording(tmp_path):
    program = (
        f"import os, time; os.read(3, 48); os.mkdir({str(tmp_path)!r} + '/%d' % os.getpid()); time.sleep(99)"
    )
    arguments = ["replay", real("initial_only"), "-w", tmp_path / "live", "--timeout", 90]
    command = [*FLYSHARK, *map(str, arguments), "--", sys.executable, "-c", program]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not (started := os.listdir(tmp_path)) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(started[0]), 0)
    assert flyology_scapy.check(tmp_path / "live").totals.frames == 1


@pytest.mark.parametrize(
    "run", ["promoted_raises_rollback", "candidate_crashes_mid_operation", "active_dies"]
)
def test_the_two_sides_of_a_capture_agree(tmp_path, run):
    assert replay_at_agent(real(run), agent=[stand_in(tmp_path, run)]).ok


def test_a_stand_in_fails_a_live_coordinators_upgrade_as_recorded(tmp_path):
    image = stand_in(tmp_path, "prepare_raises", "-w", tmp_path / "live.pcapng")
    scenario = tmp_path / "s.toml"
    scenario.write_text(
        'coordinator = 5\nsteps = [{ do = "start_initial", epoch = 77 },'
        ' { do = "start_upgrade" }, { do = "shutdown" }]'
    )
    assert "slow preparation failed" in flyshark("run", scenario, "--", image).stdout
    first, second = flyology_scapy.check(tmp_path / "live.pcapng").transactions
    assert (str(first.authority), first.phase.name) == ("5/1/1", "Completed")
    assert second.has_failed and second.failure == "slow preparation failed"


def test_a_stand_in_tells_where_the_coordinator_differs(tmp_path):
    image = stand_in(tmp_path, "upgrade_promote", "--upgrade", 2)
    difference = replay_at_agent(real("cancel_prepared"), agent=[image], upgrade=2).difference
    assert b"DIVERGED at packet 23" in difference.stderr and b"! > Cancel_Message #4" in difference.stderr
