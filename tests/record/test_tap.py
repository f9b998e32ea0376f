"""`flyshark tap`: the test is the coordinator, and the agents are mocks."""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from flyology_scapy.capture.events import Carried, Descriptor, SpawnFailed
from flyology_scapy.capture.tap.wrapper import write_wrapper
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import Kind
from tests.capture.mock_peers import ACKNOWLEDGMENT, DRAINED, HELLO, PROMOTE, frame, spawn
from tests.capture.stories import (
    PEERS,
    PREPARATION,
    WHOLE_LIFE,
    eventually,
    is_alive,
    outline,
    read_capture,
    story,
)
from tests.support import FLYSHARK, ROOT, flyshark, tool

AGENT = [*PEERS, "agent", "send"]
PRELUDE = (
    "import os, signal, socket, sys; control, capability = socket.socket(fileno=3), socket.socket(fileno=4)\n"
)
ECHO = "while data := control.recv(9999): control.sendall(data)\nos._exit(0)"
HELLO_FRAME = frame(HELLO, 1, 1)
FAILURE_FRAME = frame(Kind.Failure_Message, 1, 1, b"no")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tapped(code, *faults, **options):
    """Start a few lines of Python as an image, behind a wrapper."""
    write_wrapper("tapped", "out", [sys.executable, "-ISc", PRELUDE + code], faults)
    errors = (os.POSIX_SPAWN_OPEN, 2, "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    pid, control, capability = spawn([Path("tapped").resolve()], 1, file_actions=[errors], **options)
    for lane in (control, capability):
        lane.settimeout(60)
    return pid, control, capability


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def receive(lane, size):
    data = b""
    while len(data) < size and (part := lane.recv(size - len(data))):
        data += part
    return data


def coordinate(image, script, **options):
    command = [*PEERS, "coordinator", "send", *map(str, image)]
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120, **options)
    assert done.stdout.count("done") == script.count("\n"), done.stderr
    return done


@pytest.mark.parametrize("wrapper", [False, True])
def test_successive_images_make_one_capture(tmp_path, wrapper):
    (folder := tmp_path / "dé jà 'vu'").mkdir()
    image = [*FLYSHARK, "tap", "-w", folder / "out", "--", *AGENT]
    if wrapper:
        assert flyshark("tap", "-w", "out", "--write-wrapper", "w", "--", *AGENT, cwd=folder).returncode == 0
        image = [folder / "w"]
    coordinate(image, "upgrade\ndiscard\nupgrade\nshutdown\n", cwd="/")
    life = WHOLE_LIFE.removesuffix(" >Closed")
    eventually(
        lambda: outline(read_capture(folder / "out")) == [life, f"{PREPARATION} <Signal(9,Unknown)", life]
    )
    records = read_capture(folder / "out")
    assert len({record.channel >> 32 for record in records}) == 1
    assert Descriptor(1, Carried.Listener) in [item for *_, item in story(records)]
    shown = subprocess.run([tool("tshark"), "-r", folder / "out"], capture_output=True, text=True, check=True)
    assert len(shown.stdout.splitlines()) == len(records)


def test_a_wrapper_that_the_first_release_wrote():
    start = "import sys; sys.path.append(sys.argv[1]); "
    start += "from flyology_scapy.capture.tap.wrapped import main; main()"
    command = [sys.executable, "-I", "-S", "-c", start, str(ROOT), "out", "split:Hello", "--", *AGENT]
    module = shlex.quote(str(ROOT / "flyology_scapy/capture/tap/wrapped.py"))
    Path("old").write_text(f'#!/bin/sh\n[ -f {module} ] && exec {shlex.join(command)} "$@"\n')
    Path("old").chmod(0o755)
    coordinate(["./old"], "upgrade\nshutdown\n")
    assert outline(read_capture("out")) == [WHOLE_LIFE.removesuffix(" >Closed")]


