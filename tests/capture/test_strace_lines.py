"""The strace reader on what real processes do too rarely, or too racily, to be recorded for a test."""

import io
import tracemalloc
from functools import partial

import pytest

from benchmarks.strace_input import write_strace_log
from flyology_scapy.capture.strace import read_logs
from tests.capture.mock_peers import ACKNOWLEDGMENT, DRAIN, DRAINED, HELLO, frame
from tests.capture.stories import outline, story
from tests.capture.strace_text import SPAWN, moved


def read(*lines):
    return list(read_logs([("log", partial(io.BytesIO, (SPAWN + "".join(lines)).encode()))]))


def test_only_the_bytes_that_a_write_took_count():
    hello = frame(HELLO, 1, 1)
    records = read(
        moved("1 write(5", hello, 20),
        moved("1 write(5", hello[20:], "-1 EAGAIN (Resource temporarily unavailable)"),
        moved("1 write(5", hello[20:], "? ERESTARTSYS (To be restarted if SA_RESTART is set)"),
        moved("1 write(5", hello[20:]),
    )
    assert [item for *_, item in story(records)][1:] == [hello]


def test_forgeries_garbage_and_a_left_over_stay_on_their_channel():
    forged = frame(ACKNOWLEDGMENT, 99, 1)
    records = read(
        *(moved("2 write(3", data) for data in (forged, b"x" * 60, forged[:9])), "2 +++ exited with 4 +++\n"
    )
    assert outline(records) == [">Spawn <Acknowledgment <Bad_Magic <Need_More_Data <Exit(4)"]


def test_a_descriptor_is_a_lane_until_its_last_copy_is_closed():
    records = read(
        "2 dup(3) = 9\n2 close(3) = 0\n",
        moved("2 write(3", frame(DRAINED, 1, 1)),  # now some file
        moved("2 write(9", frame(ACKNOWLEDGMENT, 1, 1)),
        "2 close_range(5, 4294967295, 0) = 0\n1 shutdown(5, SHUT_WR) = 0\n",
    )
    assert outline(records) == [">Spawn <Acknowledgment <Closed >Half_Closed"]


def test_a_drain_that_crosses_an_unread_reply():
    reply = frame(ACKNOWLEDGMENT, 1, 1)
    records = read(
        moved("2 write(3", reply), moved("1 read(5", reply[:8]), moved("1 write(5", frame(DRAIN, 1, 1))
    )
    assert outline(records) == [">Spawn <Acknowledgment >Unread >Drain"]
    assert story(records)[2][2].length == 40


@pytest.mark.parametrize("order", [1, -1], ids=["read first", "dead first"])
def test_a_send_that_its_sender_did_not_outlive_counts_if_it_is_read(order):
    reply = frame(ACKNOWLEDGMENT, 1, 1)
    ending = moved("1 read(5", reply), "2 +++ killed by SIGSEGV +++\n"
    records = read(moved("1 write(5", frame(HELLO, 1, 1)), moved("2 write(3", reply, "?"), *ending[::order])
    assert outline(records) == [">Spawn >Hello <Acknowledgment <Signal(11,Other)"]


def test_a_kill_of_an_image_that_is_already_dying_is_not_the_cause():
    kill, killed = "1 kill(-2, SIGKILL) = 0\n", "2 +++ killed by SIGKILL +++\n"
    assert outline(read(kill, killed)) == [">Spawn <Signal(9,Coordinator)"]
    assert outline(read('1 read(5, "", 48) = 0\n', kill, killed)) == [">Spawn <Signal(9,Other)"]
    assert outline(read(killed)) == [">Spawn <Signal(9,Unknown)"]


def test_memory_does_not_grow_with_the_log(tmp_path):
    peaks = []
    for frames in (500, 2_000):
        write_strace_log(path := tmp_path / "log", frames)
        tracemalloc.start()
        assert (
            sum(not record.is_event for record in read_logs([("log", partial(open, path, "rb"))])) >= frames
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] * 1.2


def test_plain_reads_and_writes_are_a_lane_only_if_both_peers_speak():
    drain, drained = frame(DRAIN, 1, 6), frame(DRAINED, 1, 7)
    file = moved("write(7", drain) + moved("write(7", drained) + moved("read(7", drained)
    log = file + moved("write(8", drain) + moved("read(8", drained) + "close(8) = 0\n"
    assert outline(read_logs([("log", partial(io.BytesIO, log.encode()))])) == [">Drain <Drained >Closed"]


def test_on_stderr_the_last_process_loses_its_prefix():
    drain, drained = frame(DRAIN, 1, 6), frame(DRAINED, 1, 7)
    log = (
        "socket(AF_INET, SOCK_STREAM, IPPROTO_IP) = 3\n"
        + moved("[pid 1] sendto(8", drain)
        + moved("[pid 2] sendto(3", drained)
        + "[pid 2] +++ exited with 1 +++\n"
        + moved("recvfrom(8", drained)
    )
    assert outline(read_logs([("log", partial(io.BytesIO, log.encode()))])) == [">Drain <Drained <Exit(1)"]
