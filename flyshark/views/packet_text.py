"""Packets as tshark prints them: summary lines, the detail tree, hex dumps and -T fields."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flyology_scapy.analysis.dissection import Dissected, Field, field_named
from flyology_scapy.analysis.dissection.fields import Type
from flyology_scapy.analysis.dissection.frames import objects
from flyology_scapy.analysis.dissection.printing import label_printer, printed, seconds, value_printer
from flyology_scapy.analysis.dissection.tree import (
    PACKET_FIELDS,
    RECORD_FIELDS,
    finding_label,
    packet_heading,
)
from flyology_scapy.errors import FlysharkError
from flyshark.views.packet_cells import Cells, by_packet, side_by_side, spread

_DOTS = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))


def summary_lines(dissected: Dissected) -> str:
    return "".join(
        [  # a width inside the braces takes several times as long as these calls
            f"{str(number).rjust(5)} {seconds(time_ns)} {source.rjust(14)} → {destination.ljust(14)} "
            f"{protocol} {length} {info}\n"
            for number, time_ns, source, destination, protocol, length, info in dissected.packet_summaries
        ]
    )


def as_letters(data: bytes) -> str:
    return data.translate(_DOTS).decode()


def hex_dump(data: bytes) -> str:
    digits, letters = data.hex(" "), as_letters(data)
    lines = [
        f"{at:04x}  {digits[at * 3 : at * 3 + 47]:47}   {letters[at : at + 16]}\n"
        for at in range(0, len(data), 16)
    ]
    return "".join(lines) + "\n"


def detail_lines(dissected: Dissected, tree: bool, hex_dumps: bool) -> str:
    """-V, -x or both. The dump is of each frame or event, without what carried it."""
    columns = _tree_columns(dissected) if tree else []
    if hex_dumps:
        columns.append(_per_packet(dissected, list(map(hex_dump, dissected.batch.contents()))))
    return "".join(side_by_side(columns))


def _per_packet(dissected: Dissected, texts: list[str]) -> Cells:
    return by_packet(dissected, np.arange(len(dissected)), objects(texts), "")[1]


def _tree_columns(dissected: Dissected) -> list[Cells]:
    def lines(field: Field) -> Cells:
        label, indent = label_printer(field), "" if field.type is Type.protocol else "    "
        return printed(dissected.column(field).values, lambda value: f"{indent}{label(value)}\n")

    starts = dissected.packet_starts
    numbers, lengths = dissected.batch.number[starts].tolist(), dissected.facts["length"][starts].tolist()
    headings = objects([packet_heading(*packet) + "\n" for packet in zip(numbers, lengths, strict=True)])
    present = [(rows, field) for field in RECORD_FIELDS if len(rows := dissected.rows_with(field))]
    columns = [spread(len(dissected), rows, lines(field)) for rows, field in present]
    columns.append(
        objects([f"    {finding_label(b)}\n" if b else "" for b in dissected.notes.breach.tolist()])
    )
    records = _per_packet(dissected, side_by_side(columns))
    return [headings, *map(lines, PACKET_FIELDS), records, np.full(len(starts), "\n", object)]


class FieldOptions(NamedTuple):
    """tshark's -E."""

    bom: str = ""
    header: str = ""
    separator: str = "\t"
    occurrence: str = "a"
    aggregator: str = ","
    quote: str = ""

    @classmethod
    def parse(cls, settings: Sequence[str]) -> "FieldOptions":
        chosen = {}
        for setting in settings:
            name, _, value = setting.partition("=")
            if name not in _CHOICES:
                raise FlysharkError(f"-E {setting}: the options are {', '.join(_CHOICES)}")
            takes_any = name in ("separator", "aggregator")
            if value not in _CHOICES[name] and not (takes_any and len(value) == 1):
                allowed = [*_CHOICES[name], *["one character"] * takes_any]
                raise FlysharkError(f"-E {setting}: {name} is {' or '.join(allowed)}")
            chosen[name] = _CHOICES[name].get(value, value)
        return cls(**chosen)


_CHOICES = {
    "bom": {"y": "\ufeff", "n": ""},
    "header": {"y": "y", "n": ""},
    "separator": {"/t": "\t", "/s": " "},
    "occurrence": {"f": "f", "l": "l", "a": "a"},
    "aggregator": {"/s": " "},
    "quote": {"d": '"', "s": "'", "n": ""},
}


class FieldTable:
    """-T fields."""

    def __init__(self, names: Sequence[str], options: FieldOptions) -> None:
        self.fields, self._options = list(map(field_named, names)), options
        self.opening = options.bom + (options.separator.join(names) + "\n" if options.header else "")

    def lines(self, dissected: Dissected) -> str:
        columns = [self._cells(dissected, field) for field in self.fields]
        return "\n".join([*side_by_side(columns, self._options.separator), ""])

    def _cells(self, dissected: Dissected, field: Field) -> Cells:
        options, (rows, values) = self._options, dissected.column(field)
        texts = printed(values, value_printer(field))
        packets, cells = by_packet(dissected, rows, texts, options.aggregator, options.occurrence)
        if quote := options.quote:
            # Doubled, as Wireshark 4.2 does, so that a peer's text cannot end its cell.
            cells = objects([quote + cell.replace(quote, quote * 2) + quote for cell in cells.tolist()])
        return spread(len(dissected.packet_starts), packets, cells)
