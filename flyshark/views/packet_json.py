"""Packets as tshark's -T json prints them. Every value is a string, so 64-bit ones stay exact."""

import time
from collections.abc import Sequence
from json.encoder import encode_basestring

import numpy as np

from flyology_scapy.analysis.dissection import Dissected, Field, field_named
from flyology_scapy.analysis.dissection.fields import EVENT_PROTOCOL, FRAME_PROTOCOL, Type
from flyology_scapy.analysis.dissection.frames import objects
from flyology_scapy.analysis.dissection.printing import printed, value_printer
from flyology_scapy.analysis.dissection.tree import PACKET_FIELDS, RECORD_FIELDS
from flyology_scapy.capture.pcap.packets import NANOSECONDS
from flyshark.views.packet_cells import Cells, by_packet, side_by_side, spread

_LAYER, _MEMBER = "\n" + " " * 8, "\n" + " " * 10
_NANOSECONDS_A_MINUTE = 60 * NANOSECONDS


class JsonPackets:
    """With `names`, only those fields. Unless `merge`, each frame repeats its layer's key, as in tshark."""

    def __init__(self, names: Sequence[str], raw: bool, merge: bool) -> None:
        self._chosen = {name: field_named(name) for name in names}
        self._raw, self._merge, self._has_begun = raw, merge, False

    @property
    def closing(self) -> str:
        return "\n]\n" if self._has_begun else "[]\n"

    def lines(self, dissected: Dissected) -> str:
        minutes = dissected.batch.time_ns[dissected.packet_starts] // _NANOSECONDS_A_MINUTE
        layers = self._chosen_fields(dissected) if self._chosen else self._whole_layers(dissected)
        packets = zip(printed(minutes, _opening).tolist(), side_by_side(layers), strict=True)
        text = "".join([f"{opening}{members[1:]}\n      }}\n    }}\n  }}" for opening, members in packets])
        if text and not self._has_begun:
            self._has_begun = True
            return "[" + text[1:]
        return text

    def _chosen_fields(self, dissected: Dissected) -> list[Cells]:
        columns = []
        for name, field in self._chosen.items():
            (rows, values), plain = dissected.column(field), value_printer(field)
            texts = printed(values, lambda value: _MEMBER + encode_basestring(plain(value)))  # noqa: B023
            packets, cells = by_packet(dissected, rows, texts, ",")
            members = objects([f',{_LAYER}"{name}": [{cell}{_LAYER}]' for cell in cells.tolist()])
            columns.append(spread(len(dissected.packet_starts), packets, members))
        return columns

    def _whole_layers(self, dissected: Dissected) -> list[Cells]:
        starts, count = dissected.packet_starts, len(dissected)
        frames = side_by_side([_members(dissected, field)[starts] for field in PACKET_FIELDS])
        present = [f for f in RECORD_FIELDS if f.type is not Type.protocol and len(dissected.rows_with(f))]
        bodies = side_by_side([_members(dissected, field) for field in present])
        layers = {"": objects([f"{{{body[1:]}{_LAYER}}}" for body in bodies])}
        if self._raw:
            raws = [f'["{data.hex()}", 0, {len(data)}, 0, 1]' for data in dissected.batch.contents()]
            layers = {"_raw": objects(raws)} | layers
        columns = [objects([f',{_LAYER}"frame": {{{frame[1:]}{_LAYER}}}' for frame in frames])]
        for protocol in (FRAME_PROTOCOL, EVENT_PROTOCOL):
            rows = dissected.rows_with(field_named(protocol))
            is_several = np.bincount(dissected.packet_of[rows], minlength=count) > 1
            for suffix, values in layers.items():
                key = f',{_LAYER}"{protocol}{suffix}": '
                packets, cells = by_packet(dissected, rows, values[rows], ", " if self._merge else key)
                if self._merge:
                    cells = np.where(is_several[packets], "[" + cells + "]", cells)
                columns.append(spread(len(starts), packets, key + cells))
        return columns


def _members(dissected: Dissected, field: Field) -> Cells:
    """Each row's member for this field, after a comma."""
    rows, values = dissected.column(field)
    plain = (lambda data: data.hex(":")) if field.type is Type.bytes else value_printer(field)
    key = f',{_MEMBER}"{field.name}": '
    return spread(len(dissected), rows, printed(values, lambda value: key + encode_basestring(plain(value))))


def _opening(minute: int) -> str:
    day = time.strftime("%Y-%m-%d", time.localtime(minute * 60))
    return (
        f',\n  {{\n    "_index": "packets-{day}",\n    "_type": "doc",\n    "_score": null,\n'
        '    "_source": {\n      "layers": {'
    )
