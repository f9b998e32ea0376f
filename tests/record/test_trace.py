"""`flyshark trace`, on mock peers."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from flyology_scapy.capture import tracing as ways_in
from flyology_scapy.errors import FlysharkError
from flyology_scapy.record import running
from tests.capture.stories import (
    PEERS,
    PROMOTION,
    WHOLE_LIFE,
    eventually,
    is_alive,
    outline,
    read_capture,
    story,
)
from tests.support import FLYSHARK, flyshark, tool

COORDINATOR = [*PEERS, "coordinator", "send", *PEERS, "agent", "send"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    tool("strace")
    monkeypatch.chdir(tmp_path)


def start(*command, **options):
    return subprocess.Popen(list(map(str, command)), start_new_session=True, **PIPES, **options)


def do(coordinator, operation):
    print(operation, file=coordinator.stdin, flush=True)
    assert coordinator.stdout.readline() == f"{operation} done\n"


def is_traced(pid):
    return "TracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text()


def test_a_whole_run_with_the_programs_own_streams_and_status():
    done = flyshark(
        "trace", "-w", "out", "--", *COORDINATOR, input="upgrade\nsave\nupgrade\nshutdown\nexit 7\n"
    )
    assert (done.returncode, done.stdout) == (7, "upgrade done\nsave done\nupgrade done\nshutdown done\n")
    assert done.stderr == '{"op": "no newline"}' * 4 + "flyshark: out: 34 packets\n"
    assert outline(read_capture("out")) == [WHOLE_LIFE, WHOLE_LIFE]
    assert b"secret" not in Path("out").read_bytes()
    assert sorted(os.listdir()) == ["frames.bin", "out"]


def test_the_program_inherits_nothing_of_ours():
    script = [
        "/bin/sh",
        "-c",
        "ls /proc/$$/fd; grep -a Sig[IB] /proc/self/status; cat /proc/$$/environ; kill $$",
    ]
    bare = subprocess.run(script, env={"A": "b"}, capture_output=True, text=True)
    traced = flyshark("trace", "-w", "out", "--", *script, env={"A": "b", "PATH": os.environ["PATH"]})
    assert traced.stdout == f"{bare.stdout}PATH={os.environ['PATH']}\0"
    assert traced.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_program_outlives_the_recording(ending):
    with start(*FLYSHARK, "trace", "-w", "out", "--", *COORDINATOR) as tracing:
        do(tracing, "upgrade")
        eventually(lambda: outline(read_capture("out")) == [PROMOTION])
        tracing.send_signal(ending)
        assert tracing.wait() == (130 if ending == signal.SIGINT else -9)
        do(tracing, "upgrade")
        do(tracing, "shutdown")
    assert outline(read_capture("out")) == [PROMOTION]


def test_a_full_disk_costs_only_the_recording():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = flyshark(
        "trace", "-w", "out", "--", *COORDINATOR, input="upgrade\nupgrade\nshutdown\n", preexec_fn=limit
    )
    assert (done.returncode, done.stdout.count("done")) == (2, 3)
    assert "out: cannot write: No space left on device; the program runs on unrecorded" in done.stderr
    assert PROMOTION.startswith(*outline(read_capture("out")))


@pytest.mark.parametrize("tapped", [False, True])
def test_attach_and_detach(tapped):
    agent = [*PEERS, "agent", "send"]
    if tapped:
        flyshark("tap", "-w", "tap.pcapng", "--write-wrapper", "tapped", "--", *agent)
    with start(*PEERS, "coordinator", "send", *(["./tapped"] if tapped else agent)) as coordinator:
        do(coordinator, "upgrade")
        with start(*FLYSHARK, "trace", "-w", "out", "-p", coordinator.pid) as tracing:
            if "cannot trace" in (line := tracing.stderr.readline()):
                pytest.skip(line)
            do(coordinator, "upgrade")
            os.killpg(tracing.pid, signal.SIGINT)
            assert tracing.wait() == 0
        assert is_alive(coordinator.pid) and not is_traced(coordinator.pid)
        do(coordinator, "shutdown")
    assert outline(read_capture("out")) == ["<Running >Drain <Drained <Exit(0) >Closed", PROMOTION]


def test_every_running_image_is_announced_at_once_and_its_close_needs_no_frame():
    with start(*COORDINATOR) as coordinator:
        do(coordinator, "upgrade")
        do(coordinator, "prepare")
        with start(*FLYSHARK, "trace", "-w", "out", "-p", coordinator.pid) as tracing:
            if "cannot trace" in (line := tracing.stderr.readline()):
                pytest.skip(line)
            eventually(lambda: outline(read_capture("out")) == ["<Running", "<Running"])
            do(coordinator, "abandon")
            os.killpg(tracing.pid, signal.SIGINT)
        do(coordinator, "shutdown")
    records = read_capture("out")
    assert [item.upgrade for *_, item in story(records[:2])] == [1, 2]
    assert outline(records) == ["<Running", "<Running <Signal(9,Coordinator) >Closed"]
    assert (times := [record.time_ns for record in records]) == sorted(times) and times[0]


@pytest.mark.parametrize("is_found", [True, False])
def test_an_image_that_starts_while_strace_attaches_has_a_channel_of_its_own(monkeypatch, is_found):
    def list_and_then_prepare(pid):
        listed = running.running_images(pid)
        do(coordinator, "prepare")
        return listed

    def operate():
        print("promote\nshutdown", file=coordinator.stdin, flush=True)
        coordinator.stdin.close()

    monkeypatch.setattr(ways_in, "running_images", list_and_then_prepare)
    if not is_found:
        monkeypatch.setattr("flyology_scapy.record.strace.missed_images", lambda _: [])
    with start(*COORDINATOR) as coordinator:
        do(coordinator, "upgrade")
        try:
            ways_in.trace_process(coordinator.pid, "out", lambda _: operate())
        except FlysharkError as refusal:
            pytest.skip(str(refusal))
    first, second = outline(read_capture("out"))
    assert first == "<Running >Drain <Drained <Exit(0) >Closed"
    promotion = ">Start_Canary <Ready >Promote <Acknowledgment >Drain <Drained"
    assert second == (f"<Running {promotion} <Exit(0) >Closed" if is_found else f"{promotion} >Closed")


def test_images_that_outlive_their_coordinator_are_let_go():
    Path("stays").write_text('#!/bin/sh\necho $$ >pid\nexec >&- 2>&-\n"$@"\nexec sleep 60\n')
    Path("stays").chmod(0o755)
    done = flyshark("trace", "-w", "out", *COORDINATOR[:5], "./stays", *COORDINATOR[5:], input="upgrade\n")
    pid = int(Path("pid").read_text())
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("strace", "program", "complaint"),
    [
        (None, "./starts", "strace is not installed; `flyshark tap`"),
        ("echo 'strace: Operation not permitted' >&2; exit 1", "./starts", "not permitted); `flyshark tap`"),
        ("real", "./absent", "./absent: no such executable"),
        ("real", "./text", "./text: cannot run: Exec format error"),
    ],
)
def test_an_earlier_capture_survives_a_failed_start(strace, program, complaint):
    scripts = {"starts": "#!/bin/sh\necho started\n", "text": "words\n", "out": "earlier"}
    for name, text in (scripts | ({"strace": f"#!/bin/sh\n{strace}\n"} if strace else {})).items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    done = flyshark(
        "trace", "-w", "out", program, env={"PATH": os.environ["PATH"] if strace == "real" else "."}
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in done.stderr
    assert Path("out").read_text() == "earlier"


def test_ctrl_c_at_a_terminal_is_the_programs_and_its_end_is_recorded():
    keyboard, terminal = os.openpty()
    script = 'trap "echo upgrade | $0; exit 9" INT; echo ready; read line'
    command = [tool("setsid", "util-linux"), "-c", *FLYSHARK, "trace", "-w", "out", "sh", "-c", script]
    with subprocess.Popen([*command, " ".join(COORDINATOR)], **PIPES | {"stdin": terminal}) as tracing:
        assert tracing.stdout.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        assert tracing.wait() == 9
    os.close(keyboard)
    os.close(terminal)
    assert outline(read_capture("out"))[0].startswith(PROMOTION)
