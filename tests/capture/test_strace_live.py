"""The strace reader against logs that the installed strace writes of mock peers."""

import re
import shlex
import subprocess

import pytest

from flyology_scapy.capture.events import Carried, Descriptor, Spawn, SpawnFailed
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.tap.wrapper import write_wrapper
from tests.capture.mock_peers import PROOF, READY, frame
from tests.capture.stories import PEERS, PREPARATION, PROMOTION, WHOLE_LIFE, outline, story
from tests.support import tool

SCRIPT = "upgrade\nsave\ndiscard\nupgrade\nshutdown\n"
DISCARDED = f"{PREPARATION} <Signal(9,Coordinator) >Closed"
LIVES = [WHOLE_LIFE, DISCARDED, WHOLE_LIFE]
RECORDINGS_FILTER = (
    "-e trace=execve,clone,clone3,socketpair,dup2,close,sendto,recvfrom,sendmsg,recvmsg,kill,waitid,wait4,"
    "exit_group"
)


def straced(folder, flags, style="send", agent=None, script=SCRIPT):
    """The records of a run. Without -o the log is stderr, with the program's own output mixed in."""
    (logs := folder / "logs").mkdir()
    command = [*PEERS, "coordinator", style, *(agent or [*PEERS, "agent", style])]
    with open(logs / "stderr" if "-o" not in flags else folder / "stderr", "wb") as output:
        strace = [tool("strace"), *flags.replace("-o", "-o logs/log").split(), *command]
        subprocess.run(strace, input=script.encode(), stdout=output, stderr=output, cwd=folder, timeout=120)
    return list(Capture(logs).records())


@pytest.mark.parametrize(
    ("flags", "style"),
    [
        ("-f -s 4096", "send"),
        ("-f -s 4096 -q -tt -y -T", "write"),
        (f"-f -s 4096 -qq -r {RECORDINGS_FILTER}", "bytewise"),
        ("-f -s 4096 -o -ttt -xx -y", "vector"),
        ("-f -s 4096 -o -t -r -x -yy -i -n -v -T --decode-pids=comm", "message"),
        ("-f -s 4096 -o -k -e trace=%process,%network,dup2,close", "send"),
        ("-f -o -e write=all", "vector"),
        ("-ff -s 4096 -o", "write"),
        ("-ff -s 4096 -o -tt -yy", "bytewise"),
        ("-ff -s 4096 -o -r", "send"),
    ],
)
def test_logs_as_people_take_them(tmp_path, flags, style):
    records = straced(tmp_path, flags, style)
    assert outline(records) == LIVES
    assert frame(READY, 1, 5, PROOF) in [record.data for record in records]
    assert len({record.channel >> 32 for record in records}) == 1
    assert (times := [record.time_ns for record in records]) == sorted(times)
    if "clone3" not in flags:
        assert {item.carried for *_, item in story(records) if isinstance(item, Descriptor)} == {
            Carried.Listener
        }


@pytest.mark.parametrize("style", ["send", "write"])
def test_only_the_coordinator_is_traced(tmp_path, style):
    assert outline(straced(tmp_path, "-s 4096", style)) == [life.removeprefix(">Spawn ") for life in LIVES]


def test_only_network_calls_are_traced(tmp_path):
    lives = [re.sub(">Spawn | >Closed", "", life).replace("Coordinator", "Unknown") for life in LIVES]
    assert outline(straced(tmp_path, "-f -s 4096 -e trace=%network")) == lives


@pytest.mark.parametrize("passing", ["exec", ""])
@pytest.mark.parametrize("flags", ["-f -s 4096 -o", f"-f -s 4096 -o -yy {RECORDINGS_FILTER}"])
def test_an_image_behind_a_script(tmp_path, flags, passing):
    (script := tmp_path / "start").write_text(f'#!/bin/sh\n{passing} {shlex.join(PEERS)} agent send "$@"\n')
    script.chmod(0o755)
    records = straced(tmp_path, flags, agent=[script])
    assert outline(records) == LIVES
    assert {item.executable for *_, item in story(records) if isinstance(item, Spawn)} == {bytes(script)}


@pytest.mark.parametrize("flags", ["-f -s 4096 -o", f"-f -s 4096 -o -yy {RECORDINGS_FILTER}"])
def test_an_image_behind_the_tap(tmp_path, flags):
    write_wrapper(tmp_path / "tapped", tmp_path / "tap.pcapng", [*PEERS, "agent", "send"])
    assert outline(straced(tmp_path, flags, agent=[tmp_path / "tapped"])) == LIVES


def test_a_missing_executable(tmp_path):
    rows = story(straced(tmp_path, "-f -s 4096 -o", agent=["./absent"]))
    assert rows == [(1, 0, SpawnFailed(17, 1, 1, b"./absent", b"ENOENT"))]


def test_the_coordinator_ends_before_its_image(tmp_path):
    records = straced(tmp_path, "-f -s 4096 -o", script="upgrade\nexit 3\n")
    assert outline(records) == [f"{PROMOTION} >Process_Ended <Exit(1)"]
