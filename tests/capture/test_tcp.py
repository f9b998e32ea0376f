"""Flyology over TCP."""

import struct
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyology_scapy.capture import pcap
from flyology_scapy.capture.events import Close, Exit, Hole, decode_event
from flyology_scapy.capture.records import IMAGE_MASK, Record, Recorder, origin_id
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.tcp import reassembler, table
from flyology_scapy.capture.traffic import records_in
from flyology_scapy.protocol.wire import Sender
from tests.capture.tcp_builder import ACK, FIN, IPV4, IPV6, RST, SYN, over_tcp, write_pcap
from tests.support import tool, transcript

RUN = transcript("upgrade_promote")
FRAMES = [record for record in RUN if not record.is_event]
FIRST = FRAMES[:11]  # the first image, up to its promotion


def story(records):
    """Each record as (channel, sender, bytes or event), with channels counted from 0 and Exit as Close."""
    channels, lines = {}, []
    for record in records:
        what = decode_event(record.data) if record.is_event else record.data
        what = Close() if isinstance(what, Exit) else what
        if isinstance(what, bytes | Close | Hole):
            lines.append((channels.setdefault(record.channel, len(channels)), record.sender, what))
    return lines


def lost(length):
    return Hole(length, b"TCP segments are not in the capture")


@pytest.fixture
def read(tmp_path):
    def read(segments, *link, **options):
        return list(Capture(write_pcap(tmp_path / "tcp.pcap", segments, *link), **options).records())

    return read


def index_of(segments, frame):
    return next(index for index, segment in enumerate(segments) if segment.data == frame.data)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 1},
        {"size": 50, "acks": False},
        {"handshake": False},
        {"handshake": False, "size": 3},
        {"isn": (2**32 - 100, 2**32 - 1), "size": 30},
        {"hosts": IPV6},
        {"hosts": ("127.0.0.1", "127.0.0.1")},
        {"connects": Sender.Coordinator},
    ],
    ids=str,
)
@pytest.mark.parametrize("chunk_bytes", [1 << 20, 3000])
def test_a_recording_comes_back_from_tcp(read, options, chunk_bytes):
    assert story(read(over_tcp(RUN, **options), chunk_bytes=chunk_bytes)) == story(RUN)


def test_clean_traffic_never_takes_the_scalar_path(read, monkeypatch):
    monkeypatch.delattr(table.Table, "feed")
    assert story(read(over_tcp(RUN, size=31))) == story(RUN)


def test_the_channel_is_the_coordinators_address_and_the_ports(read):
    segments = over_tcp(FIRST)
    (channel,) = {record.channel for record in read(segments)}
    assert channel & ~IMAGE_MASK == origin_id(Recorder.Tcp, bytes([10, 0, 0, 1]))
    assert {record.channel for record in read(segments[9:])} == {channel}


def with_ipv4_options(segment):
    ip = segment.ip()
    return b"\x46" + ip[1:2] + (len(ip) + 4).to_bytes(2) + ip[4:20] + b"\1\1\1\0" + ip[20:]


def with_extension_headers(segment):
    ip, extensions = segment.ip(), bytes([60, 0, 1, 4, 0, 0, 0, 0, 44, 1, 1, 12, *bytes(12), 6, *bytes(7)])
    return ip[:4] + (len(ip) - 40 + len(extensions)).to_bytes(2) + b"\0" + ip[7:40] + extensions + ip[40:]


