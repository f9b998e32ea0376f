"""The capture format, written and read: from files and pipes, whole and damaged, alone and merged."""

import gzip
import os
import struct
import subprocess
import threading
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.events import Hole, decode_event
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.protocol.wire import Sender
from tests.capture.tcp_builder import over_tcp, write_pcap
from tests.support import RUNS, strace_logs, tool, transcript

RUN = transcript("upgrade_promote")
BLOCKS = [packet_block(record) for record in RUN]
WHOLE = FILE_HEADER + b"".join(BLOCKS)


def unplaced(records):
    return [record._replace(number=0, file=0) for record in records]


def until_damage(capture):
    records = []
    with pytest.raises(DamagedCapture) as damage:
        records.extend(capture.records())
    return unplaced(records), str(damage.value)


@pytest.fixture
def saved(tmp_path):
    def save(data, name="my capture é"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


RECORDS = st.builds(
    Record,
    st.integers(0, 2**63 - 1),
    st.integers(1, 2**64 - 1),
    st.sampled_from(Sender),
    st.booleans(),
    st.binary(max_size=70).map(lambda data: data and b"\1" + data) | st.just(b"\1\0\0\0" + BLOCKS[1] * 2),
    st.just(0),
    st.just(0),
)


@given(st.lists(RECORDS, max_size=30), st.integers(50, 3000), st.booleans())
def test_any_records_come_back_as_written(tmp_path_factory, records, chunk_bytes, zipped):
    path = tmp_path_factory.getbasetemp() / "any.pcapng"
    assert write_capture(path, batched(records)) == len(records)
    assert path.read_bytes() == FILE_HEADER + b"".join(map(packet_block, records))
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    numbered = [record._replace(number=number) for number, record in enumerate(records, 1)]
    assert list(Capture(path, chunk_bytes=chunk_bytes).records()) == numbered


def test_writing_never_destroys_an_input(saved):
    path = saved(WHOLE)
    with pytest.raises(FlysharkError, match="is also an input"):
        write_capture(path, Capture(path), [path])
    assert path.read_bytes() == WHOLE


def test_numbers_are_wiresharks_across_sections_and_custom_blocks(saved):
    custom = struct.pack("<IIII", 0xBAD, 16, 32473, 16)
    path = saved(FILE_HEADER + BLOCKS[0] + custom + BLOCKS[1] + FILE_HEADER + BLOCKS[2])
    command = [tool("tshark"), "-r", path, "-Y", "exported_pdu", "-T", "fields", "-e", "frame.number"]
    numbers = subprocess.run(command, capture_output=True, check=True).stdout.split()
    capture = Capture(path)
    assert [record.number for record in capture.records()] == list(map(int, numbers)) == [1, 3, 4]
    assert (capture.packets, capture.first_time_ns) == (3, RUN[0].time_ns)
    assert capture.bytes_read == capture.bytes_total == path.stat().st_size


@pytest.mark.parametrize("options", ["-a 2:note", "-F pcap", "-F nsecpcap", "-F modpcap"])
def test_editcap_loses_nothing(saved, tmp_path, options):
    subprocess.run([tool("editcap"), *options.split(), saved(WHOLE), tmp_path / "edited"], check=True)
    assert unplaced(Capture(tmp_path / "edited").records()) == RUN


def test_a_snapped_frame_is_a_hole(saved, tmp_path):
    subprocess.run([tool("editcap"), "-s", "140", saved(WHOLE), tmp_path / "own"], check=True)
    tcp = write_pcap(tmp_path / "whole", over_tcp(RUN))
    subprocess.run([tool("editcap"), "-s", "150", tcp, tmp_path / "tcp"], check=True)
    for name in ("own", "tcp"):
        records = list(Capture(tmp_path / name).records())
        events = [decode_event(record.data) for record in records if record.is_event]
        holes = [event for event in events if isinstance(event, Hole)]
        assert holes == [Hole(112, b"cut off by the capture's snap length")] * 2
        assert [r.data for r in records if not r.is_event] == [
            r.data for r in RUN if not r.is_event and len(r.data) < 112
        ]


def test_merging_agrees_with_mergecap(saved, tmp_path):
    files = [saved(FILE_HEADER + b"".join(BLOCKS[start::2]), f"{start}") for start in (1, 0)]
    files.append(write_pcap(tmp_path / "tcp", over_tcp(r._replace(time_ns=r.time_ns + 1) for r in RUN)))
    subprocess.run([tool("mergecap"), "-w", tmp_path / "merged", *files], check=True)
    ours = list(Capture(*files, chunk_bytes=500).records())
    assert unplaced(ours) == unplaced(Capture(tmp_path / "merged").records())
    assert [(record.file, record.number) for record in ours[:3]] == [(1, 1), (0, 1), (2, 4)]


@given(st.lists(st.lists(st.integers(0, 6), max_size=8), min_size=2, max_size=4), st.integers(80, 900))
def test_merging_is_stable_and_keeps_each_files_order(tmp_path_factory, clocks, chunk_bytes):
    paths, expected = [], []
    for file, times in enumerate(clocks):
        paths.append(tmp_path_factory.getbasetemp() / f"merge{file}")
        write_capture(paths[-1], batched(RUN[1]._replace(time_ns=time, channel=file + 1) for time in times))
        expected += [(max(times[:number]), file, number) for number in range(1, len(times) + 1)]
    merged = Capture(*paths, chunk_bytes=chunk_bytes).records()
    assert [(record.file, record.number) for record in merged] == [row[1:] for row in sorted(expected)]


def test_a_file_cut_anywhere_gives_the_records_before_the_cut(saved):
    offset = len(FILE_HEADER)
    for count, block in enumerate(BLOCKS[:2]):
        for size in range(1, len(block)):
            path = saved(WHOLE[: offset + size])
            message = f"{path}: byte {offset}: the file is cut short, {size} bytes into the block there"
            assert until_damage(Capture(path)) == (RUN[:count], message)
        offset += len(block)


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [
        (4, 2**31, "a block claims 2,147,483,648 bytes; the limit is 16,777,216"),
        (4, 0, "a block of 0 bytes is too short for its type"),
        (4, 64, "the lengths at the two ends of a block differ"),
        (8, 1, "a packet names an interface that is not described"),
        (20, 999, "a packet is longer than its block"),
    ],
)
def test_other_files_carry_on_past_a_corrupt_one(saved, at, value, cause):
    data, offset = bytearray(WHOLE), len(FILE_HEADER + b"".join(BLOCKS[:5]))
    struct.pack_into("<I", data, offset + at, value)
    corrupt, sound = saved(data), saved(FILE_HEADER + b"".join(BLOCKS[5:]), "sound")
    assert until_damage(Capture(corrupt, sound)) == (RUN, f"{corrupt}: byte {offset}: {cause}")


