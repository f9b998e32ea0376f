"""Capture files in Scapy: the tags of link type 252, and writing packets that have none."""

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache, wraps
from typing import Any, ClassVar, Self

from scapy.config import conf
from scapy.fields import AnyField, XLongField, XStrField
from scapy.packet import Packet, Raw, bind_top_down
from scapy.utils import EDecimal, GenericPcapWriter

from flyology_scapy.capture.exported_pdu import (
    EVENT_DISSECTOR,
    FRAME_DISSECTOR,
    LINK_TYPE,
    TAG_HEAD,
    Tag,
    tags,
)
from flyology_scapy.capture.records import DEFAULT_CHANNEL, IMAGE_MASK, ORIGIN_SHIFT, Record
from flyology_scapy.layers.events import FlyologyEvent, FlyologyExit
from flyology_scapy.layers.fields import _Layer, integer_field
from flyology_scapy.layers.frames import Flyology, frames_of
from flyology_scapy.protocol.wire import Sender, sender_of

_NANOSECONDS_PER_SECOND = 10**9
_CONTENT: dict[bytes, type[Packet]] = {FRAME_DISSECTOR: Flyology, EVENT_DISSECTOR: FlyologyEvent}


def _tags_length(data: bytes) -> int:
    end = 0
    for tag, value in _each_tag(data):
        end += TAG_HEAD.size + len(value)
        if tag == Tag.End:
            break
    return end