LINKS = {
    "vlan": (IPV4, 1, lambda s: bytes(12) + b"\x81\0\0\5\x08\0" + s.ip()),
    "qinq": (IPV6, 1, lambda s: bytes(12) + b"\x88\xa8\0\7\x81\0\0\5\x86\xdd" + s.ip()),
    "trailer": (IPV4, 1, lambda s: s.ethernet() + b"FLYU"),
    "sll": (IPV4, 113, lambda s: struct.pack(">HHH8xH", 0, 772, 6, 0x800) + s.ip()),
    "sll2": (IPV6, 276, lambda s: struct.pack(">HHIHBB8x", 0x86DD, 0, 1, 772, 0, 6) + s.ip()),
    "null": (IPV6, 0, lambda s: b"\x1e\0\0\0" + s.ip()),
    "loop": (IPV4, 108, lambda s: b"\0\0\0\2" + s.ip()),
    "ipv4 options": (IPV4, 228, with_ipv4_options),
    "ipv6 extensions": (IPV6, 229, with_extension_headers),
    "offloaded": (IPV4, 101, lambda s: s.ip()[:2] + b"\0\0" + s.ip()[4:]),
}


@pytest.mark.parametrize("link", LINKS)
def test_every_link_layer(read, link):
    hosts, *encoding = LINKS[link]
    assert story(read(over_tcp(RUN, hosts=hosts), *encoding)) == story(RUN)


def test_several_frames_in_a_segment_share_its_number(read):
    joined = FIRST[2]._replace(data=FIRST[2].data + FIRST[3].data)
    records = read(over_tcp([*FIRST[:2], joined, *FIRST[4:]], acks=False))
    assert story(records) == story(FIRST)
    assert [record.number for record in records[:5]] == [4, 5, 6, 6, 7]


def test_retransmissions_overlaps_and_keep_alives_add_nothing(read):
    segments = []
    for segment in over_tcp(RUN):
        keep_alive = replace(segment, seq=segment.seq - 1, data=b"\0", flags=ACK)
        segments += [segment.part(0, 30), segment.part(20), keep_alive] if segment.data else [segment]
        segments.append(segment)
    late = [segment for segment in segments if not segment.flags & SYN]
    assert story(read(segments + late)) == story(RUN)


def test_a_reply_never_comes_before_its_request(read):
    segments = over_tcp(FIRST, acks=False)
    for index in range(len(segments) - 1):
        swapped = [*segments[:index], segments[index + 1], segments[index], *segments[index + 2 :]]
        assert story(read(swapped)) == story(FIRST), index


def test_frames_complete_in_the_packets_where_wireshark_completes_them(tmp_path):
    segments = over_tcp(FIRST, size=20, acks=False)
    segments[10], segments[12] = segments[12], segments[10]
    segments.insert(25, segments[22])
    path = write_pcap(tmp_path / "rough.pcap", segments)
    script = tmp_path / "lengths.lua"
    script.write_text("""
        local proto = Proto("cut", "cut")
        local function length(tvb, _, offset) return 48 + tvb(offset + 40, 2):uint() end
        local function show(tvb, pinfo) print(pinfo.number, tvb:bytes():tohex(true)) return tvb:len() end
        function proto.dissector(tvb, _, tree) dissect_tcp_pdus(tvb, tree, 48, length, show) end
        DissectorTable.get("tcp.port"):add(7000, proto)
    """)
    command = [tool("tshark"), "-r", path, "-Y", "cut && !tcp", "-X", f"lua_script:{script}"]
    command += ["-o", "tcp.reassemble_out_of_order:TRUE"]
    shown = subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)}).stdout
    assert [f"{r.number}\t{r.data.hex()}" for r in Capture(path).records()] == shown.splitlines()


@pytest.mark.parametrize("handshake", [True, False])
@pytest.mark.parametrize("missing", [1, 2, 4, 10])
def test_a_lost_segment_is_a_hole_in_its_place(read, missing, handshake):
    segments = over_tcp(RUN, handshake=handshake)
    del segments[index_of(segments, FRAMES[missing])]
    expected = story(RUN)
    expected[missing] = (0, FRAMES[missing].sender, lost(len(FRAMES[missing].data)))
    assert story(read(segments)) == story(read(segments, chunk_bytes=700)) == expected


