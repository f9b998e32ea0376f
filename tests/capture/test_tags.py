"""Link type 252 as other tools write it."""

import struct

import pytest
from scapy.utils import RawPcapWriter

from flyology_scapy.capture import bare_frames
from flyology_scapy.capture.exported_pdu import tags
from flyology_scapy.capture.records import DEFAULT_CHANNEL, Recorder, recorder_of
from flyology_scapy.capture.source import Capture
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.wire import Kind, Sender
from tests.support import transcript

RUN = transcript("upgrade_promote")
FRAMES = [record for record in RUN if not record.is_event]


def tag(code, value=b""):
    return struct.pack(">HH", code, len(value)) + value


def bare(data):
    return tag(12, b"flyology") + tag(0) + data


def frame(kind, upgrade, sequence):
    return bare(encode(Frame(kind, Authority(17, upgrade, upgrade), sequence)))


def channels(records):
    seen = {}
    return [seen.setdefault(record.channel, len(seen)) for record in records]


@pytest.fixture(params=[1 << 20, 150], ids=["one chunk", "many chunks"])
def read(tmp_path, request):
    def read(packets):
        with RawPcapWriter(str(tmp_path / "scapy.pcap"), linktype=252) as writer:
            for packet in packets:
                writer.write(packet)
        return list(Capture(tmp_path / "scapy.pcap", chunk_bytes=request.param).records())

    return read


def test_tags_in_another_order_among_unknown_ones(read):
    def packet(record):
        addresses = tags(record.channel, record.sender, record.is_event)[-28:-4]
        name = b"flyology_event" if record.is_event else b"flyology\0\0\0\0"
        return tag(999, b"abc") + addresses[16:] + addresses[:16] + tag(12, name) + tag(0) + record.data

    assert [record[1:5] for record in read(map(packet, RUN))] == [record[1:5] for record in RUN]


def test_other_dissectors_and_broken_tags_are_not_ours(read):
    others = [tag(12, name) + tag(0) + FRAMES[0].data for name in (b"http", b"flyologyX", b"Flyology")]
    packets = [*others, tag(12, b"flyology"), b"\0\x0c\xff\xff", b"\0", bare(FRAMES[0].data)]
    assert [record.number for record in read(packets)] == [7]


def test_between_real_addresses_the_ports_tell_channels_apart(read):
    def packet(record):
        ends = [(bytes([10, 0, 0, 1]), 7000), (bytes([10, 0, 0, 2]), 40_000 + record.channel % 256)]
        (source, sport), (destination, dport) = ends[::-1] if record.sender else ends
        ports = tag(25, sport.to_bytes(4)) + tag(26, dport.to_bytes(4))
        return tag(20, source) + tag(21, destination) + ports + bare(record.data)

    assert channels(read(map(packet, FRAMES))) == channels(FRAMES)


def test_bare_frames_get_channels_by_authority_and_senders_by_kind(read):
    records = read(bare(record.data) for record in FRAMES)
    assert channels(records) == channels(FRAMES)
    assert [record.sender for record in records] == [record.sender for record in FRAMES]
    assert {recorder_of(record.channel) for record in records} == {Recorder.Unknown}


def test_events_on_the_default_channel_go_with_their_frames(read):
    records = read(tags(DEFAULT_CHANNEL, r.sender, r.is_event) + r.data for r in RUN)
    assert channels(records) == channels(RUN)


def test_the_direction_tag_outranks_the_kind(read):
    (record,) = read([tags(DEFAULT_CHANNEL, Sender.Agent, False) + FRAMES[0].data])
    assert record.sender is Sender.Agent


def test_a_forged_authority_and_junk_stay_on_the_latest_channel(read):
    script = [
        (frame(Kind.Hello, 5, 1), 0),
        (frame(Kind.Acknowledgment, 99, 1), 0),  # forged: it carries on the channel
        (bare(b"junk"), 0),
        (frame(Kind.Drain_Message, 4, 6), 1),  # an image from before the capture
        (frame(Kind.Drained_Message, 4, 7), 1),
        (frame(Kind.Expect_Capability, 5, 2), 0),
        (frame(Kind.Cancel_Message, 98, 3), 0),  # forged
        (frame(Kind.Hello, 6, 1), 2),
    ]
    assert channels(read(packet for packet, _ in script)) == [channel for _, channel in script]


def test_forgetting_old_authorities_keeps_the_recent_ones(read, monkeypatch):
    monkeypatch.setattr(bare_frames, "MAXIMUM_AUTHORITIES", 4)
    pairs = [(frame(Kind.Hello, n + 1, 1), frame(Kind.Drain_Message, n, 2)) for n in range(1, 9)]
    records = read([frame(Kind.Hello, 1, 1), *(packet for pair in pairs for packet in pair)])
    assert channels(records) == [0, *(channel for n in range(8) for channel in (n + 1, n))]