@pytest.mark.parametrize(("ending", "cause"), [(b"", "cut short"), (b"\xff" * 9, "corrupt")])
def test_a_damaged_gzip_stream_gives_everything_before_the_damage(saved, ending, cause):
    zipper = zlib.compressobj(wbits=31)
    path = saved(zipper.compress(WHOLE) + zipper.flush(zlib.Z_SYNC_FLUSH) + ending)
    records, message = until_damage(Capture(path))
    assert records == RUN
    assert message.startswith(f"{path}: byte {len(WHOLE)}: the gzip stream is {cause}")


def test_gzip_members_are_joined(saved):
    path = saved(gzip.compress(WHOLE[:999]) + gzip.compress(WHOLE[999:]) + bytes(9))
    assert unplaced(Capture(path).records()) == RUN


def test_a_gzip_bomb_is_refused_at_its_start(saved, tmp_path):
    zeros = gzip.compress(bytes(1 << 22)) * 2000
    for header in (FILE_HEADER, write_pcap(tmp_path / "classic", []).read_bytes()):
        assert f"byte {len(header)}: " in until_damage(Capture(saved(gzip.compress(header) + zeros)))[1]


def test_a_gzip_bomb_of_valid_content_is_refused_by_its_ratio(saved):
    blocks = gzip.compress(
        (struct.pack("<II", 0x77, 1 << 20).ljust((1 << 20) - 4, b"\0") + b"\0\0\x10\0") * 8
    )
    records, complaint = until_damage(Capture(saved(gzip.compress(WHOLE) + blocks * 1000)))
    assert len(records) == len(RUN)
    assert "expands over 400 times" in complaint
    assert int(complaint.split("byte ")[1].split(":")[0]) < 16 << 20


