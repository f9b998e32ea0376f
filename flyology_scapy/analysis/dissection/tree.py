"""One record's detail tree, with the bytes of each field."""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.analysis.check.channel import Breach
from flyology_scapy.analysis.dissection.dissected import Dissected
from flyology_scapy.analysis.dissection.fields import COLUMN_PREFIX, FIELDS, Field, Group, Type
from flyology_scapy.analysis.dissection.printing import label_printer, value_printer
from flyology_scapy.capture.events import EVENT_FIELDS, PREFIX_LENGTH, Event
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, PAYLOADS, Kind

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
    return trees(dissected.take(slice(row, row + 1)))[0]


def trees(dissected: Dissected) -> list[tuple[Detail, Detail]]:
    """`details` of every row."""
    batch, events = dissected.batch, dissected.events
    places = [
        dict(_places_in_event(events[row]) if row in events else _places_in_frame(kind, length))
        for row, (kind, length) in enumerate(
            zip(dissected.frames.kind.tolist(), batch.length.tolist(), strict=True)
        )
    ]

    def leaves(fields: list[Field]) -> list[list[Detail]]:
        found: list[list[Detail]] = [[] for _ in places]
        for field in fields:
            (rows, values), label, plain = dissected.column(field), label_printer(field), value_printer(field)
            for row, value in zip(rows.tolist(), values.tolist(), strict=True):
                is_whole = field.type is Type.protocol
                place = (0, len(value)) if is_whole else places[row].get(field.name, (0, 0))
                found[row].append(Detail(label(value), field, plain(value), *place))
        return found

    of_packets, branches = leaves(PACKET_FIELDS), []
    for row, (protocol, *children) in enumerate(leaves(RECORD_FIELDS)):
        if breach := dissected.finding(row):
            children.append(Detail(finding_label(breach)))
        heading = packet_heading(batch.number.item(row), dissected.facts["length"].item(row))
        packet = Detail(
            heading, children=tuple(of_packets[dissected.packet_starts[dissected.packet_of[row]]])
        )
        branches.append((packet, protocol._replace(children=tuple(children))))
    return branches


def _places_in_frame(kind: Kind, length: int) -> Iterator[tuple[str, tuple[int, int]]]:
    for field in HEADER.fields:
        yield f"flyology.{field.name}", (field.offset, field.size)
    for name in ("flyology.payload", "flyology.failure"):
        yield name, (HEADER_LENGTH, length - HEADER_LENGTH)
    if layout := PAYLOADS.get(kind):
        for field in layout.fields:
            yield f"flyology.{field.name}", (HEADER_LENGTH + field.offset, field.size)


def _places_in_event(event: Event | None) -> Iterator[tuple[str, tuple[int, int]]]:
    yield "flyology_event.version", (0, 1)
    yield "flyology_event.type", (1, 1)
    offset = PREFIX_LENGTH
    if event is not None:
        for name, value in zip(event._fields, event, strict=True):
            start, size = (
                (offset + 2, len(value)) if isinstance(value, bytes) else (offset, EVENT_FIELDS[name].size)
            )
            yield f"flyology_event.{name}", (start, size)
            offset = start + size
