import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.packet import Raw
from scapy.sendrecv import sniff
from scapy.sessions import TCPSession
from scapy.utils import wrpcap

from flyology_scapy.layers import Flyology, FlyologyFailure, FlyologySession, bind_tcp, frames_of

PORT = 7654
bind_tcp(PORT)

FRAMES = [bytes(Flyology(sequence=n + 1) / FlyologyFailure(text="x" * n * 10)) for n in range(4)]
STREAM = b"".join(FRAMES)
SESSIONS = pytest.mark.parametrize("session", [TCPSession, FlyologySession])
LINK = {"src": "02:00:00:00:00:01", "dst": "02:00:00:00:00:02"}


def segment(sequence, data=b"", flags="PA", network=IP, padded=True, **fields):
    """As captured: Ethernet pads a frame to 60 bytes."""
    tcp = TCP(**{"sport": 40000, "dport": PORT, "seq": sequence % 2**32, "flags": flags} | fields)
    address = "192.0.2.1" if network is IP else "2001:db8::1"
    return Ether(
        bytes(Ether(**LINK) / network(src=address, dst=address) / tcp / data).ljust(60 * padded, b"\0")
    )


def cut(cuts, first=1000, **options):
    ends = [0, *sorted(cuts), len(STREAM)]
    return [segment(first + ends[i], STREAM[ends[i] : ends[i + 1]], **options) for i in range(len(ends) - 1)]


def frames_in(segments, session):
    return [
        bytes(frame) for packet in sniff(offline=segments, session=session) for frame in frames_of(packet)
    ]


@SESSIONS
@pytest.mark.parametrize("cuts", [[], [48], [1, 2, 3], [20, 47, 50, 51, 110], range(7, len(STREAM), 7)])
def test_frames_are_found_however_they_are_cut(tmp_path, session, cuts):
    wrpcap(str(tmp_path / "a"), [segment(999, flags="S"), segment(1000, flags="A"), *cut(cuts)])
    assert frames_in(str(tmp_path / "a"), session) == FRAMES


@SESSIONS
@settings(max_examples=20)
@given(st.sets(st.integers(1, len(STREAM) - 1), max_size=6), st.sampled_from([5, 2**32 - 100]), st.data())
def test_order_repeats_overlaps_and_the_wrap_change_nothing(session, cuts, first, data):
    shuffled = data.draw(st.permutations([*cut(cuts, first) * 2, segment(first + 30, STREAM[30:130])]))
    assert (
        frames_in([segment(first - 1, flags="S", padded=data.draw(st.booleans())), *shuffled], session)
        == FRAMES
    )
    assert sorted(frames_in(shuffled, session)) == FRAMES


@SESSIONS
def test_no_frame_is_lost_when_the_first_segments_change_places_and_there_is_no_syn(session):
    a, b, c, d = cut([10, 30, 120])
    assert frames_in([b, a, c, d], session) == FRAMES
    assert sorted(frames_in([d, c, b, a, a], session)) == FRAMES


@SESSIONS
def test_a_capture_that_starts_inside_a_frame_invents_none(session):
    assert frames_in(cut([50, 110], network=IPv6)[1:], session) == FRAMES[2:]


@SESSIONS
def test_a_hole_that_the_peer_has_acknowledged_costs_only_its_frame(session):
    a, _, c, d = cut([60, 70, 200])
    reply = segment(1, FRAMES[0], sport=PORT, dport=40000, ack=1200)
    assert frames_in([a, c, reply, d], session) == [FRAMES[0], FRAMES[0], *FRAMES[2:]]


def test_our_session_gives_what_waits_behind_a_hole_at_the_end():
    a, _, c = cut([60, 70])
    assert frames_in([a, c], FlyologySession) == [FRAMES[0], *FRAMES[2:]]


@SESSIONS
def test_ports_are_used_again(session):
    segments = [segment(999, flags="S"), *cut([60]), segment(2**30 - 1, flags="S"), *cut([60], 2**30)]
    assert frames_in(segments, session) == FRAMES * 2


def test_our_session_knows_a_new_connection_with_the_same_numbers():
    connection = [segment(999, flags="S"), *cut([60]), segment(1000 + len(STREAM), flags="FA")]
    assert frames_in(connection * 2, FlyologySession) == FRAMES * 2


def test_a_repeated_syn_does_not_repeat_the_stream():
    syn, (a, b) = segment(999, flags="S"), cut([60])
    assert frames_in([syn, a, syn, a, b], FlyologySession) == FRAMES


@pytest.mark.parametrize("session", [TCPSession, None])
def test_a_segment_may_hold_more_frames_than_scapy_can_stack(session):
    (packet,) = sniff(offline=[segment(1, STREAM * 200)], session=session)
    assert [bytes(frame) for frame in frames_of(packet)] == FRAMES * 200
    assert bytes(packet[TCP].payload) == STREAM * 200
    assert packet.summary().endswith("FlyologyMoreFrames")


def test_without_a_session_a_part_of_a_frame_stays_raw():
    whole, start, end = cut([48, 100])
    assert (Flyology in whole, type(start[TCP].payload), type(end[TCP].payload)) == (True, Raw, Raw)


def test_our_session_gives_packets_that_can_be_written():
    packets = sniff(offline=cut([20, 150]), session=FlyologySession)
    assert [bytes(Ether(bytes(packet))[Flyology]) for packet in packets] == FRAMES
