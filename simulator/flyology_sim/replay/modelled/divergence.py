"""A packet at which `check` finds an error, and what the model sends in its place."""

from typing import NamedTuple

from flyology_scapy.analysis.check.observations import Sign
from flyology_scapy.analysis.check.path import Leg
from flyology_scapy.analysis.check.results import Finding
from flyology_scapy.capture.events import Carried, Descriptor
from flyology_scapy.model.agent import may_reply
from flyology_scapy.model.steps import Deed
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import Kind, Sender, sender_of
from flyology_sim.images import DescriptorFault
from flyology_sim.replay.cues import record_in
from flyology_sim.replay.tracks import TrackPacket, kind_of, occurrence_of

_ANSWERS = [kind for kind in Kind if sender_of(kind) is Sender.Agent and kind is not Kind.Failure_Message]


class Divergence(NamedTuple):
    """`expected` is None where the model sends nothing there."""

    packet: TrackPacket
    finding: Finding
    expected: bytes | Descriptor | None


def expected_for(packet: TrackPacket, leg: Leg) -> bytes | Descriptor | None:
    states = [leg.route.entry]
    for stretch, place in zip(leg.route.stretches, leg.episode.places, strict=False):
        sign, image = stretch.observation[:2]
        record = record_in(stretch)
        states += (step.state for step in stretch.steps if step is not record)
        if place.order != packet.order or sign not in (Sign.Command, Sign.Handoff, Sign.Reply):
            states += (step.state for step in stretch.steps[-1:])
        elif sign is Sign.Reply:
            # Once an image has left the table, its slot no longer says where it was.
            slots = [slot for state in states for slot in state.slots if slot.image == image]
            slot = next((each for each in reversed(slots) if each.conversation is not None), None)
            kinds = (stretch.observation.kind, *_ANSWERS)
            kind = next((each for each in kinds if slot and each and may_reply(slot, each)), None)
            return _other_frame(packet, kind, slot.replies + 1) if slot and kind else None
        elif record and record.act and record.act.deed is Deed.Command:
            return _other_frame(packet, Kind(record.act.kind), record.act.sequence)
        elif record and record.act and record.act.deed is Deed.Handoff:
            return Descriptor(1, Carried.Listener)
    return None


def _other_frame(packet: TrackPacket, kind: Kind, sequence: int) -> bytes | None:
    frame = packet.track.healthy_frame(kind, sequence)
    return None if frame == packet.item else frame


def fault_behind(divergence: Divergence) -> WireFault | DescriptorFault | None:
    """Damage on a lane that would give this packet."""
    packet, _, meant = divergence
    recorded = packet.item
    if type(recorded) is Descriptor and type(meant) is Descriptor:
        return DescriptorFault((recorded.carried,) * recorded.descriptors, recorded.marker)
    if type(recorded) is not bytes:
        return None
    before = packet.track.packets[: packet.track.packets.index(packet)]
    earlier = [each.item for each in before if each.sender is packet.sender and type(each.item) is bytes]
    if earlier and recorded == earlier[-1] and (kind := kind_of(recorded)):
        return WireFault("repeat", kind, occurrence_of(kind, earlier[:-1]))
    if type(meant) is not bytes or not (kind := kind_of(meant)):
        return None
    occurrence = occurrence_of(kind, earlier)
    changed = [(at, a ^ b) for at, (a, b) in enumerate(zip(meant, recorded, strict=False)) if a != b]
    if len(changed) == 1:
        return WireFault("corrupt", kind, occurrence, *changed[0])
    if not changed and len(recorded) < len(meant):
        return WireFault("cut", kind, occurrence, len(recorded))
    return None
