"""When a log gives Read and Send_Failed events."""

import io
from functools import partial

import pytest

from flyology_scapy.capture.strace import read_logs
from flyology_scapy.protocol.wire import Kind
from tests.capture.mock_peers import frame
from tests.capture.stories import outline
from tests.capture.strace_text import SPAWN, moved

EPIPE, RESET = "-1 EPIPE (Broken pipe)", "-1 ECONNRESET (Connection reset by peer)"
CLOSE = "1 close(5) = 0\n"
ACK, READY = frame(Kind.Acknowledgment, 1, 6), frame(Kind.Ready_Message, 1, 5)
FAILURE, DRAINED = frame(Kind.Failure_Message, 1, 6, b"no"), frame(Kind.Drained_Message, 1, 7)
HANDOFF = (
    '1 sendmsg(9, {msg_iov=[{iov_base="F", iov_len=1}], msg_control=[{cmsg_len=20, '
    f"cmsg_level=SOL_SOCKET, cmsg_type=SCM_RIGHTS, cmsg_data=[4]}}]}}, MSG_NOSIGNAL) = {EPIPE}\n"
)


def command(kind, result=None):
    return moved("1 sendto(5", frame(kind, 1, 5), result)


def sent(data):
    return moved("2 sendto(3", data)


def got(data):
    return moved("1 recvfrom(5", data)


def read(*steps, start=SPAWN):
    """A number is a pause in milliseconds."""
    lines, now_ms = [], 1
    for step in (start, *steps):
        if isinstance(step, int):
            now_ms += step
        else:
            lines += (line.replace(" ", f" 1700000000.{now_ms:03} ", 1) for line in step.splitlines(True))
    return list(read_logs([("log", partial(io.BytesIO, "".join(lines).encode()))]))


def told(*steps, **options):
    (line,) = outline(read(*steps, **options), reads=True)
    return line.removeprefix(">Spawn ") if not options else line


@pytest.mark.parametrize(
    ("reply", "pause_ms", "has_read"),
    [
        (FAILURE, 0, True),
        (ACK, 19, False),
        (ACK, 20, True),
        (DRAINED, 20, True),
        (frame(Kind.Compensation_Message, 1, 8, b"\3"), 20, True),
        (frame(Kind.Acknowledgment, 1, 1), 20, False),
        (READY, 20, False),
    ],
    ids=range(7),
)
def test_a_read_has_an_event_only_where_it_settles_a_doubt(reply, pause_ms, has_read):
    for sending in (sent(reply), ""):
        line = told(100, command(Kind.Promote_Message), sending, pause_ms, got(reply))
        assert line.endswith(">Last_Frame") is has_read


def test_only_the_read_that_empties_the_lane_counts():
    assert told(sent(FAILURE), got(FAILURE[:48])) == "<Failure"
    assert (
        told(sent(FAILURE), sent(FAILURE[:9]), got(FAILURE + FAILURE[:9]), CLOSE) == "<Failure >Closed <Hole"
    )
    assert told(sent(FAILURE), got(FAILURE).replace(") =", ", MSG_PEEK) =")) == "<Failure"
    assert told(sent(ACK), sent(FAILURE), got(ACK), got(FAILURE)) == "<Acknowledgment <Failure >Last_Frame"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((got(READY),), ">Last_Frame >Closed"),
        ((got(READY), "2 +++ exited with 1 +++\n"), "<Exit(1) >Last_Frame >Closed"),
        ((got(READY), "2 +++ exited with 0 +++\n"), "<Exit(0) >Closed"),
        ((got(READY), command(Kind.Promote_Message)), ">Promote >Closed"),
        ((got(READY), sent(FAILURE), got(FAILURE)), "<Failure >Last_Frame >Closed"),
        ((got(READY), sent(FAILURE)), "<Failure >Unread >Closed"),
        ((), ">Closed"),  # the log shows no reads
    ],
)
def test_before_a_close(steps, expected):
    assert told(sent(READY), *steps, CLOSE) == f"<Ready {expected}"


@pytest.mark.parametrize("result", ["0", RESET])
def test_the_end_of_file_comes_once_and_after_half_a_frame(result):
    end = f'1 recvfrom(5, "", 48) = {result}\n'
    assert told(sent(ACK[:9]), got(ACK[:9]), end, end, CLOSE) == "<Need_More_Data >End_Of_File >Closed"
    assert told(sent(READY), '2 recvfrom(3, "", 48) = 0\n') == "<Ready"


def test_an_untraced_agents_exit_stays_behind_its_frames():
    exited = "1 --- SIGCHLD {si_signo=SIGCHLD, si_code=CLD_EXITED, si_pid=2, si_status=1} ---\n"
    steps = command(Kind.Hello), exited, 50, got(DRAINED), got(FAILURE), CLOSE
    assert told(*steps, start="1 vfork() = 2\n") == (
        ">Hello <Drained >Last_Frame <Failure >Last_Frame <Exit(1) >Closed"
    )


def test_a_read_that_waited_is_not_dated_before_its_frame():
    frame_record, read_record = read(50, sent(FAILURE), -40, got(FAILURE))[1:]
    assert read_record.time_ns == frame_record.time_ns


def test_a_reply_from_before_the_log_is_not_taken_for_a_later_one():
    steps = command(Kind.Drain_Message), 50, sent(DRAINED)
    assert told(*steps, got(ACK), CLOSE, start="") == ">Drain <Drained >Closed"
    assert told(*steps, got(DRAINED), CLOSE, start="") == ">Drain <Drained >Last_Frame >Closed"


@pytest.mark.parametrize("error", [EPIPE, RESET])
def test_a_failed_send_names_its_kind(error):
    promote = frame(Kind.Promote_Message, 1, 5)
    assert told(command(Kind.Drain_Message, error)) == ">Unsent(Drain)"
    halves = moved("1 write(5", promote, 20), moved("1 write(5", promote[20:], error)
    assert told(*halves, CLOSE) == ">Unsent(Promote) >Need_More_Data >Closed"
    assert told(sent(READY), moved("2 sendto(3", FAILURE, error)) == "<Ready"


def test_a_failed_send_may_be_the_first_sight_of_a_lane():
    assert told(command(Kind.Hello, EPIPE), CLOSE, start="") == ">Spawn >Unsent(Hello) >Closed"
    assert told(command(Kind.Drain_Message, EPIPE), CLOSE, start="") == "<Running >Unsent(Drain) >Closed"
    assert told(command(Kind.Expect_Capability), HANDOFF, start="") == ">Expect_Capability >Unsent(listener)"
    assert read(moved("1 sendto(5", b"Fine, thanks" * 9, EPIPE), start="") == []