def test_a_wrapper_under_a_long_path_with_spaces(tmp_path, monkeypatch):
    (folder := tmp_path / ("é " * 60) / ("x" * 200)).mkdir(parents=True)
    (folder / "python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    write_wrapper(folder / "w", "out", AGENT)
    coordinate([folder / "w"], "upgrade\nshutdown\n")
    assert outline(read_capture("out")) == [WHOLE_LIFE.removesuffix(" >Closed")]
    (folder / "python").unlink()
    assert "running the agent unrecorded" in coordinate([folder / "w"], "upgrade\nshutdown\n").stderr


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        ({}, {"setsigdef": (signal.SIGPIPE, signal.SIGXFSZ)}),
        (
            {"a.b": "1\n\xff", "IFS": "x", "PWD": "/no", "PYTHONHOME": "/no"},
            {"setsigmask": (signal.SIGUSR1,)},
        ),
    ],
)
def test_the_agent_inherits_what_the_tap_was_given(environment, options):
    def inherited(image):
        output = (os.POSIX_SPAWN_OPEN, 1, "seen", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        pid, *_lanes = spawn(
            image, 1, environment, file_actions=[output, (os.POSIX_SPAWN_DUP2, 1, 7)], **options
        )
        assert status(pid) == 2 and Path("seen").read_bytes()
        return Path("seen").read_bytes()

    # After `--` the authority flags are mere names of files, which are missing.
    for agent in (
        [tool("grep"), "-shE", "^Sig(Ign|Blk)", "--", "/proc/self/status"],
        [tool("grep"), "-sah", "", "--", "/proc/self/environ", "/proc/self/comm"],
        [tool("ls"), "--", "/proc/self/fd"],
    ):
        write_wrapper("tapped", "out", agent)
        assert inherited([Path("tapped").resolve()]) == inherited(agent)


def test_the_wrapper_imports_nothing_heavy():
    code = "import sys, flyology_scapy.capture.tap.wrapped; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"click", "numpy", "scapy", "dataclasses", "subprocess"} & set(modules.split())


def test_a_flood_of_garbage_meets_backpressure_and_arrives_whole():
    pid, control, _capability = tapped(ECHO)
    flood, sent = os.urandom(3 << 20), 0
    while select.select([], [control], [], 1)[1]:
        sent += control.send(flood[sent : sent + 4096])
    assert sent < len(flood)
    sender = threading.Thread(
        target=lambda: (control.sendall(flood[sent:]), control.shutdown(socket.SHUT_WR))
    )
    sender.start()
    assert receive(control, len(flood) + 1) == flood
    sender.join()
    assert status(pid) == 0
    for side in (0, 1):
        assert b"".join(r.data for r in read_capture("out") if r.sender == side and not r.is_event) == flood


def test_half_closes_and_closes_pass_through():
    pid, control, capability = tapped(
        "assert not control.recv(1); control.send(b'late'); control.close(); capability.recv(1); os._exit(5)"
    )
    control.shutdown(socket.SHUT_WR)
    assert receive(control, 5) == b"late"
    assert is_alive(pid)
    capability.close()
    assert status(pid) == 5
    assert outline(read_capture("out")) == [">Spawn >Half_Closed <Need_More_Data <Closed <Exit(5)"]


def test_after_the_coordinator_closes_the_agents_sends_fail():
    pid, control, _capability = tapped(
        "assert not control.recv(1)\ntry: control.send(b'x')\nexcept BrokenPipeError: os._exit(3)"
    )
    control.close()
    assert status(pid) == 3
    assert outline(read_capture("out")) == [">Spawn >Closed <Exit(3)"]


def test_descriptors_cross_both_lanes_and_the_tap_keeps_none():
    pid, control, capability = tapped(
        "while (got := socket.recv_fds(capability, 9, 9))[0]:\n"
        "    socket.send_fds(control, [got[0]], got[1]); [os.close(fd) for fd in got[1]]\nos._exit(0)"
    )
    read_end, write_end = os.pipe()
    with socket.socket() as idle, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        for marker, fds in (
            (b"\0", [write_end] * 2),
            (b"G", [idle.fileno()]),
            (b"F", [datagrams.fileno()]),
            (b"F", []),
        ):
            socket.send_fds(capability, [marker], fds) if fds else capability.send(marker)
            data, returned, *_ = socket.recv_fds(control, 9, 9)
            assert (data, [os.fstat(fd).st_ino for fd in returned]) == (
                marker,
                [os.fstat(fd).st_ino for fd in fds],
            )
            for fd in returned:
                os.close(fd)
    os.close(write_end)
    assert select.select([read_end], [], [], 60)[0]  # no copy of the other end is left
    os.close(read_end)
    capability.close()
    assert status(pid) == 0
    assert [item for *_, item in story(read_capture("out")) if isinstance(item, Descriptor)] == [
        Descriptor(2, Carried.Not_A_Socket, b"\0"),
        Descriptor(1, Carried.Not_Listening, b"G"),
        Descriptor(1, Carried.Not_A_Stream),
        Descriptor(0),
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGPIPE, signal.SIGINT, signal.SIGABRT])
def test_last_words_and_death_by_signal(number):
    pid, control, _capability = tapped(
        f"control.send({frame(ACKNOWLEDGMENT, 1, 1) * 50!r})\n"
        f"for each in (signal.SIGPIPE, signal.SIGINT): signal.signal(each, signal.SIG_DFL)\n"
        f"os.kill(os.getpid(), {int(number)})"
    )
    assert status(pid) == -number
    assert receive(control, 9999) == frame(ACKNOWLEDGMENT, 1, 1) * 50
    assert outline(read_capture("out")) == [f">Spawn{' <Acknowledgment' * 50} <Signal({number},Other)"]


