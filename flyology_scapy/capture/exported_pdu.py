"""The capture format: pcapng with link type 252, and a record's channel and sender in tags.

Writing one record needs nothing heavy, so the tap can use this module.
"""

from enum import IntEnum
from struct import Struct

from flyology_scapy.capture.events import FORMAT_VERSION
from flyology_scapy.capture.records import IMAGE_MASK, ORIGIN_SHIFT, Record

LINK_TYPE = 252
FRAME_DISSECTOR = b"flyology"
EVENT_DISSECTOR = b"flyology_event"

SECTION_BLOCK = 0x0A0D0D0A
INTERFACE_BLOCK = 1
ENHANCED_PACKET_BLOCK = 6
BYTE_ORDER_MAGIC = 0x1A2B3C4D


class Tag(IntEnum):
    End = 0
    Dissector = 12
    Source = 20
    Destination = 21
    Direction = 35


TAG_HEAD = Struct(">HH")
_ADDRESS_TAGS = Struct(">HHIHHIHHIHH")
_PACKET_HEAD = Struct("<IIIIIII")


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _name_tag(name: bytes) -> bytes:
    return TAG_HEAD.pack(Tag.Dissector, len(_padded(name))) + _padded(name)


NAME_TAGS = (_name_tag(FRAME_DISSECTOR), _name_tag(EVENT_DISSECTOR))  # indexed by is_event


def tags(channel: int, sender: int, is_event: bool) -> bytes:
    """The source is the sender's address. The direction is the sender: 0 is sent, 1 is received."""
    origin, image = channel >> ORIGIN_SHIFT, channel & IMAGE_MASK
    source, destination = (image, origin) if sender else (origin, image)
    return NAME_TAGS[is_event] + _ADDRESS_TAGS.pack(
        Tag.Source, 4, source, Tag.Destination, 4, destination, Tag.Direction, 4, sender, Tag.End, 0
    )


def packet_block(record: Record) -> bytes:
    packet = tags(record.channel, record.sender, record.is_event) + record.data
    size = _PACKET_HEAD.size + len(packet) + -len(packet) % 4 + 4
    high, low = divmod(record.time_ns, 1 << 32)
    head = _PACKET_HEAD.pack(ENHANCED_PACKET_BLOCK, size, 0, high, low, len(packet), len(packet))
    return head + _padded(packet) + size.to_bytes(4, "little")


def _block(block_type: int, body: bytes, option: int, value: bytes) -> bytes:
    body += Struct("<HH").pack(option, len(value)) + _padded(value) + bytes(4)
    size = (len(body) + 12).to_bytes(4, "little")
    return block_type.to_bytes(4, "little") + size + body + size


_APPLICATION_OPTION, _RESOLUTION_OPTION, _NANOSECONDS = 4, 9, b"\x09"

# A section with one interface. It may stand anywhere between blocks, so files can be concatenated.
FILE_HEADER = _block(
    SECTION_BLOCK,
    Struct("<IHHq").pack(BYTE_ORDER_MAGIC, 1, 0, -1),
    _APPLICATION_OPTION,
    b"flyshark capture format %d" % FORMAT_VERSION,
) + _block(INTERFACE_BLOCK, Struct("<HHI").pack(LINK_TYPE, 0, 0), _RESOLUTION_OPTION, _NANOSECONDS)
