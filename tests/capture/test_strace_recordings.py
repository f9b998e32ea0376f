"""The strace reader against the real Flyology's logs, as recorded and as other flags would have left them."""

import gzip
import io
import re
from functools import partial

import pytest

from flyology_scapy.capture.events import (
    Close,
    Closing,
    Descriptor,
    Exit,
    Hole,
    Killer,
    Reached,
    Read,
    SendFailed,
    Spawn,
    SpawnFailed,
    Unread,
    decode_event,
)
from flyology_scapy.capture.records import Recorder, recorder_of
from flyology_scapy.capture.strace import is_strace, read_logs
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.wire import Kind, Sender
from tests.capture.stories import by_image, outline, story, without_reads
from tests.support import RUN_NAMES, recording, strace_logs, transcript

FILTERED_RUNS = [run for run in RUN_NAMES if not run.endswith(("-ff", "-tt"))]


def text_of(run):
    return gzip.decompress(strace_logs(run)[0].read_bytes())


def read_run(run):
    return read_logs([(str(path), partial(gzip.open, path)) for path in strace_logs(run)])


def read_text(text):
    return read_logs([("a.log", lambda: io.BytesIO(text))])


def read_files(files):
    return read_logs([(name, partial(io.BytesIO, text)) for name, text in files.items()])


def started(records):
    return (r for r in records if not (r.is_event and isinstance(decode_event(r.data), SpawnFailed)))


def as_transcribed(records, without=()):
    """Only what a transcript has too."""
    rows = []
    for image, sender, item in story(started(records)):
        if isinstance(item, Exit):
            item = item._replace(killer=Killer.Other)
        if isinstance(item, Descriptor):
            item = Descriptor(item.descriptors, marker=item.marker)
        if not isinstance(item, (Unread, Read, SendFailed, *without)) and item != Close(
            Closing.Process_Ended
        ):
            rows.append((image, sender, item))
    return rows


def keeping(text, calls):
    return b"".join(re.findall(rb"(?m)^\d+ +[\d.:]+ (?:<\.\.\. )?(?:%s|\+\+\+|---)[( ].*\n" % calls, text))


def undecorated(text):
    return re.sub(rb"(?<=\d)<(?:[A-Z-]+:\[[^\]]*\]|[\\x0-9a-f]+)>", b"", text)


def split_by_thread(text, time=lambda time: time + b" "):
    """What -ff would have written."""
    files, unfinished = {}, {}
    for pid, stamp, rest in re.findall(rb"(?m)^(\d+) +([\d.:]+) (.*)$", text):
        if rest.endswith(b" <unfinished ...>"):
            unfinished[pid] = time(stamp) + rest.removesuffix(b" <unfinished ...>")
            continue
        start = unfinished.pop(pid) if rest.startswith(b"<... ") else time(stamp)
        name = f"trace.{int(pid)}"
        files[name] = files.get(name, b"") + start + re.sub(rb"^<\.\.\. \w+ resumed>", b"", rest) + b"\n"
    return files


@pytest.mark.parametrize("run", RUN_NAMES)
def test_the_log_gives_the_transcript(run):
    records = list(read_run(run))
    assert as_transcribed(records) == as_transcribed(transcript(run))
    first, first_frame = transcript(run)[0], next(r for r in transcript(run) if not r.is_event)
    interval_ns = next(r for r in records if not r.is_event).time_ns - records[0].time_ns
    assert interval_ns == pytest.approx(first_frame.time_ns - first.time_ns, abs=2000)
    assert all(is_strace(gzip.decompress(path.read_bytes())[:65536]) for path in strace_logs(run))


@pytest.mark.parametrize("run", RUN_NAMES)
def test_killers_and_unread_bytes_are_as_recorded(run):
    images = by_image(story(started(without_reads(read_run(run)))))
    for image, expected in enumerate(recording(f"runs/{run}.expect.json")["images"], 1):
        items = [item for _, item in images[image]]
        (ending,) = (item for item in items if isinstance(item, Exit))
        killed = expected["coordinator_sent_sigkill"] and ending.signal == 9
        assert ending.killer == (Killer.Coordinator if killed else Killer.Other)
        if Close() in items and items.index(Close()) > items.index(ending):
            before = items[items.index(Close()) - 1]
            assert (before.length if isinstance(before, Unread) else 0) == expected["unread_by_coordinator"]