@given(st.data())
def test_no_corruption_gives_anything_but_our_error(tmp_path_factory, data):
    path = write_pcap(tmp_path_factory.getbasetemp() / "fuzzed", over_tcp(RUN[:6]))
    content = bytearray(data.draw(st.sampled_from([WHOLE, path.read_bytes()])))
    for at, value in data.draw(st.dictionaries(st.integers(0, 1200), st.integers(0, 255))).items():
        content[at] = value
    path.write_bytes(content)
    try:
        assert all(record.number > 0 for record in Capture(path).records())
    except FlysharkError as error:
        assert str(error).startswith(f"{path}: ")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\x0a\x0d", "byte 0: not a pcap or pcapng capture, nor an strace log"),
        (gzip.compress(b"dear diary\n"), "byte 0: not a pcap or pcapng capture, nor an strace log"),
        (b"\x1f\x8b\x08", "byte 0: the gzip stream is cut short"),
        (None, "cannot read: No such file or directory"),
    ],
    ids=["empty", "short", "text", "gzip", "missing"],
)
def test_what_is_no_capture_is_refused_at_once(saved, tmp_path, data, cause):
    path = tmp_path / "absent" if data is None else saved(data)
    with pytest.raises(FlysharkError) as error:
        Capture(path)
    assert str(error.value) == f"{path}: {cause}"


def test_a_newer_format_asks_for_a_newer_release(saved):
    newer = RUN[0]._replace(data=b"\x63" + RUN[0].data[1:])
    with pytest.raises(FlysharkError, match=r"packet 1: is in capture format 99, .* upgrade flyshark"):
        list(Capture(saved(FILE_HEADER + packet_block(newer))))


@pytest.mark.parametrize("kind", ["capture", "gzip", "strace"])
def test_a_slow_pipe_yields_what_has_arrived(tmp_path, kind):
    data = {
        "capture": WHOLE,
        "gzip": gzip.compress(WHOLE),
        "strace": gzip.decompress(strace_logs("upgrade_promote")[0].read_bytes()),
    }[kind]
    os.mkfifo(path := tmp_path / "fifo")
    heard, in_time = threading.Event(), []

    def speak():
        with open(path, "wb") as pipe:
            pipe.write(data)
            pipe.flush()
            in_time.append(heard.wait(30))

    threading.Thread(target=speak).start()
    capture, frames = Capture(path), 0
    for record in capture.records():
        heard.set()
        frames += not record.is_event
    assert (in_time, frames, capture.bytes_total) == ([True], 26, None)


def test_following_growing_files(saved):
    path, quiet = saved(WHOLE[:-50]), saved(FILE_HEADER, "quiet")
    records = Capture(path, quiet, follow=True).records()
    before = [next(records) for _ in RUN[:-1]]
    with open(path, "ab") as file:
        file.write(WHOLE[-50:])
    assert unplaced([*before, next(records)]) == RUN


def test_a_folder_of_logs_beside_a_capture(saved, tmp_path):
    for log in strace_logs("upgrade_promote-ff"):
        saved(log.read_bytes(), log.name)
    saved(b"", "trace.1")
    capture = Capture(tmp_path)
    records = list(capture.records())
    assert [record.number for record in records] == list(range(1, capture.packets + 1))
    assert sum(not record.is_event for record in records) == 26
    both = Capture(saved(WHOLE), RUNS / "upgrade_promote.strace.gz")
    assert sorted(record.file for record in both.records() if not record.is_event) == [0] * 26 + [1] * 26