def with_reads():
    return outline(read_capture("out"), reads=True)[0].removeprefix(">Spawn ")


@pytest.mark.parametrize(("reply", "name"), [(FAILURE_FRAME, "Failure"), (frame(DRAINED, 1, 7), "Drained")])
def test_a_doubtful_reply_is_soon_seen_to_be_read(reply, name):
    pid, control, _capability = tapped(
        f"import time; control.recv(48); time.sleep(0.03)\n"
        f"control.send({reply!r}); control.recv(1); os._exit(0)"
    )
    control.send(HELLO_FRAME)
    assert receive(control, len(reply)) == reply
    eventually(lambda: with_reads() == f">Hello <{name} >Last_Frame")
    control.close()
    assert status(pid) == 0


@pytest.mark.parametrize(("unread", "expected"), [(0, "<Failure >Last_Frame <"), (1, "<Failure <")])
def test_a_late_read_is_seen_before_the_exit(unread, expected):
    pid, control, _capability = tapped(f"control.send({FAILURE_FRAME!r}); signal.pause()")
    control.recv(1, socket.MSG_PEEK)
    time.sleep(0.2)
    receive(control, len(FAILURE_FRAME) - unread)
    os.kill(pid, signal.SIGTERM)
    assert status(pid) == -signal.SIGTERM
    assert with_reads() == f"{expected}Signal(15,Other)"


def test_a_close_is_not_taken_for_a_read():
    pid, control, _capability = tapped(f"control.send({FAILURE_FRAME!r}); control.recv(1); os._exit(0)")
    control.recv(1, socket.MSG_PEEK)
    control.close()
    assert status(pid) == 0
    assert with_reads() == "<Failure >Closed <Exit(0)"


def test_signals_are_forwarded():
    pid, control, _capability = tapped(
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(42)); control.send(b'.'); control.recv(1)"
    )
    control.recv(1)
    os.kill(pid, signal.SIGTERM)
    assert status(pid) == 42


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_tap_loses_nothing_and_leaves_nothing(kill):
    pid, control, _capability = tapped("control.send(b'%9d' % os.getpid()); signal.pause()")
    agent = int(receive(control, 9))
    children = [
        int(each) for each in subprocess.check_output([tool("pgrep", "procps"), "-P", str(pid)]).split()
    ]
    (watcher,) = set(children) - {agent}
    eventually(lambda: len(os.listdir(f"/proc/{watcher}/fd")) == 2)
    kill(pid, signal.SIGKILL)
    assert status(pid) == -9
    eventually(lambda: not any(map(is_alive, children)))
    assert outline(read_capture("out")) == [">Spawn <Need_More_Data <Signal(9,Unknown)"]


