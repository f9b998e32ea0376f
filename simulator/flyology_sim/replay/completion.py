"""Assume what the recorder missed, so that the models can run from each image's start.

Only three things are assumed: what came before the capture began, what a Hole stands for, and the spawn and
handoff where the recorder cannot see them. Nothing is assumed to excuse a packet that is merely wrong.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from operator import attrgetter

from flyology_scapy.analysis.check.channel import SEES_PROCESSES
from flyology_scapy.capture.events import Call, Descriptor, Hole, Running, Spawn, SpawnFailed
from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.frame import Frame, encode
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import Compensation, Kind, Sender, sender_of
from flyology_sim.replay.agents import Agents
from flyology_sim.replay.tracks import Life, Packet, Track, kind_of

Talk = tuple[tuple[Kind, int], ...]  # each frame's kind and sequence

_LONGEST_TALK = 32
_TALKS_TRIED = 16
_FIRST_DRAIN = (Kind.Drain_Message, 6)  # all before it is the life of an active image


@cache
def _talks() -> tuple[Talk, ...]:
    """Every whole conversation of real peers, the untroubled ones first."""

    def walk(state: State, talk: Talk) -> Iterator[Talk]:
        rows = [row for row in TABLE.values() if row.state is state]
        for row in rows:
            sequence = 1 + sum(sender_of(kind) is row.sender for kind, _ in talk)
            yield from walk(row.next_state, (*talk, (row.kind, sequence)))
        if not rows:
            yield talk

    return tuple(walk(State.Spawned, ()))


@lru_cache(maxsize=1024)
def _fitting(seen: Talk) -> list[Talk]:
    """The conversations that hold the longest start of these frames, each cut after the last of them."""

    def held(talk: Talk) -> tuple[int, Talk]:
        end = 0
        for count, frame in enumerate(seen):
            if frame not in talk[end:]:
                return count, talk[:end]
            end = talk.index(frame, end) + 1
        return len(seen), talk[:end]

    fits = list(map(held, _talks()))
    most = max(count for count, _ in fits)
    talks = dict.fromkeys(talk for count, talk in fits if count == most)
    return sorted(talks, key=lambda talk: sum(kind is Kind.Drain_Message for kind, _ in talk))[:_TALKS_TRIED]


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


def _versions(track: Track, began_earlier: bool) -> Iterator[list[Packet]]:
    """The track's packets, with each likely filling of what was lost."""
    authority, recorded = track.authority, track.recorded
    assert authority
    frames = [frame for packet in recorded if (frame := packet.frame)][:_LONGEST_TALK]
    seen = tuple((frame.kind, frame.sequence) for frame in frames) or (_FIRST_DRAIN,)
    payloads = _payloads(track, frames)

    def assumed(at: Packet, lost: Talk, senders: set[Sender]) -> Iterator[Packet]:
        for kind, sequence in lost:
            if (sender := sender_of(kind)) in senders:
                yield at.assume(sender, encode(Frame(kind, authority, sequence, payloads.get(kind, b""))))

    for talk in _fitting(seen):
        done = talk.index(seen[0]) if began_earlier and talk else 0
        packets, holed = list(assumed(recorded[0], talk[:done], set(Sender))), set()
        for packet in recorded:
            if type(packet.item) is Hole:
                holed.add(packet.sender)
            elif (frame := packet.frame) and (frame.kind, frame.sequence) in talk[done:]:
                end = talk.index((frame.kind, frame.sequence), done)
                packets += assumed(packet, talk[done:end], holed)
                done = end + 1
            packets.append(packet)
        yield packets


def _with_unseen_events(track: Track, packets: list[Packet]) -> list[Packet]:
    assert track.authority
    first = track.recorded[0]
    is_spawned = isinstance(first.item, Spawn | SpawnFailed)
    is_blind = not is_spawned and track.recorder not in SEES_PROCESSES
    if is_spawned and packets is track.recorded:
        return packets
    whole = [] if is_spawned else [first.assume(Sender.Coordinator, Spawn(*track.authority, 0, b""))]
    is_due = not any(type(packet.item) is Descriptor for packet in packets)
    for index, packet in enumerate(packets):
        whole.append(packet)
        if is_due and type(packet.item) is bytes and kind_of(packet.item) is Kind.Capability_Ready:
            is_due = False
            if is_blind or not all(each.number for each in packets[index : index + 2]):
                whole.append(packet.assume(Sender.Coordinator, Descriptor()))
    return whole


def _fill(track: Track, began_earlier: bool, agents: Agents, guess: int) -> None:
    """Take the `guess`-th version that the model agent can give, or the last such, or else the first."""
    track.packets = track.recorded
    if not (began_earlier or track.has_holes):
        track.packets = _with_unseen_events(track, track.recorded)
        return
    versions = [_with_unseen_events(track, packets) for packets in _versions(track, began_earlier)]
    possible = []
    for track.packets in versions:
        if agents.infer(track)[1] is None:
            possible.append(track.packets)
            if len(possible) > guess:
                break
    track.packets = possible[-1] if possible else versions[0]


def _begins_here(track: Track) -> bool:
    first = track.recorded[0]
    if isinstance(first.item, Spawn | SpawnFailed):
        return True
    frame = first.frame
    return frame is not None and (frame.kind, frame.sequence) == (Kind.Hello, 1)


def _upgrade_of(track: Track) -> int:
    return track.authority.upgrade if track.authority else 0


def _began_earlier(track: Track, first_begun: Track | None) -> bool:
    if _begins_here(track):
        return False
    if first_begun is None or type(track.recorded[0].item) is Running:
        return True
    return track.recorded[0].order < first_begun.recorded[0].order or _upgrade_of(track) < _upgrade_of(
        first_begun
    )


def _past_of(tracks: list[Track]) -> list[Packet]:
    """What is assumed before the capture: each image's start in turn, and then any drain under way."""
    starts: list[Packet] = []
    drains: list[Packet] = []
    for track in sorted(tracks, key=_upgrade_of):
        part = starts
        for packet in track.packets[: track.packets.index(track.recorded[0])]:
            if type(packet.item) is bytes and kind_of(packet.item) is Kind.Drain_Message:
                part = drains
            part.append(packet)
    return starts + drains


def complete(life: Life, agents: Agents, guess: int = 0) -> None:
    """Fill `life.packets`, and each track's. A later `guess` gives the first image a less likely past."""
    first_begun = next(filter(_begins_here, life.tracks), None)
    earlier: list[Track] = []
    packets: list[Packet] = []
    for track in life.tracks:
        began_earlier = _began_earlier(track, first_begun)
        _fill(track, began_earlier, agents, guess if track is life.tracks[0] else 0)
        packets += track.packets[track.packets.index(track.recorded[0]) :] if began_earlier else track.packets
        if began_earlier:
            earlier.append(track)
    life.began_earlier = bool(earlier)
    own = life.own.recorded
    # Snapshots can be compared only from a known start.
    if own and not earlier and type(own[0].item) is Call and all(own[0].order < p.order for p in packets[:1]):
        packets += own
    packets.sort(key=attrgetter("order"))
    life.packets = _past_of(earlier)
    for packet in life.packets:
        packet.order, packet.time_ns = packets[0].order, packets[0].time_ns
    life.packets += packets
    for at, packet in enumerate(life.packets):
        packet.at = at
