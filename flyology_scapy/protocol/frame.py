"""The frame codec."""

from collections.abc import Iterable
from typing import NamedTuple

from flyology_scapy.protocol.wire import (
    AUTHORITY_FLAGS,
    HEADER,
    HEADER_LENGTH,
    MAGIC_NUMBER,
    MAXIMUM_PAYLOAD,
    U64_MAX,
    VERSION,
    Kind,
    Status,
)


class Authority(NamedTuple):
    """The name of one transaction, and of its candidate's channel for life."""

    coordinator: int
    upgrade: int
    candidate: int

    def __str__(self) -> str:
        return f"{self.coordinator}/{self.upgrade}/{self.candidate}"

    def arguments(self) -> list[str]:
        """What the coordinator puts after an image's own arguments."""
        return [f"{flag}{value}" for flag, value in zip(AUTHORITY_FLAGS, self, strict=True)]

    @classmethod
    def from_arguments(cls, arguments: Iterable[str]) -> "Authority":
        """Read an image's command line. Raises ValueError where the real agent refuses to start."""
        found: dict[str, int] = {}
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if (flag := name + equals) not in AUTHORITY_FLAGS or not value:
                continue
            if flag in found:
                raise ValueError(f"duplicate Flyology {name.rpartition('-')[2]} authority")
            if not (value.isdecimal() and len(value) <= 20 and 1 <= int(value) <= U64_MAX):
                raise ValueError("invalid Flyology process-generation authority")
            found[flag] = int(value)
        if len(found) < len(AUTHORITY_FLAGS):
            raise ValueError("missing Flyology process-generation authority")
        return cls(*(found[flag] for flag in AUTHORITY_FLAGS))


class Frame(NamedTuple):
    kind: Kind
    authority: Authority
    sequence: int
    payload: bytes = b""


# What `decode` gives with every status but Decoded, as the real codec does.
HARMLESS_FRAME = Frame(Kind.Hello, Authority(1, 1, 1), 1)

_KINDS = {int(kind): kind for kind in Kind}
_RESERVED_TAIL = HEADER.by_name["reserved_tail"].low
_pack, _unpack, _status_of = HEADER.struct.pack, HEADER.struct.unpack_from, HEADER.status_of
_DECODED = Status.Decoded


def encoded_length(frame: Frame) -> int:
    return HEADER_LENGTH + len(frame.payload)


def encode(frame: Frame) -> bytes:
    """Raises ValueError for a frame that would not decode. The Scapy layer builds those."""
    kind, authority, sequence, payload = frame
    values = (MAGIC_NUMBER, VERSION, kind, 0, *authority, sequence, len(payload), _RESERVED_TAIL)
    if (status := _status_of(values)) is not _DECODED:
        raise ValueError(f"cannot encode this frame: {status.name}")
    return _pack(*values) + payload


def inspect_header(header: bytes) -> tuple[Status, int]:
    """The status of exactly one header, and its payload length (zero on failure)."""
    if len(header) != HEADER_LENGTH:
        return Status.Wrong_Length, 0
    values = _unpack(header)
    status = _status_of(values)
    return status, values[-2] if status is _DECODED else 0


def decode(data: bytes) -> tuple[Status, Frame]:
    """The status of exactly one frame, and the frame (HARMLESS_FRAME on failure)."""
    if len(data) < HEADER_LENGTH:
        return Status.Need_More_Data, HARMLESS_FRAME
    values = _unpack(data)
    if (status := _status_of(values)) is not _DECODED:
        return status, HARMLESS_FRAME
    _, _, kind, _, coordinator, upgrade, candidate, sequence, length, _ = values
    if extra := len(data) - HEADER_LENGTH - length:
        return Status.Wrong_Length if extra > 0 else Status.Need_More_Data, HARMLESS_FRAME
    authority = tuple.__new__(Authority, (coordinator, upgrade, candidate))  # skips a Python-level call
    return status, tuple.__new__(Frame, (_KINDS[kind], authority, sequence, data[HEADER_LENGTH:]))


def declared_length(header: bytes) -> int | None:
    """The frame length that a header claims, valid or not; None if it is past the limit."""
    length: int = _unpack(header)[-2]
    return HEADER_LENGTH + length if length <= MAXIMUM_PAYLOAD else None
