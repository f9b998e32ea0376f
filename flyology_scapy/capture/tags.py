"""Records out of packets of link type 252."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import SENDER_OF_KIND, SLACK, Batch, Ints, Mask, Octets, gather
from flyology_scapy.capture.events import Hole, encode_event
from flyology_scapy.capture.exported_pdu import (
    EVENT_DISSECTOR,
    FRAME_DISSECTOR,
    NAME_TAGS,
    TAG_HEAD,
    Tag,
    tags,
)
from flyology_scapy.capture.pcap.packets import Packets
from flyology_scapy.capture.records import ORIGIN_PREFIX, ORIGIN_SHIFT
from flyology_scapy.protocol.wire import KIND_OFFSET, Sender

MAXIMUM_TAGS = 64
SNAPPED = b"cut off by the capture's snap length"

_SOURCE_PORT_TAG, _DESTINATION_PORT_TAG = 25, 26
_VALUE_TAGS = (Tag.Source, Tag.Destination, Tag.Direction, _SOURCE_PORT_TAG, _DESTINATION_PORT_TAG)
_NO_DIRECTION = 0xFFFF_FFFF
# What follows the name in our own files: three tags, each with its value, and the end tag.
_OWN_WORDS = np.frombuffer(tags(0, 0, False)[len(NAME_TAGS[False]) :], ">u4")


class _Tagged(NamedTuple):
    is_ours: Mask
    is_event: Mask
    tags_length: Ints
    source: NDArray[np.uint32]
    destination: NDArray[np.uint32]
    direction: NDArray[np.uint32]


def tagged_records(packets: Packets) -> tuple[Batch, Mask]:
    """The records, and which of the packets they are."""
    tagged = _as_we_write(packets)
    if len(others := np.flatnonzero(~tagged.is_ours)):
        columns: tuple[NDArray[Any], ...] = tagged
        for column, values in zip(columns, _in_any_order(packets.take(others)), strict=True):
            column[others] = values
    is_ours, is_event, tags_length, source, destination, sender = tagged
    from_agent = sender == Sender.Agent
    origin, image = np.where(from_agent, destination, source), np.where(from_agent, source, destination)
    batch = Batch(
        packets.buffer,
        start=packets.start + tags_length,
        length=packets.length - tags_length,
        time_ns=packets.time_ns,
        channel=origin.astype(np.uint64) << ORIGIN_SHIFT | image,
        sender=from_agent,
        is_event=is_event,
        number=packets.number,
        file=packets.file,
    )
    if packets.missing.any():
        _replace_with_holes(batch, packets.missing * is_ours)
    return batch.take(is_ours), is_ours


def _starts_with(buffer: Octets, starts: Ints, prefix: bytes) -> Mask:
    found = np.ones(len(starts), np.bool_)
    for offset in {*range(0, len(prefix) - 8, 8), len(prefix) - 8}:
        found &= gather(buffer, starts + offset, "<u8") == int.from_bytes(
            prefix[offset : offset + 8], "little"
        )
    return found


def _as_we_write(packets: Packets) -> _Tagged:
    buffer, start = packets.buffer, packets.start
    is_frame = _starts_with(buffer, start, NAME_TAGS[False])
    is_event = ~is_frame
    is_event[is_event] = _starts_with(buffer, start[is_event], NAME_TAGS[True])
    name_length = len(NAME_TAGS[False]) + is_event * (len(NAME_TAGS[True]) - len(NAME_TAGS[False]))
    words = gather(buffer, start + name_length, f"V{_OWN_WORDS.nbytes}").view(">u4")
    words = words.reshape(-1, len(_OWN_WORDS)).T.astype(np.uint32, order="C")
    source, destination, direction = words[1::2]
    tags_length = name_length + _OWN_WORDS.nbytes
    is_ours = (is_frame | is_event) & (words[::2] == _OWN_WORDS[::2, None]).all(axis=0)
    is_ours &= (direction <= Sender.Agent) & (tags_length <= packets.length)
    return _Tagged(is_ours, is_event, tags_length, source, destination, direction)


def _in_any_order(packets: Packets) -> _Tagged:
    buffer, count = packets.buffer, len(packets)
    at, end = packets.start.copy(), packets.start + packets.length
    values = {
        tag: np.full(count, _NO_DIRECTION if tag == Tag.Direction else 0, np.uint32) for tag in _VALUE_TAGS
    }
    name_at, name_length = np.zeros((2, count), np.int64)
    ended = np.zeros(count, np.bool_)
    rows = np.arange(count)
    for _ in range(MAXIMUM_TAGS):
        if not len(rows):
            break
        value_at = at[rows] + TAG_HEAD.size
        head = gather(buffer, at[rows], ">u4").astype(np.int64)
        tag, length = head >> 16, head & 0xFFFF
        whole = value_at + length <= end[rows]
        at[rows] = np.minimum(value_at + length, end[rows])
        for wanted, column in values.items():
            found = whole & (head == wanted << 16 | 4)
            column[rows[found]] = gather(buffer, value_at[found], ">u4")
        found = whole & (tag == Tag.Dissector)
        name_at[rows[found]], name_length[rows[found]] = value_at[found], length[found]
        ended[rows] = whole & (tag == Tag.End)
        rows = rows[whole & (tag != Tag.End)]

    def named(name: bytes) -> Mask:
        stops: Mask = (name_length == len(name)) | (name_length > len(name)) & (
            buffer[name_at + len(name)] == 0
        )
        return stops & _starts_with(buffer, name_at, name)

    is_event = named(EVENT_DISSECTOR)
    is_ours = (is_event | named(FRAME_DISSECTOR)) & (ended | (packets.missing > 0))
    source, destination, direction, source_port, destination_port = values.values()
    from_origin, to_origin = source >> 24 >= ORIGIN_PREFIX, destination >> 24 >= ORIGIN_PREFIX
    by_kind = SENDER_OF_KIND[buffer[at + KIND_OFFSET]] * (at + KIND_OFFSET < end)
    implied = np.where(is_event, to_origin & ~from_origin, by_kind)
    sender = np.where(direction <= Sender.Agent, direction, implied)
    # Between real addresses, as Wireshark exports them, only the ports tell connections apart.
    foreign = ~(from_origin | to_origin)
    source ^= (source_port << 16 | destination_port) * (foreign & (sender == Sender.Agent))
    destination ^= (destination_port << 16 | source_port) * (foreign & (sender == Sender.Coordinator))
    return _Tagged(is_ours, is_event, at - packets.start, source, destination, sender)


def _replace_with_holes(batch: Batch, missing: Ints) -> None:
    """What is left of a snapped record must not pass for a short frame that a peer sent."""
    rows = np.flatnonzero(missing)
    lost = np.minimum(batch.length[rows] + missing[rows], 0xFFFF_FFFF) * ~batch.is_event[rows]
    lengths, which = np.unique(lost, return_inverse=True)
    holes = b"".join(encode_event(Hole(length, SNAPPED)) for length in lengths.tolist())
    size = len(encode_event(Hole(0, SNAPPED)))
    batch.start[rows], batch.length[rows], batch.is_event[rows] = len(batch.buffer) + which * size, size, True
    batch.buffer = np.concatenate([batch.buffer, np.frombuffer(holes + bytes(SLACK), np.uint8)])
