"""What each record of a batch says by itself, in columns."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Batch, Ints, Mask, Octets, gather
from flyology_scapy.capture.columns import Columns
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.payloads import decode_payload
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, PAYLOADS, Field, Kind, Layout, Status

NO_STATUS = 255


class Column(NamedTuple):
    """The records that have a field, in order, and its value in each: integers, or bytes or str objects."""

    rows: Ints
    values: NDArray[Any]


def objects(values: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


class Frames:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @cached_property
    def headers(self) -> Columns:
        return Columns(self.batch.buffer, self.batch.start, HEADER)

    @cached_property
    def status(self) -> Octets:
        """NO_STATUS for an event."""
        batch, headers = self.batch, self.headers
        status = np.where(batch.is_event, NO_STATUS, Status.Decoded).astype(np.uint8)
        is_whole = headers.are_valid() & (batch.length - HEADER_LENGTH == headers["length"])
        others = np.flatnonzero(~(is_whole | batch.is_event))
        status[others] = [decode(data)[0] for data in batch.take(others).contents()]
        return status

    @cached_property
    def kind(self) -> Octets:
        """0 for all but the frames that decode."""
        kind: Octets = self.headers["kind"] * (self.status == Status.Decoded)
        return kind

    @cached_property
    def payload_status(self) -> Octets:
        """NO_STATUS where there is no typed payload."""
        status = np.full(len(self.batch), NO_STATUS, np.uint8)
        for kind, layout in PAYLOADS.items():
            rows = np.flatnonzero(self.kind == kind)
            status[rows] = Status.Decoded
            is_valid = Columns(self.batch.buffer, self.batch.start[rows] + HEADER_LENGTH, layout).are_valid()
            others = rows[~is_valid | (self.batch.length[rows] != HEADER_LENGTH + layout.size)]
            status[others] = [decode_payload(kind, data)[0] for data in self.payloads(others)]
        return status

    def payloads(self, rows: Ints) -> list[bytes]:
        tails = self.batch.take(rows)
        tails.start, tails.length = tails.start + HEADER_LENGTH, tails.length - HEADER_LENGTH
        return tails.contents()

    def carrying(self, layout: Layout) -> Mask:
        """The frames with a payload of this layout's kind and size, valid or not."""
        is_of_layout = np.array([PAYLOADS.get(kind) is layout for kind in (Kind.Hello, *Kind)])
        found: Mask = is_of_layout[self.kind] & (self.batch.length == HEADER_LENGTH + layout.size)
        return found

    def header_column(self, field: Field) -> Column:
        rows = np.flatnonzero(~self.batch.is_event & (self.batch.length >= field.offset + field.size))
        return Column(rows, self._values(self.batch.start[rows], field))

    def payload_column(self, name: str) -> Column:
        parts = []
        for layout in dict.fromkeys(PAYLOADS.values()):
            if name in layout.by_name:
                rows = np.flatnonzero(self.carrying(layout))
                parts.append(
                    (rows, self._values(self.batch.start[rows] + HEADER_LENGTH, layout.by_name[name]))
                )
        rows, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(rows)
        return Column(rows[order], values[order])

    def _values(self, starts: Ints, field: Field) -> NDArray[Any]:
        if field.is_integer:
            return gather(self.batch.buffer, starts + field.offset, f">u{field.size}").astype(np.uint64)
        return gather(self.batch.buffer, starts + field.offset, f"V{field.size}").astype(object)
