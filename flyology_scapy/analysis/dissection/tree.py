"""One record's detail tree, with the bytes of each field."""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.analysis.channel import Breach
from flyology_scapy.analysis.dissection.dissected import Dissected
from flyology_scapy.analysis.dissection.fields import COLUMN_PREFIX, FIELDS, Field, Group, Type
from flyology_scapy.analysis.dissection.printing import label_printer, value_printer
from flyology_scapy.capture.events import EVENT_FIELDS, PREFIX_LENGTH
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, PAYLOADS

_IN_TREE = [field for field in FIELDS.values() if not field.name.startswith(COLUMN_PREFIX)]
PACKET_FIELDS = [field for field in _IN_TREE if field.group is Group.packet]
RECORD_FIELDS = [
    field for field in _IN_TREE if field.group is not Group.packet
]  # each protocol, then its fields


class Detail(NamedTuple):
    """`offset` and `size` are within the record's bytes; a generated field has size 0."""

    label: str
    field: Field | None = None
    value: str = ""  # as -T fields prints it
    offset: int = 0
    size: int = 0
    children: tuple["Detail", ...] = ()


def packet_heading(number: int, length: int) -> str:
    return f"Frame {number}: {length} bytes on wire ({length * 8} bits)"


def finding_label(breach: Breach) -> str:
    return f"[Expert Info ({breach.rule.severity.name.capitalize()}): {breach.rule.id}: {breach.message}]"


def details(dissected: Dissected, row: int) -> tuple[Detail, Detail]:
    """The packet's branch, and the frame's or the event's."""
    one = dissected.take(slice(row, row + 1))
    places = dict(_places_in_event(one) if one.batch.is_event[0] else _places_in_frame(one))

    def leaves(fields: list[Field]) -> Iterator[Detail]:
        for field in fields:
            for value in one.column(field).values.tolist():
                place = (0, len(value)) if field.type is Type.protocol else places.get(field.name, (0, 0))
                yield Detail(label_printer(field)(value), field, value_printer(field)(value), *place)

    heading = packet_heading(one.batch.number.item(), one.facts["length"].item())
    protocol, *children = leaves(RECORD_FIELDS)
    if breach := one.finding(0):
        children.append(Detail(finding_label(breach)))
    return Detail(heading, children=tuple(leaves(PACKET_FIELDS))), protocol._replace(children=tuple(children))


def _places_in_frame(one: Dissected) -> Iterator[tuple[str, tuple[int, int]]]:
    for field in HEADER.fields:
        yield f"flyology.{field.name}", (field.offset, field.size)
    for name in ("flyology.payload", "flyology.failure"):
        yield name, (HEADER_LENGTH, one.batch.length.item() - HEADER_LENGTH)
    if layout := PAYLOADS.get(one.frames.kind.tolist()[0]):
        for field in layout.fields:
            yield f"flyology.{field.name}", (HEADER_LENGTH + field.offset, field.size)


def _places_in_event(one: Dissected) -> Iterator[tuple[str, tuple[int, int]]]:
    yield "flyology_event.version", (0, 1)
    yield "flyology_event.type", (1, 1)
    offset = PREFIX_LENGTH
    if (event := one.events[0]) is not None:
        for name, value in zip(event._fields, event, strict=True):
            start, size = (
                (offset + 2, len(value)) if isinstance(value, bytes) else (offset, EVENT_FIELDS[name].size)
            )
            yield f"flyology_event.{name}", (start, size)
            offset = start + size
