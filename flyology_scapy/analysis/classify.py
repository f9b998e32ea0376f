"""Say what the real decoder makes of some bytes, and where they go wrong."""

from typing import Any, NamedTuple

from flyology_scapy.protocol.frame import Frame, decode
from flyology_scapy.protocol.payloads import Payload, decode_payload
from flyology_scapy.protocol.wire import (
    HEADER,
    HEADER_LENGTH,
    MAGIC,
    PAYLOADS,
    U64_MAX,
    Field,
    Layout,
    Status,
)
from flyology_scapy.text import counted

_DECODED = Status.Decoded
_LENGTH = HEADER.by_name["length"]
_LENGTH_INDEX = HEADER.fields.index(_LENGTH)
_SIZE_STATUSES = frozenset({Status.Need_More_Data, Status.Wrong_Length})


class Fault(NamedTuple):
    """The first test that failed. `offset` counts from the start of the frame."""

    field: str
    offset: int
    found: str
    expected: str

    def __str__(self) -> str:
        return f"{self.field} at offset {self.offset}: found {self.found}, expected {self.expected}"


class Classification(NamedTuple):
    """`frame` is None unless it decoded, and `payload_status` unless its kind has a typed payload."""

    data: bytes
    status: Status
    header_status: Status
    frame: Frame | None = None
    payload_status: Status | None = None
    payload: Payload | None = None

    @property
    def is_valid(self) -> bool:
        return self.status is _DECODED and (self.payload_status is None or self.payload_status is _DECODED)

    def fault(self) -> Fault | None:
        data, frame = self.data, self.frame
        if self.is_valid:
            return None
        if len(data) < HEADER_LENGTH:
            return Fault("header", 0, counted(len(data), "byte"), str(HEADER_LENGTH))
        if self.header_status is not _DECODED:
            return _failed_test(HEADER, data, 0)
        size = counted(len(data) - HEADER_LENGTH, "byte")
        if frame is None:
            declared = HEADER.struct.unpack_from(data)[_LENGTH_INDEX]
            expected = f"{declared:,}, as length at offset {_LENGTH.offset} says"
            return Fault("payload", HEADER_LENGTH, size, expected)
        layout = PAYLOADS[frame.kind]
        if self.payload_status is Status.Wrong_Length:
            return Fault("payload", HEADER_LENGTH, size, f"{layout.size} for a {layout.name}")
        return _failed_test(layout, data, HEADER_LENGTH)


def classify(data: bytes) -> Classification:
    """`data` is taken as exactly one frame."""
    status, frame = decode(data)
    if status is not _DECODED:
        if len(data) < HEADER_LENGTH:
            return Classification(data, status, Status.Wrong_Length)
        return Classification(data, status, _DECODED if status in _SIZE_STATUSES else status)
    if frame.kind not in PAYLOADS:
        return Classification(data, status, status, frame)
    return Classification(data, status, status, frame, *decode_payload(frame.kind, frame.payload))


def _failed_test(layout: Layout, data: bytes, start: int) -> Fault:
    values = dict(zip(layout.by_name, layout.struct.unpack_from(data, start), strict=True))
    field = next(field for field in layout.tests if not field.low <= values[field.name] <= field.high)
    return Fault(field.name, start + field.offset, _shown(field, values[field.name]), _allowed(field))


def _shown(field: Field, value: Any) -> str:
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return f"0x{value:08x}" if field.status is Status.Bad_Magic else str(value)


def _allowed(field: Field) -> str:
    if field.status is Status.Nonzero_Reserved:
        return "zero"
    if field.status is Status.Bad_Magic:
        return f"{_shown(field, field.low)} ({MAGIC.decode()})"
    if field.high == U64_MAX:
        return "nonzero"
    return str(field.low) if field.low == field.high else f"{field.low} to {field.high}"
