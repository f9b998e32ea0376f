"""Wire faults in the simulator's own captures. No other recorder's are excused: real lanes damage nothing."""

from collections.abc import Iterator
from operator import attrgetter

from flyology_scapy.capture.events import Call, Close, Return, Spawn
from flyology_scapy.capture.records import IMAGE_MASK, Recorder
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender
from flyology_sim.hosts.virtual import FIRST_PID
from flyology_sim.replay.tracks import Life, Track, kind_of


def damageable_tracks(life: Life) -> frozenset[Track]:
    """The simulated images on which an operation failed. Damage that had no effect is not looked for."""
    if life.own.recorder is not Recorder.Model:
        return frozenset()
    found: set[Track] = set()
    involved: set[Track] = set()
    for packet in sorted({*life.packets, *life.own.recorded}, key=attrgetter("order")):
        item = packet.item
        if type(item) is Call:
            involved = set()
        elif type(item) is Return and item.exception_name:
            found |= involved
        elif packet.number and isinstance(item, bytes | Close):
            involved.add(packet.track)
    return frozenset(filter(_is_virtual, found))


def _is_virtual(track: Track) -> bool:
    spawn = track.packets[0].item
    return type(spawn) is Spawn and spawn.pid == FIRST_PID + (track.channel & IMAGE_MASK)


def may_repeat(track: Track) -> bool:
    """A repeated frame poisons the channel, so no Failure_Message comes of it."""
    return Kind.Failure_Message not in map(kind_of, frames_from(track, Sender.Agent))


def occurrence_of(kind: Kind, earlier: list[bytes]) -> int:
    return 1 + sum(kind_of(data) is kind for data in earlier)


def frames_from(track: Track, sender: Sender) -> list[bytes]:
    return [p.item for p in track.packets if p.sender is sender and type(p.item) is bytes]


def damages(meant: bytes | None, earlier: list[bytes], recorded: bytes) -> Iterator[WireFault]:
    """The faults that could put `recorded` on the wire after `earlier`, when `meant` was to be sent."""
    if earlier and recorded == earlier[-1] and (kind := kind_of(recorded)):
        yield WireFault("repeat", kind, occurrence_of(kind, earlier[:-1]))
    if meant is None:
        return
    kind = Kind(meant[KIND_OFFSET])
    occurrence = occurrence_of(kind, earlier)
    changed = [(at, a ^ b) for at, (a, b) in enumerate(zip(meant, recorded, strict=False)) if a != b]
    if len(changed) == 1:
        yield WireFault("corrupt", kind, occurrence, *changed[0])
    elif not changed and len(recorded) < len(meant):
        yield WireFault("cut", kind, occurrence, len(recorded))
    yield WireFault("drop", kind, occurrence)
