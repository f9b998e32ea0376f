"""The one field list. It feeds -V, -T, -Y, the terminal UI and the Wireshark plugin."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from enum import IntEnum, StrEnum
from typing import NamedTuple

from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import EVENT_FIELDS, EventType
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol import wire
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.text import printable, wire_text

FRAME_PROTOCOL, EVENT_PROTOCOL = "flyology", "flyology_event"
COLUMN_PREFIX = "_ws.col."


Names = type[IntEnum]


class Type(StrEnum):
    protocol = "protocol"
    unsigned = "unsigned"
    packet = "packet number"
    seconds = "seconds"
    date = "date"
    bytes = "bytes"
    text = "text"


class Group(StrEnum):
    """Where a field comes from, which decides what it costs."""

    packet = "packet"  # one value for a packet, however many frames it completes
    frame = "frame"
    event = "event"
    channel = "channel"  # needs every earlier packet
    column = "column"  # likewise, and one value for a packet


class Field(NamedTuple):
    """`size` is an integer's, in bytes. A `generated` field has no bytes of its own."""

    name: str
    title: str
    type: Type
    group: Group
    size: int = 0
    names: Names | None = None
    generated: bool = False

    @property
    def is_stateful(self) -> bool:
        return self.group in (Group.channel, Group.column)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


def _on_the_wire(*layouts: wire.Layout) -> Iterator[Field]:
    """In an order that suits every layout, though two have a digest."""
    by_name = {field.name: field for layout in reversed(layouts) for field in layout.fields}
    for field in sorted(by_name.values(), key=lambda field: field.offset):
        kind = Type.unsigned if field.is_integer else Type.bytes
        yield Field(f"flyology.{field.name}", field.title, kind, Group.frame, field.size, field.names)


def _in_events() -> Iterator[Field]:
    for name, title, size, names in EVENT_FIELDS.values():
        yield Field(
            f"flyology_event.{name}", title, Type.unsigned if size else Type.text, Group.event, size, names
        )


def _derived(name: str, title: str, group: Group, names: Names) -> Field:
    return Field(f"flyology.{name}", title, Type.unsigned, group, 1, names, generated=True)


# In the order of the detail tree.
_FIELDS = (
    Field("frame.time", "Arrival Time", Type.date, Group.packet),
    Field("frame.time_epoch", "Epoch Time", Type.seconds, Group.packet),
    Field(
        "frame.time_delta",
        "Time delta from previous captured frame",
        Type.seconds,
        Group.packet,
        generated=True,
    ),
    Field(
        "frame.time_relative",
        "Time since reference or first frame",
        Type.seconds,
        Group.packet,
        generated=True,
    ),
    Field("frame.number", "Frame Number", Type.packet, Group.packet, 4),
    Field("frame.len", "Frame Length", Type.unsigned, Group.packet, 4),
    Field(FRAME_PROTOCOL, "Flyology", Type.protocol, Group.frame),
    *_on_the_wire(wire.HEADER),
    _derived("status", "Status", Group.frame, wire.Status),
    Field("flyology.payload", "Payload", Type.bytes, Group.frame),
    *_on_the_wire(*wire.PAYLOADS.values()),
    Field("flyology.failure", "Failure text", Type.text, Group.frame),
    _derived("payload_status", "Payload status", Group.frame, wire.Status),
    Field(EVENT_PROTOCOL, "Flyology event", Type.protocol, Group.event),
    Field("flyology_event.version", "Format version", Type.unsigned, Group.event, 1),
    Field("flyology_event.type", "Type", Type.unsigned, Group.event, 1, EventType),
    *_in_events(),
    _derived("sender", "Sender", Group.frame, wire.Sender),
    Field("flyology.channel", "Channel", Type.unsigned, Group.channel, 4, generated=True),
    _derived("phase", "Phase", Group.channel, Phase),
    Field("flyology.request_in", "Request in", Type.packet, Group.channel, 4, generated=True),
    Field("flyology.response_time", "Response time", Type.seconds, Group.channel, generated=True),
    Field("flyology.response_in", "Response in", Type.packet, Group.channel, 4, generated=True),
    Field("flyology.rule", "Rule", Type.text, Group.channel, generated=True),
    _derived("severity", "Severity", Group.channel, Severity),
    Field("_ws.col.Time", "Time column", Type.seconds, Group.packet),
    Field("_ws.col.Length", "Length column", Type.unsigned, Group.packet, 4),
    *(
        Field(COLUMN_PREFIX + name, f"{name} column", Type.text, Group.column)
        for name in ("Source", "Destination", "Protocol", "Info")
    ),
)
FIELDS = {field.name: field for field in _FIELDS}
# Wireshark 4.2 and later spell the columns in lower case.
_SPELLINGS = FIELDS | {name.lower(): field for name, field in FIELDS.items()}


def find_field(name: str) -> Field | None:
    return _SPELLINGS.get(name)


def field_named(name: str) -> Field:
    """Raises FlysharkError, naming the nearest field."""
    if field := find_field(name):
        return field
    by_short_name = [field.name for field in FIELDS.values() if field.short_name == name.lower()]
    nearest = by_short_name or get_close_matches(name.lower(), FIELDS, 1, 0.7)
    hint = f"did you mean {nearest[0]}?" if nearest else "'flyshark fields' lists them"
    raise FlysharkError(f'"{name[:80]}" is not a field; {hint}')


# Characters that drive a terminal, break a line or reorder text. They are listed, not taken from Python's
# Unicode tables, so that a field has the same value under every Python and in Wireshark.
ESCAPED_RANGES = (
    (0x00, 0x1F),
    (0x7F, 0x9F),
    (0x061C, 0x061C),
    (0x200B, 0x200F),
    (0x2028, 0x202E),
    (0x2060, 0x206F),
    (0xFEFF, 0xFEFF),
    (0xFFF9, 0xFFFB),
    (0xFFFE, 0xFFFF),
    (0xE0000, 0xE007F),
)
_ESCAPED = re.compile("[" + "".join(f"{chr(low)}-{chr(high)}" for low, high in ESCAPED_RANGES) + "]+")


def field_text(data: bytes) -> str:
    """The value of a text field: one line that is safe to show."""
    return _ESCAPED.sub(lambda found: printable(found[0]), wire_text(data))
