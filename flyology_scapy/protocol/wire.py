"""The one description of the wire. The codec, the bulk reader, Scapy and Lua are all built from it."""

from collections.abc import Sequence
from enum import IntEnum
from struct import Struct
from typing import Any, NamedTuple

MAGIC = b"FLYU"
VERSION = 1
HEADER_LENGTH = 48
MAXIMUM_PAYLOAD = 2048
MAXIMUM_FRAME = HEADER_LENGTH + MAXIMUM_PAYLOAD
DIGEST_LENGTH = 32
U64_MAX = 2**64 - 1

CONTROL_FD = 3
CAPABILITY_FD = 4
CAPABILITY_MARKER = b"F"
MAXIMUM_DESCRIPTORS = 253  # Linux passes no more in one message
AUTHORITY_FLAGS = ("--flyology-coordinator=", "--flyology-upgrade=", "--flyology-candidate=")


class Sender(IntEnum):
    Coordinator = 0
    Agent = 1


class Kind(IntEnum):
    Hello = 1
    Provision = 2
    Expect_Capability = 3
    Capability_Ready = 4
    Capability_Adopted = 5
    Prepared_Message = 6
    Activate = 7
    Ready_Message = 8
    Start_Canary_Message = 9
    Cancel_Message = 10
    Admission_Revoked_Message = 11
    Drained_Message = 12
    Compensation_Message = 13
    Promote_Message = 14
    Drain_Message = 15
    Commit_Message = 16
    Failure_Message = 17
    Shutdown_Message = 18
    Acknowledgment = 19


class Status(IntEnum):
    """How a frame, a header or a payload decoded. Only payloads give Invalid_Value."""

    Decoded = 0
    Need_More_Data = 1
    Wrong_Length = 2
    Bad_Magic = 3
    Unsupported_Version = 4
    Unknown_Message = 5
    Invalid_Identity = 6
    Invalid_Sequence = 7
    Oversized_Payload = 8
    Nonzero_Reserved = 9
    Invalid_Value = 10


class Role(IntEnum):
    Canary_Safe = 1
    Fenced = 2
    Active_Only = 3
    Shadow = 4


class Compensation(IntEnum):
    Not_Required = 1
    Nothing_To_Do = 2
    Compensated = 3
    Compensation_Pending = 4
    Irreversible_Effects = 5
    Compensation_Failed = 6


AGENT_KINDS = frozenset(
    {
        Kind.Capability_Ready,
        Kind.Capability_Adopted,
        Kind.Prepared_Message,
        Kind.Ready_Message,
        Kind.Admission_Revoked_Message,
        Kind.Drained_Message,
        Kind.Compensation_Message,
        Kind.Failure_Message,
        Kind.Acknowledgment,
    }
)
# Commands that have a code, though no real coordinator sends them.
UNUSED_KINDS = frozenset({Kind.Activate, Kind.Commit_Message, Kind.Shutdown_Message})


def sender_of(kind: int) -> Sender:
    return Sender.Agent if kind in AGENT_KINDS else Sender.Coordinator


_DECODED = Status.Decoded  # looking a member up is slow before Python 3.12

INTEGER_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


class Field(NamedTuple):
    """A big-endian integer, or bytes where the size is no integer's.

    Every test on the wire is a range test: a value outside `low`..`high` gives `status`.
    """

    name: str
    title: str
    offset: int
    size: int
    status: Status | None = None
    low: Any = None
    high: Any = None
    names: type[IntEnum] | None = None

    @property
    def is_integer(self) -> bool:
        return self.size in INTEGER_CODES


class Layout:
    """Fixed fields, and the order in which their tests name a status."""

    def __init__(self, name: str, fields: Sequence[Field], test_order: Sequence[Status]) -> None:
        self.name = name
        self.fields = tuple(fields)
        self.by_name = {field.name: field for field in fields}
        self.tests = tuple(field for status in test_order for field in fields if field.status is status)
        self.struct = Struct(">" + "".join(INTEGER_CODES.get(f.size, f"{f.size}s") for f in fields))
        self.size = self.struct.size
        self._ranges = tuple((self.fields.index(f), f.low, f.high, f.status) for f in self.tests)

    def status_of(self, values: Sequence[Any]) -> Status:
        for index, low, high, status in self._ranges:
            if not low <= values[index] <= high:
                return status or Status.Invalid_Value
        return _DECODED


def _nonzero(name: str, title: str, offset: int, status: Status = Status.Invalid_Value) -> Field:
    return Field(name, title, offset, 8, status, 1, U64_MAX)


def _reserved(name: str, offset: int, size: int) -> Field:
    zero = 0 if size in INTEGER_CODES else bytes(size)
    return Field(name, "Reserved", offset, size, Status.Nonzero_Reserved, zero, zero)


def _choice(name: str, offset: int, names: type[IntEnum], status: Status = Status.Invalid_Value) -> Field:
    return Field(name, name.capitalize(), offset, 1, status, int(min(names)), int(max(names)), names)


MAGIC_NUMBER = int.from_bytes(MAGIC)

HEADER = Layout(
    "header",
    [
        Field("magic", "Magic", 0, 4, Status.Bad_Magic, MAGIC_NUMBER, MAGIC_NUMBER),
        Field("version", "Version", 4, 2, Status.Unsupported_Version, VERSION, VERSION),
        _choice("kind", 6, Kind, Status.Unknown_Message),
        _reserved("reserved", 7, 1),
        _nonzero("coordinator", "Coordinator", 8, Status.Invalid_Identity),
        _nonzero("upgrade", "Upgrade", 16, Status.Invalid_Identity),
        _nonzero("candidate", "Candidate", 24, Status.Invalid_Identity),
        _nonzero("sequence", "Sequence", 32, Status.Invalid_Sequence),
        Field("length", "Payload length", 40, 2, Status.Oversized_Payload, 0, MAXIMUM_PAYLOAD),
        _reserved("reserved_tail", 42, 6),
    ],
    [
        Status.Bad_Magic,
        Status.Unsupported_Version,
        Status.Unknown_Message,
        Status.Nonzero_Reserved,
        Status.Invalid_Identity,
        Status.Invalid_Sequence,
        Status.Oversized_Payload,
    ],
)
KIND_OFFSET = HEADER.by_name["kind"].offset
AUTHORITY_BYTES = slice(HEADER.by_name["coordinator"].offset, HEADER.by_name["sequence"].offset)

_PAYLOAD_TESTS = (Status.Nonzero_Reserved, Status.Invalid_Value)

PROVISION = Layout(
    "provision",
    [
        _nonzero("application_signature", "Application signature", 0),
        _nonzero("topology_schema", "Topology schema", 8),
        _nonzero("topology_epoch", "Topology epoch", 16),
        Field("digest", "Digest", 24, DIGEST_LENGTH),
        _choice("role", 56, Role),
        _reserved("padding", 57, 7),
    ],
    _PAYLOAD_TESTS,
)
PROOF = Layout(
    "proof", [_nonzero("epoch", "Epoch", 0), Field("digest", "Digest", 8, DIGEST_LENGTH)], _PAYLOAD_TESTS
)
COMPENSATION = Layout("compensation", [_choice("compensation", 0, Compensation)], _PAYLOAD_TESTS)

# Failure_Message carries text of any length. Every other kind is empty.
PAYLOADS = {
    Kind.Provision: PROVISION,
    Kind.Prepared_Message: PROOF,
    Kind.Ready_Message: PROOF,
    Kind.Compensation_Message: COMPENSATION,
}