def test_concurrent_taps_make_one_valid_file():
    write_wrapper("tapped", "out", [sys.executable, "-ISc", PRELUDE + ECHO])
    images = [spawn([Path("tapped").resolve()], upgrade) for upgrade in range(1, 7)]
    for _, control, _ in images:
        control.sendall(HELLO_FRAME * 300)
        control.shutdown(socket.SHUT_WR)
    assert [status(pid) for pid, *_ in images] == [0] * 6
    assert [line.count("Hello") for line in outline(read_capture("out"))] == [600] * 6


def test_a_full_disk_costs_only_the_recording():
    write_wrapper("tapped", "out", AGENT)
    done = coordinate(
        [tool("prlimit", "util-linux"), "--fsize=1000", "./tapped"], "upgrade\nupgrade\nshutdown\n"
    )
    assert done.stderr.count("out: cannot record: No space left on device; the agent runs on\n") == 2
    assert outline(read_capture("out"))[0].startswith(">Spawn >Hello <Acknowledgment >Provision")


def test_a_block_that_was_left_half_written_is_dropped():
    write_wrapper("tapped", "out", AGENT)
    coordinate(["./tapped"], "upgrade\nshutdown\n")
    os.truncate("out", os.path.getsize("out") - 10)
    coordinate(["./tapped"], "upgrade\nshutdown\n")
    assert [line.split()[-1] for line in outline(read_capture("out"))] == ["<Drained", "<Exit(0)"]


def test_another_file_is_never_touched():
    write_wrapper("tapped", "out", AGENT)
    Path("out").write_text("my notes")
    assert "not a capture that flyshark wrote" in coordinate(["./tapped"], "upgrade\nshutdown\n").stderr
    with pytest.raises(FlysharkError, match="out: not a capture that flyshark wrote"):
        write_wrapper("tapped", "out", AGENT)
    with pytest.raises(FlysharkError, match="tapped: is also an input"):
        write_wrapper("tapped", "other", ["./tapped"])
    assert Path("out").read_text() == "my notes"


def test_an_agent_that_cannot_run():
    pid, *_lanes = spawn([*FLYSHARK, "tap", "-w", "out", "--", "./absent"], 1)
    assert status(pid) == 127
    assert story(read_capture("out")) == [(1, 0, SpawnFailed(17, 1, 1, b"./absent", b"ENOENT"))]


@pytest.mark.parametrize(
    ("fault", "delivered"),
    [
        ("drop:Hello", b""),
        ("repeat:hello", HELLO_FRAME * 2),
        ("corrupt:Hello,offset=1,mask=0x20", b"Fl" + HELLO_FRAME[2:]),
        ("delay:Hello,seconds=0.05", HELLO_FRAME),
        ("split:Hello,offset=9", HELLO_FRAME),
        ("cut:Hello,offset=9", HELLO_FRAME[:9]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_change_what_the_receiver_gets(fault, delivered):
    code = "open('got', 'wb').write(control.makefile('rb').read()); os._exit(0)"
    pid, control, _capability = tapped(code, fault)
    control.sendall(HELLO_FRAME + frame(PROMOTE, 1, 2))
    control.shutdown(socket.SHUT_WR)
    assert status(pid) == 0
    expected = delivered + (b"" if fault.startswith("cut") else frame(PROMOTE, 1, 2))
    assert Path("got").read_bytes() == expected
    assert b"".join(record.data for record in read_capture("out") if not record.is_event) == expected
    assert Path("stderr").read_text() == f"flyshark tap: fault applied: {fault.partition(':')[0]} Hello\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--fault", "bend:Hello"], "start with one of delay, split"),
        (["--fault", "drop:Hi"], "the kind must be one of Hello"),
        (["--fault", "delay:Ready,seconds=nan"], "seconds must be a number from 0 to 3600"),
        (["--fault", "cut:Ready,at=3"], "'at' is not one of occurrence"),
        ([], "have a coordinator start this command"),
    ],
)
def test_mistakes_get_one_line(arguments, complaint):
    done = flyshark("tap", "-w", "out", *arguments, "--", "true")
    assert (done.returncode, done.stderr.count("\n"), os.listdir()) == (2, 1, [])
    assert complaint in done.stderr