def test_after_a_loss_inside_a_frame_reading_resumes_at_the_next_header(read):
    segments = over_tcp(FIRST)
    index = index_of(segments, FIRST[2])
    segments[index : index + 1] = [segments[index].part(0, 10), segments[index].part(30)]
    assert story(read(segments)) == [*story(FIRST[:2]), (0, Sender.Coordinator, lost(30)), *story(FIRST[3:])]


def test_a_fragmented_packet_is_a_hole(read):
    def encode(segment):
        ip = segment.ip()
        return ip[:2] + (96).to_bytes(2) + ip[4:6] + b"\x20\0" + ip[8:96] if len(ip) == 152 else ip

    assert story(read(over_tcp(FIRST), 101, encode))[2] == (0, Sender.Coordinator, lost(112))


def test_a_start_inside_a_frame(read):
    segments = over_tcp(FIRST)
    index = index_of(segments, FIRST[2])
    hole = (0, Sender.Coordinator, Hole(100, b"the capture starts inside a frame"))
    assert story(read([segments[index].part(12), *segments[index + 1 :]])) == [hole, *story(FIRST[3:])]
    assert story(read(segments[index:])) == story(FIRST[2:])


def test_half_a_frame_is_the_peers_at_a_close_but_a_hole_at_the_end_of_the_capture(read):
    *segments, last = over_tcp(FIRST, acks=False)
    half = last.part(0, 20)
    assert story(read([*segments, replace(half, flags=FIN | ACK)]))[-2:] == [
        (0, Sender.Agent, half.data),
        (0, Sender.Agent, Close()),
    ]
    assert story(read([*segments, half]))[-1] == (
        0,
        Sender.Agent,
        Hole(0, b"the capture ends inside a frame"),
    )


def test_a_reset_closes_each_side_once(read):
    segments = over_tcp(FIRST)
    reset = replace(segments[-1], flags=RST, data=b"go away")
    closes = [(0, Sender.Coordinator, Close()), (0, Sender.Agent, Close())]
    assert story(read([*segments, reset, reset])) == story(FIRST) + closes


def test_ports_used_again(read):
    lines = story(read(over_tcp(FIRST) + over_tcp(FIRST, isn=(5, 77))))
    assert lines[:11] == lines[13:] == story(FIRST)
    assert sorted(lines[11:13]) == [(0, Sender.Coordinator, Close()), (0, Sender.Agent, Close())]
    whole = [record for record in RUN if record.channel == RUN[0].channel]
    assert story(read(over_tcp(whole) * 2)) == story(whole) * 2


@pytest.mark.parametrize("handshake", [True, False])
@pytest.mark.parametrize("offset", [0, 5, 6, 7, 40])
def test_an_invalid_first_frame_is_kept(read, offset, handshake):
    data = bytearray(FIRST[0].data)
    data[offset] = 0x7F
    records = [FIRST[0]._replace(data=bytes(data)), *FIRST[1:]]
    segments = over_tcp(records, handshake=handshake)
    assert story(read(segments)) == story(read(segments, chunk_bytes=100)) == story(records)


@pytest.mark.parametrize("index", [0, 1, 5])
def test_a_frame_from_the_wrong_side_shows_as_such(read, index):
    records = list(FIRST)
    records[index] = records[index]._replace(sender=Sender(1 - records[index].sender))
    assert story(read(over_tcp(records))) == story(records)


@pytest.mark.parametrize("handshake", [True, False])
@pytest.mark.parametrize(
    "reply",
    [
        b"FLYU is a word that this line begins with, and FLYU is all that it has to say",
        b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\n\r\n" + FIRST[0].data + bytes(60),
    ],
    ids=["word", "download"],
)
def test_other_traffic_that_holds_the_magic_does_not_count(read, reply, handshake):
    talk = [
        Record(1, 1, Sender.Agent, False, b"GET /FLYU HTTP/1.1\r\n\r\n"),
        Record(2, 1, Sender(0), False, reply),
    ]
    assert read(over_tcp(talk, handshake=handshake)) == []


