"""Assume what the recorder missed, so that the models can run from each image's start.

Only three things are assumed: what came before the capture began, what a Hole stands for, and the spawn and
handoff where the recorder cannot see them. Nothing is assumed to excuse a packet that is merely wrong.
"""

from collections.abc import Iterator
from functools import cache
from operator import attrgetter, itemgetter

from flyology_scapy.capture.events import Call, Descriptor, Hole, Running, Spawn, SpawnFailed
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import Compensation, Kind, Sender, sender_of
from flyology_sim.replay.tracks import Life, Packet, Track

Talk = tuple[Kind, ...]

_SEES_HANDOFFS = (Recorder.Strace, Recorder.Tap, Recorder.Model)
_LONGEST_TALK = 32


@cache
def _talks() -> tuple[Talk, ...]:
    """Every whole conversation of real peers, the untroubled ones first."""

    def walk(state: State, talk: Talk) -> Iterator[Talk]:
        rows = [row for row in TABLE.values() if row.state is state]
        for row in rows:
            yield from walk(row.next_state, (*talk, row.kind))
        if not rows:
            yield talk

    return tuple(walk(State.Spawned, ()))


def _numbered(talk: Talk) -> list[tuple[Kind, int]]:
    counts = [0, 0]
    numbered = []
    for kind in talk:
        counts[sender := sender_of(kind)] += 1
        numbered.append((kind, counts[sender]))
    return numbered


@cache
def _likeliest(seen: tuple[tuple[Kind, int], ...]) -> list[tuple[Kind, int]]:
    """The first conversation that holds the longest start of these frames, in their order."""

    def fit(talk: list[tuple[Kind, int]]) -> int:
        rest = iter(talk)
        return next((count for count, frame in enumerate(seen) if frame not in rest), len(seen))

    return max(map(_numbered, _talks()), key=fit)


def _payloads(track: Track, frames: list[Frame]) -> dict[Kind, bytes]:
    provision = track.provision
    for frame in frames:
        if not provision and isinstance(proof := decode_payload(frame.kind, frame.payload)[1], Proof):
            provision = Provision(topology_epoch=proof.epoch, digest=proof.digest)
    provision = provision or Provision()
    return {
        Kind.Provision: encode_payload(provision),
        Kind.Prepared_Message: encode_payload(provision.proof),
        Kind.Ready_Message: encode_payload(provision.proof),
        Kind.Compensation_Message: encode_payload(Compensation.Compensated),
    }


def _with_lost_frames(track: Track, authority: Authority, began_earlier: bool) -> Iterator[Packet]:
    frames = [frame for packet in track.packets if (frame := packet.frame)][:_LONGEST_TALK]
    talk = _likeliest(tuple((frame.kind, min(frame.sequence, _LONGEST_TALK)) for frame in frames))
    payloads, done = _payloads(track, frames), 0
    is_lost = [began_earlier, began_earlier]

    def assumed(packet: Packet, end: int) -> Iterator[Packet]:
        for kind, sequence in talk[done:end]:
            if is_lost[sender := sender_of(kind)]:
                yield packet.assume(sender, encode(Frame(kind, authority, sequence, payloads.get(kind, b""))))

    if began_earlier:
        first = (frames[0].kind, frames[0].sequence) if frames else (Kind.Drain_Message, 6)
        end = talk.index(first) if first in talk else 0
        yield from assumed(track.packets[0], end)
        done, is_lost = end, [False, False]
    for packet in track.packets:
        if type(packet.item) is Hole:
            is_lost[packet.sender] = True
        elif (frame := packet.frame) and (frame.kind, frame.sequence) in talk[done:]:
            end = talk.index((frame.kind, frame.sequence), done)
            yield from assumed(packet, end)
            done = end + 1
        yield packet


def _with_handoff(packets: list[Packet], is_blind: bool) -> Iterator[Packet]:
    is_due = not any(type(packet.item) is Descriptor for packet in packets)
    for index, packet in enumerate(packets):
        yield packet
        if is_due and (frame := packet.frame) and frame.kind is Kind.Capability_Ready:
            is_due = False
            if is_blind or not all(each.number for each in packets[index : index + 2]):
                yield packet.assume(Sender.Coordinator, Descriptor())


def _begins_here(track: Track) -> bool:
    first = track.packets[0]
    if isinstance(first.item, Spawn | SpawnFailed):
        return True
    frame = first.frame
    return frame is not None and (frame.kind, frame.sequence) == (Kind.Hello, 1)


def complete(life: Life) -> None:
    """Fill `life.packets`, and add the assumed packets to its tracks."""
    begun = [track for track in life.tracks if _begins_here(track)]
    first_id = begun[0].authority.upgrade if begun and begun[0].authority else None
    first_order = begun[0].packets[0].order if begun else None
    earlier: list[tuple[int, list[Packet]]] = []
    packets: list[Packet] = []
    for track in life.tracks:
        assert track.authority
        first, size = track.packets[0], len(track.packets)
        is_spawned = isinstance(first.item, Spawn | SpawnFailed)
        began_earlier = not _begins_here(track) and (
            type(first.item) is Running
            or first_id is None
            or first_order is None
            or first.order < first_order
            or track.authority.upgrade < first_id
        )
        if began_earlier or track.has_holes:
            track.packets = list(_with_lost_frames(track, track.authority, began_earlier))
        is_blind = not is_spawned and track.recorder not in _SEES_HANDOFFS
        if is_blind or len(track.packets) > size:
            track.packets = list(_with_handoff(track.packets, is_blind))
        if not is_spawned:
            track.packets.insert(0, first.assume(Sender.Coordinator, Spawn(*track.authority, 0, b"")))
        start = track.packets.index(first) if began_earlier else 0
        if began_earlier:
            earlier.append((track.authority.upgrade, track.packets[:start]))
        packets += track.packets[start:]
    life.began_earlier = bool(earlier)
    own = life.own.packets
    # Snapshots can be compared only from a known start.
    if own and not earlier and type(own[0].item) is Call and all(own[0].order < p.order for p in packets[:1]):
        packets += own
    packets.sort(key=attrgetter("order"))
    life.packets = [packet for _, past in sorted(earlier, key=itemgetter(0)) for packet in past]
    for packet in life.packets:
        packet.order, packet.time_ns = packets[0].order, packets[0].time_ns
    life.packets += packets
    for at, packet in enumerate(life.packets):
        packet.at = at
