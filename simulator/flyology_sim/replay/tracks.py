"""A capture, sorted by image."""

from collections.abc import Container, Iterable

from flyology_scapy.capture.events import (
    Call,
    Close,
    Event,
    Exit,
    Return,
    Running,
    Spawn,
    SpawnFailed,
    authority_of,
    decode_common_event,
)
from flyology_scapy.capture.records import IMAGE_MASK, Record
from flyology_scapy.protocol.frame import Authority, Frame, decode, encode
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import KIND_OFFSET, Compensation, Kind, Sender

_KINDS = {bytes([kind]): kind for kind in Kind}


def kind_of(data: bytes) -> Kind | None:
    """What the bytes claim to be, valid or not."""
    return _KINDS.get(data[KIND_OFFSET : KIND_OFFSET + 1])


def frame_of(item: object) -> Frame | None:
    if type(item) is not bytes:
        return None
    status, frame = decode(item)
    return None if status else frame


def occurrence_of(kind: Kind, earlier: list[bytes]) -> int:
    return 1 + sum(kind_of(data) is kind for data in earlier)


class TrackPacket:
    """A record. `order` counts within the capture.

    An assumed packet stands for one that the recorder missed. It has `number` 0, and the order of the record
    that it comes before.
    """

    __slots__ = ("file", "item", "number", "order", "sender", "time_ns", "track")

    def __init__(
        self, order: int, time_ns: int, file: int, number: int, sender: Sender, item: bytes | Event,
        track: "Track",
    ) -> None:  # fmt: skip
        self.order, self.time_ns, self.file, self.number = order, time_ns, file, number
        self.sender, self.item, self.track = sender, item, track

    @property
    def frame(self) -> Frame | None:
        return frame_of(self.item)


class Track:
    """One image's packets. `number` counts images from 1, and is 0 for a coordinator's own events."""

    __slots__ = ("authority", "channel", "number", "packets")

    def __init__(self, channel: int, number: int = 0, authority: Authority | None = None) -> None:
        self.channel, self.number, self.authority = channel, number, authority
        self.packets: list[TrackPacket] = []

    @property
    def coordinator(self) -> tuple[int, int]:
        """Its process and its id."""
        return self.channel & ~IMAGE_MASK, self.authority.coordinator if self.authority else 0

    @property
    def is_over(self) -> bool:
        return any(isinstance(packet.item, Close | Exit) for packet in self.packets)

    @property
    def executable(self) -> bytes:
        first = self.packets[0].item
        return first.executable if isinstance(first, Spawn | SpawnFailed) else b""

    @property
    def provision(self) -> Provision | None:
        """If the capture lacks it, a proof shows part of it."""
        for packet in self.packets:
            match (frame := packet.frame) and decode_payload(frame.kind, frame.payload)[1]:
                case Provision() as provision:
                    return provision
                case Proof(epoch, digest):
                    return Provision(topology_epoch=epoch, digest=digest)
        return None

    def frames_from(self, sender: Sender) -> list[bytes]:
        return [each.item for each in self.packets if each.sender is sender and type(each.item) is bytes]

    def healthy_frame(self, kind: Kind, sequence: int) -> bytes:
        """As a real peer would send it on this channel."""
        assert self.authority
        payload = b""
        if kind in (Kind.Provision, Kind.Prepared_Message, Kind.Ready_Message):
            provision = self.provision or Provision()
            payload = encode_payload(provision if kind is Kind.Provision else provision.proof)
        elif kind is Kind.Compensation_Message:
            payload = encode_payload(Compensation.Compensated)
        return encode(Frame(kind, self.authority, sequence, payload))


def tracks_in(records: Iterable[Record], starts: Container[int]) -> tuple[list[Track], list[TrackPacket]]:
    """The images, and all packets in order. `starts` has the order of each transaction's first record."""
    tracks: list[Track] = []
    packets: list[TrackPacket] = []
    current: dict[int, Track] = {}
    own: dict[tuple[int, int], Track] = {}
    for order, (time_ns, channel, sender, is_event, data, number, file) in enumerate(records):
        item = decode_common_event(data) if is_event else data
        if item is None:
            continue
        track = current.get(channel)
        if type(item) is Call or type(item) is Return:
            key = channel, item.coordinator
            track = own.get(key) or own.setdefault(key, Track(channel, 0, authority_of(item)))
        elif track is None or order in starts:  # a pid or a port may come round again
            tracks.append(track := Track(channel, len(tracks) + 1))
            current[channel] = track
        if track.authority is None:
            if isinstance(item, Spawn | SpawnFailed | Running):
                track.authority = authority_of(item)
            elif frame := frame_of(item):
                track.authority = frame.authority
        packets.append(TrackPacket(order, time_ns, file, number or order + 1, sender, item, track))
        track.packets.append(packets[-1])
    return tracks, packets