def test_a_ring_buffer_reads_as_one_capture(tmp_path):
    segments = [replace(each, time_ns=index + 1) for index, each in enumerate(over_tcp(RUN, size=25))]
    files = [write_pcap(tmp_path / "b", segments[50:]), write_pcap(tmp_path / "a", segments[:50])]
    assert story(Capture(*files).records()) == story(RUN)


def test_open_connections_never_share_a_channel(read, monkeypatch):
    segments_in = reassembler.segments_in

    def colliding(*arguments):
        segments = segments_in(*arguments)
        segments.key |= IMAGE_MASK
        return segments

    monkeypatch.setattr(reassembler, "segments_in", colliding)
    assert story(read(over_tcp(RUN))) == story(read(over_tcp(RUN), chunk_bytes=900)) == story(RUN)


def test_a_connection_let_go_at_the_limit_is_joined_again(read, monkeypatch):
    monkeypatch.setattr(table, "MAXIMUM_OPEN_CONNECTIONS", 1)
    assert story(read(over_tcp(FRAMES), chunk_bytes=1500)) == story(FRAMES)


EDITS = {
    "lose": lambda s, n: [],
    "repeat": lambda s, n: [s, s],
    "split": lambda s, n: [s.part(0, n), s.part(n)] if len(s.data) > n else [s],
    "reverse": lambda s, n: [s.part(n), s.part(0, n)] if len(s.data) > n else [s],
    "corrupt": lambda s, n: [replace(s, data=s.data[:n] + b"\x7f" + s.data[n + 1 :]) if s.data[n:] else s],
    "flags": lambda s, n: [replace(s, flags=n & (FIN | SYN | RST | ACK))],
    "seq": lambda s, n: [replace(s, seq=s.seq + n - 24)],
    "ack": lambda s, n: [replace(s, ack=s.ack + n - 24)],
}


@st.composite
def rough_traffic(draw):
    options = {
        "size": draw(st.sampled_from([None, 29, 60])),
        "handshake": draw(st.booleans()),
        "acks": draw(st.booleans()),
        "isn": draw(st.sampled_from([(1000, 900_000), (2**32 - 90, 2**31 - 60)])),
    }
    segments = over_tcp(RUN, **options) * draw(st.integers(1, 2))
    for _ in range(draw(st.integers(0, 4))):
        index, n = draw(st.integers(0, len(segments) - 1)), draw(st.integers(0, 47))
        if edit := draw(st.sampled_from([None, *EDITS])):
            segments[index : index + 1] = EDITS[edit](segments[index], n)
        else:
            segments.insert(index + n % 5, segments.pop(index))
    return segments[draw(st.sampled_from([0, 0, 2, 11])) : draw(st.sampled_from([None, -9]))]


@given(rough_traffic(), st.integers(200, 9000))
def test_the_array_path_equals_the_scalar_path_at_any_chunk_size(tmp_path_factory, segments, size):
    data = write_pcap(tmp_path_factory.getbasetemp() / "rough.pcap", segments).read_bytes()

    def by_channel(size, in_bulk):
        chunks = (data[start : start + size] for start in range(0, len(data), size))
        batches = records_in(pcap.read_packets(pcap.parser_for(data), chunks), in_bulk)
        return sorted((record for batch in batches for record in batch), key=lambda record: record.channel)

    assert by_channel(size, in_bulk=True) == by_channel(len(data), in_bulk=False)


@given(st.sampled_from([None, 17, 60]), st.randoms(use_true_random=True))
def test_no_shuffling_or_repeating_changes_what_was_said(tmp_path_factory, size, random):
    handshake, rest = (segments := over_tcp(FIRST, size=size))[:3], segments[3:]
    rest += random.sample(rest, 5)
    random.shuffle(rest)
    path = write_pcap(tmp_path_factory.getbasetemp() / "shuffled.pcap", handshake + rest)
    assert story(Capture(path, chunk_bytes=2000).records()) == story(FIRST)