@pytest.mark.parametrize("run", RUN_NAMES)
@pytest.mark.parametrize("clock", [True, False])
def test_reads_are_as_recorded(run, clock):
    """With no clock every last reply is in doubt, so each that was read must have its Read."""
    records = read_run(run)
    if not clock:
        logs = {path.name: gzip.decompress(path.read_bytes()) for path in strace_logs(run)}
        untimed = {name: re.sub(rb"(?m)^(\d+ +)?[\d:]+\.\d+ ", rb"\1", text) for name, text in logs.items()}
        records = read_files(untimed)
    images = by_image(story(started(records)))
    for image, expected in enumerate(recording(f"runs/{run}.expect.json")["images"], 1):
        rows = images[image]
        replies = [i for i, (sender, item) in enumerate(rows) if sender and isinstance(item, bytes)]
        if not replies:
            continue
        kind = decode(rows[replies[-1]][1])[1].kind
        is_read = any(isinstance(item, Read) for _, item in rows[replies[-1] :])
        if expected["unread_by_coordinator"]:
            assert not is_read
        elif kind is Kind.Failure_Message or (not clock and kind is Kind.Drained_Message):
            assert is_read
        assert sum(isinstance(item, SendFailed) for _, item in rows) == len(expected["failed_sends"])


def spellings(text):
    yield read_text(text)
    yield read_text(undecorated(text))
    yield read_text(re.sub(rb"(?m)^(\d+) +[\d.]+", rb"\1", text))
    yield read_text(undecorated(keeping(text, rb"socketpair|sendto|recvfrom|sendmsg|recvmsg")))
    yield read_files(split_by_thread(text))
    yield read_files(split_by_thread(text, lambda _: b""))
    yield read_text(next(iter(split_by_thread(text).values())))  # no -f


@pytest.mark.parametrize(
    ("run", "words"),
    [("prepare_raises", "<Failure .*>Last_Frame"), ("candidate_crashes_mid_operation", ">End_Of_File")],
)
def test_every_spelling_shows_what_the_coordinator_read(run, words):
    for records in spellings(text_of(run)):
        assert re.search(words, outline(records, reads=True)[1])


def test_a_read_of_the_end_comes_once_and_after_every_frame():
    rows = by_image(story(read_run("candidate_crashes_mid_operation")))[2]
    (at,) = (i for i, (_, item) in enumerate(rows) if isinstance(item, Read))
    assert rows[at] == (Sender.Coordinator, Read(Reached.End_Of_File))
    assert not any(isinstance(item, bytes) for _, item in rows[at:])


def test_a_quick_healthy_run_has_no_reads():
    records = list(read_run("upgrade_promote"))
    assert without_reads(records) == records
    assert {recorder_of(record.channel) for record in records} == {Recorder.Trace}


@pytest.mark.parametrize("run", FILTERED_RUNS)
def test_other_flags_give_the_same(run):
    text, expected = text_of(run), story(read_run(run))
    assert story(read_text(undecorated(text))) == expected
    untimed = read_text(re.sub(rb"(?m)^(\d+) +[\d.]+", rb"\1", text))
    assert story(without_reads(untimed)) == story(without_reads(read_run(run)))
    assert story(read_text(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))) == expected
    assert story(without_reads(read_files(split_by_thread(text)))) == story(without_reads(read_run(run)))


@pytest.mark.parametrize("run", FILTERED_RUNS)
@pytest.mark.parametrize(
    "time", [lambda _: b"", lambda time: time.partition(b".")[0] + b" "], ids=["none", "s"]
)
def test_per_thread_files_without_exact_times_are_ordered_by_cause(run, time):
    rows = as_transcribed(read_files(split_by_thread(text_of(run), time)))
    expected = as_transcribed(transcript(run))
    for sender in Sender:
        assert by_image(r for r in rows if r[1] == sender) == by_image(r for r in expected if r[1] == sender)
    frames, expected_frames = (
        [row for row in each if isinstance(row[2], bytes)] for each in (rows, expected)
    )
    assert [row for row in frames if row[1] == Sender.Coordinator] == [
        row for row in expected_frames if row[1] == Sender.Coordinator
    ] or run == "upstream_smoke"  # its threads take turns by calls that the filter hides


@pytest.mark.parametrize("run", FILTERED_RUNS)
@pytest.mark.parametrize("spelling", [bytes, undecorated])
def test_network_calls_alone_give_frames_handoffs_and_exits(run, spelling):
    text = spelling(keeping(text_of(run), rb"socketpair|sendto|recvfrom|sendmsg|recvmsg"))
    greeted = [
        rows for rows in by_image(as_transcribed(transcript(run), (Spawn, Close))).values() if rows[1:]
    ]
    found = list(by_image(as_transcribed(read_text(text))).values())
    assert [rows for rows in found if rows[2:]] == [rows for rows in greeted if rows[2:]]


@pytest.mark.parametrize("run", FILTERED_RUNS)
def test_exits_come_from_waits_when_strace_is_quiet(run):
    text = re.sub(rb"(?m)^.* \+\+\+ exited .*\n", b"", text_of(run))
    assert by_image(story(read_text(text))) == by_image(story(read_run(run)))