def _each_tag(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + TAG_HEAD.size <= len(data):
        tag, length = TAG_HEAD.unpack_from(data, at)
        at += TAG_HEAD.size + length
        yield tag, data[at - length : at]


@lru_cache(maxsize=1024)
def _meaning(tag_bytes: bytes) -> tuple[bytes, int, Sender | None]:
    """The dissector name, the channel and the sender."""
    values = dict(_each_tag(tag_bytes))
    name = values.get(Tag.Dissector, b"").rstrip(b"\0")
    if Tag.Direction not in values:
        return name, DEFAULT_CHANNEL, None
    sender = Sender(any(values[Tag.Direction]))
    ends = [int.from_bytes(values.get(tag, b"")) & IMAGE_MASK for tag in (Tag.Source, Tag.Destination)]
    origin, image = reversed(ends) if sender else ends
    return name, origin << ORIGIN_SHIFT | image, sender


def _usual_sender(content: Packet) -> Sender:
    if isinstance(content, Flyology):
        return sender_of(content.kind)
    return Sender.Agent if FlyologyExit in content else Sender.Coordinator


class ExportedPDU(_Layer):
    """Any packet of link type 252. Tags as we write them dissect as FlyologyTags; others are kept whole."""

    name = "Exported PDU"
    fields_desc: ClassVar[list[AnyField]] = [XStrField("tags", TAG_HEAD.pack(Tag.End, 0))]

    @classmethod
    def dispatch_hook(cls, _pkt: bytes = b"", *args: Any, **kwargs: Any) -> type[Packet]:
        if not _pkt:
            return cls
        tag_bytes = bytes(_pkt[: _tags_length(_pkt)])
        name, channel, sender = _meaning(tag_bytes)
        ours = sender is not None and tag_bytes == tags(channel, sender, name == EVENT_DISSECTOR)
        return FlyologyTags if ours else ExportedPDU

    def meaning(self) -> tuple[bytes, int, Sender]:
        name, channel, sender = _meaning(self.self_build())
        return name, channel, _usual_sender(self.payload) if sender is None else sender

    def do_dissect(self, s: bytes) -> bytes:
        tag_bytes = s[: _tags_length(s)]
        self.dissected(tag_bytes, self._values(tag_bytes))
        return s[len(tag_bytes) :]

    def _values(self, tag_bytes: bytes) -> dict[str, Any]:
        return {"tags": tag_bytes}

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        return _CONTENT.get(_meaning(self.raw_packet_cache or self.self_build())[0], Raw)

    def describe(self) -> str:
        return "Exported PDU"

    def answers(self, other: Packet) -> int:
        if isinstance(other, ExportedPDU) and self.meaning()[1] != other.meaning()[1]:
            return False
        return isinstance(self.payload, Flyology) and self.payload.answers(other)

    # The writer compares a packet with `original`, to correct the length on the wire after an edit.
    def copy(self) -> Self:
        clone = super().copy()
        clone.original = self.original
        return clone

    def clone_with(self, payload: Any = None, **kargs: Any) -> Any:
        clone = super().clone_with(payload, **kargs)
        clone.original = self.original
        return clone


class FlyologyTags(ExportedPDU):
    """Whose frame or event this is. Unless it is given, the sender is the usual one for the kind."""

    name = "Flyology tags"
    fields_desc: ClassVar[list[AnyField]] = [
        integer_field("is_event", 0, 1, None),
        XLongField("channel", DEFAULT_CHANNEL),
        integer_field("sender", None, 1, Sender),
    ]

    def _values(self, tag_bytes: bytes) -> dict[str, Any]:
        name, channel, sender = _meaning(tag_bytes)
        return {"is_event": int(name == EVENT_DISSECTOR), "channel": channel, "sender": int(sender or 0)}

    def _sender(self) -> int:
        return _usual_sender(self.payload) if self.sender is None else int(self.sender)

    def self_build(self) -> bytes:
        return self.raw_packet_cache or tags(int(self.channel), self._sender(), bool(self.is_event))

    def describe(self) -> str:
        sender = _usual_sender(self.payload).name if self.sender is None else self.shown("sender")
        return f"{sender} on {self.shown('channel')}"


def from_record(record: Record) -> Packet:
    packet = FlyologyTags(tags(record.channel, record.sender, record.is_event) + record.data)
    packet.time = EDecimal(Decimal(record.time_ns) / _NANOSECONDS_PER_SECOND)
    return packet


def to_record(packet: Packet) -> Record:
    """The record of a packet from a capture file, or of a bare frame or event."""
    packet = next(iter(packet))
    tagged = _tagged(packet) if isinstance(packet, Flyology | FlyologyEvent) else packet
    if not isinstance(tagged, ExportedPDU) or (meaning := tagged.meaning())[0] not in _CONTENT:
        raise ValueError(f"not a Flyology frame or event: {packet.summary()}")
    name, channel, sender = meaning
    time_ns = round(Decimal(str(packet.time)) * _NANOSECONDS_PER_SECOND)
    return Record(time_ns, channel, sender, name == EVENT_DISSECTOR, bytes(tagged.payload))


def _tagged(content: Packet) -> Packet:
    tagged: Packet = FlyologyTags() / content
    tagged.time, tagged.comments = content.time, content.comments
    return tagged


def _as_written(packet: object) -> Iterator[object]:
    if isinstance(packet, Flyology) and Flyology in packet.payload:
        yield from map(_tagged, frames_of(packet))  # the format has one frame in a packet
    elif isinstance(packet, Flyology | FlyologyEvent):
        yield _tagged(packet)
    elif (
        isinstance(packet, ExportedPDU) and packet.wirelen and (growth := len(packet) - len(packet.original))
    ):
        # A stale length would say that the capture has cut the packet short.
        resized = packet.copy()
        resized.wirelen = packet.wirelen + growth
        yield resized
    else:
        yield packet


_write_packet = GenericPcapWriter.write_packet


@wraps(_write_packet)
def _write_tagged(writer: GenericPcapWriter, packet: Any, *args: Any, **kwargs: Any) -> None:
    is_exported = getattr(writer, "linktype", None) == LINK_TYPE
    written: Any
    for written in _as_written(packet) if is_exported else [packet]:
        _write_packet(writer, written, *args, **kwargs)


bind_top_down(FlyologyTags, FlyologyEvent, is_event=1)
conf.l2types.register(LINK_TYPE, ExportedPDU)
for _layer in (FlyologyTags, Flyology, FlyologyEvent):
    conf.l2types.register_layer2num(LINK_TYPE, _layer)
# Scapy writes bytes(packet) and offers no hook, but a frame needs tags in a file and none on a socket.
GenericPcapWriter.write_packet = _write_tagged  # type: ignore[method-assign,assignment]