def test_one_side_alone_gives_both_sides():
    coordinator, agent = strace_logs("upgrade_promote-ff")[:2]
    expected = as_transcribed(transcript("upgrade_promote-ff"), (Spawn,))
    seen = by_image(as_transcribed(read_text(gzip.decompress(coordinator.read_bytes()))))
    assert seen[1] == by_image(expected)[1]
    # The second image's SIGCHLD went to another thread.
    assert seen[2] == [row for row in by_image(expected)[2] if row[1] != Exit()]
    seen_by_agent = as_transcribed(read_text(gzip.decompress(agent.read_bytes())), (Spawn,))
    assert seen_by_agent == [row for row in expected if row[0] == 1 and row[2] != Close()]


@pytest.mark.parametrize("spelling", [bytes, undecorated])
def test_a_log_that_starts_in_mid_life(spelling):
    text = text_of("upgrade_promote")
    late = text[text.index(b"\n", text.index(b"\\x46\\x4c\\x59\\x55\\x00\\x01\\x0e") + 2000) + 1 :]
    records = list(read_text(spelling(late)))
    assert len({record.channel >> 32 for record in records}) == 1
    rows, expected = as_transcribed(records), as_transcribed(transcript("upgrade_promote"))
    assert len(rows) > 18
    assert [row[1:] for row in rows] == [row[1:] for row in expected[-len(rows) :]]


def test_times_of_day_roll_over_at_midnight():
    text = text_of("upgrade_promote-tt")
    stamps = re.findall(rb"(?m)^\d+ +([\d:.]+)", text)
    middle = stamps[len(stamps) // 2]
    moved = re.sub(
        rb"(?m)^(\d+ +)([\d:.]+)", lambda m: m[1] + (b"23:59:59.5" if m[2] < middle else b"00:00:00.5"), text
    )
    times = [record.time_ns for record in read_text(moved)]
    assert times == sorted(times)
    assert times[-1] - times[0] == 10**9
    assert as_transcribed(read_text(moved)) == as_transcribed(transcript("upgrade_promote-tt"))


def test_independent_logs_are_merged_by_time():
    records = list(read_files({"b.1": text_of("upgrade_promote"), "b.2": text_of("active_dies")}))
    assert [record.time_ns for record in records] == sorted(record.time_ns for record in records)
    assert story(r for r in records if r.file == 1) == story(read_run("active_dies"))
    assert len({record.channel >> 32 for record in records}) == 2


def read_until_damage(records):
    read = []
    with pytest.raises(DamagedCapture) as damage:
        for record in records:
            read.append(record)
    return story(read), str(damage.value)


def test_strings_cut_short_are_holes_and_name_the_flags():
    text = text_of("upgrade_promote-default")
    rows, message = read_until_damage(read_text(text))
    line = text[: text.index(b'"FLYU')].count(b"\n") + 1
    assert message.startswith(f"a.log: line {line}: ") and message.endswith("strace -f -ttt -xx -yy -s 4096")
    frames = [row for row in story(transcript("upgrade_promote")) if isinstance(row[2], bytes)]
    holes = [item.length for _, _, item in rows if isinstance(item, Hole)]
    assert sorted(holes) == sorted(len(frame) for _, _, frame in frames)
    assert not any(isinstance(item, bytes) for _, _, item in rows)


def test_a_log_cut_anywhere_gives_what_came_before():
    text, whole = text_of("prepare_raises"), as_transcribed(read_run("prepare_raises"))
    for end in range(3000, len(text) - 100, 997):
        start = text.rindex(b"\n", 0, end) + 1
        if start < end and not text[:end].endswith((b"+++", b"---")):
            _, message = read_until_damage(read_text(text[:end]))
            assert f"line {text.count(b'%c' % 10, 0, end) + 1}, offset {start}:" in message
            frames = [row for row in as_transcribed(read_text(text[:start])) if isinstance(row[2], bytes)]
            assert frames == [row for row in whole if isinstance(row[2], bytes)][: len(frames)]
    assert len(frames) > 10


def test_lines_that_end_in_cr_alone_are_named():
    with pytest.raises(DamagedCapture, match="lines end in CR alone"):
        list(read_text(text_of("initial_only").replace(b"\n", b"\r")))


def test_an_endless_line_is_refused():
    _, message = read_until_damage(read_text(b"close(3) = 0\n" + b"x" * (17 << 20)))
    assert message.startswith("a.log: line 2: longer than 16 MiB")


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (b"+++ exited with 0 +++\n", True),
        (b"12:00:01 futex(0x7f, FUTEX_WAIT, 0, NULL <detached ...>\n", True),
        (b"brk(NULL)                               = 0x55d0\n", True),
        (b"serving on :80\nstrace: Process 7 attached\n", True),
        (b"Dear reader,\nsin(0) = 0\nprint(1)\n", False),
        (b'{"t": 0.1, "event": "bytes"}\n', False),
        (b"--- a/file\n+++ b/file\n", False),
        (bytes(range(256)) * 200, False),
    ],
    ids=range(8),
)
def test_logs_are_known_by_content(head, expected):
    assert is_strace(head) is expected
