"""What is not a frame. The one description here feeds the codec, the fields, Scapy and Lua.

An event is a version byte, a type byte, its integer fields, then each bytes field behind a 16-bit length.
"""

from enum import IntEnum
from functools import lru_cache
from struct import Struct
from struct import error as StructError
from typing import Any, NamedTuple, get_args

from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import Operation as Operation
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.task_results import ExitCause, ObservationStatus, TaskResult
from flyology_scapy.protocol.wire import CAPABILITY_MARKER, INTEGER_CODES, Compensation, Kind, Sender

FORMAT_VERSION = 1
PREFIX_LENGTH = 2
MAXIMUM_TEXT = 4096


class EventType(IntEnum):
    Spawn = 1
    Spawn_Failed = 2
    Descriptor = 3
    Close = 4
    Exit = 5
    Unread = 6
    Hole = 7
    Call = 8
    Return = 9
    Task = 10
    Running = 11
    Read = 12
    Send_Failed = 13


class Carried(IntEnum):
    Unknown = 0
    Listener = 1
    Not_Listening = 2
    Not_A_Stream = 3
    Not_A_Socket = 4


class Closing(IntEnum):
    Closed = 0
    Half_Closed = 1
    Process_Ended = 2  # the coordinator ended while the image lived


class Killer(IntEnum):
    Other = 0  # the image ended by itself, or a third party killed it
    Coordinator = 1
    Unknown = 2


class Reached(IntEnum):
    Last_Frame = 0  # every byte that the capture has from the agent so far
    End_Of_File = 1  # or ECONNRESET


class Spawn(NamedTuple):
    """The coordinator started an image."""

    coordinator: int
    upgrade: int
    candidate: int
    pid: int
    executable: bytes


class SpawnFailed(NamedTuple):
    """The image's executable could not be run. It still has a channel of its own."""

    coordinator: int
    upgrade: int
    candidate: int
    executable: bytes
    reason: bytes


class Descriptor(NamedTuple):
    """One message on the capability lane."""

    descriptors: int = 1
    carried: Carried = Carried.Unknown
    marker: bytes = CAPABILITY_MARKER


class Close(NamedTuple):
    """The sender closed its end of the control lane. An image's exit implies this, and has no Close."""

    how: Closing = Closing.Closed


class Exit(NamedTuple):
    """The image ended: by `signal`, or with `code` when that is 0."""

    code: int = 0
    signal: int = 0
    killer: Killer = Killer.Other


class Unread(NamedTuple):
    """The coordinator's next record here, a Drain_Message or a Close, came with the agent's bytes unread."""

    length: int


class Hole(NamedTuple):
    """The recorder missed `length` bytes from the sender (0 if it cannot tell how many)."""

    length: int
    reason: bytes


class Call(NamedTuple):
    """The operator began an operation. The authority is the latest transaction's."""

    coordinator: int
    upgrade: int
    candidate: int
    operation: Operation
    arguments: bytes = b""


class Return(NamedTuple):
    """An operation ended, and this is the snapshot after it. `exception_name` is empty on success."""

    coordinator: int
    upgrade: int
    candidate: int
    operation: Operation
    phase: Phase
    compensation: Compensation
    exception_name: bytes = b""
    message: bytes = b""


class Task(NamedTuple):
    """A task of this channel's image was created (Not_Terminal, `cause` 0) or published its result."""

    status: ObservationStatus
    cause: int
    name_truncated: int
    message_truncated: int
    inferred: int
    name: bytes
    exception_name: bytes
    message: bytes

    @classmethod
    def of(cls, name: bytes, result: TaskResult | None = None, inferred: bool = False) -> "Task":
        if result is None:
            return cls(ObservationStatus.Not_Terminal, 0, 0, 0, inferred, name, b"", b"")
        cause, exception_name, message, *truncated = result
        flags = (*truncated, inferred)
        return cls._make((ObservationStatus.Terminal, cause, *flags, name, exception_name, message))


class Running(NamedTuple):
    """This channel's image was started before the capture began. It may be serving, or a candidate."""

    coordinator: int
    upgrade: int
    candidate: int


class Read(NamedTuple):
    """How far the coordinator has read the control lane by now. Most reads have no event."""

    reached: Reached


class SendFailed(NamedTuple):
    """The coordinator's send met a closed lane. `kind` is the frame's, or 0 for the listener's handoff."""

    kind: int


Event = (
    Spawn | SpawnFailed | Descriptor | Close | Exit | Unread | Hole | Call | Return | Task | Running
    | Read | SendFailed
)  # fmt: skip


class EventField(NamedTuple):
    """An integer of `size` bytes, or bytes where `size` is 0. A name means the same in every event."""

    name: str
    title: str
    size: int
    names: type[IntEnum] | None = None


EVENT_FIELDS = {
    field.name: field
    for field in (
        EventField("coordinator", "Coordinator", 8),
        EventField("upgrade", "Upgrade", 8),
        EventField("candidate", "Candidate", 8),
        EventField("pid", "Process id", 4),
        EventField("executable", "Executable", 0),
        EventField("reason", "Reason", 0),
        EventField("descriptors", "Descriptors", 2),
        EventField("carried", "Carried", 1, Carried),
        EventField("marker", "Marker", 0),
        EventField("how", "How", 1, Closing),
        EventField("code", "Exit code", 1),
        EventField("signal", "Signal", 1),
        EventField("killer", "Killer", 1, Killer),
        EventField("length", "Length", 4),
        EventField("operation", "Operation", 1, Operation),
        EventField("arguments", "Arguments", 0),
        EventField("phase", "Phase", 1, Phase),
        EventField("compensation", "Compensation", 1, Compensation),
        EventField("status", "Task status", 1, ObservationStatus),
        EventField("cause", "Exit cause", 1, ExitCause),
        EventField("name_truncated", "Exception name truncated", 1),
        EventField("message_truncated", "Message truncated", 1),
        EventField("inferred", "Inferred", 1),
        EventField("name", "Task name", 0),
        EventField("exception_name", "Exception name", 0),
        EventField("message", "Message", 0),
        EventField("reached", "Reached", 1, Reached),
        EventField("kind", "Kind", 1, Kind),
    )
}


_MAY_BE_ZERO = (ExitCause, Kind)  # for none


class EventLayout:
    def __init__(self, event_type: EventType, value_class: Any) -> None:
        self.type = event_type
        self.value_class = value_class
        self.fields = tuple(EVENT_FIELDS[name] for name in value_class._fields)
        self.integers = tuple(field for field in self.fields if field.size)
        self.texts = self.fields[len(self.integers) :]
        self.struct = Struct(">BB" + "".join(INTEGER_CODES[field.size] for field in self.integers))
        self.choices = tuple(
            (index, {**({0: 0} if field.names in _MAY_BE_ZERO else {}), **{int(m): m for m in field.names}})
            for index, field in enumerate(self.integers)
            if field.names
        )


EVENT_LAYOUTS = {code: EventLayout(code, cls) for code, cls in zip(EventType, get_args(Event), strict=True)}
_LAYOUT_OF_CLASS = {layout.value_class: layout for layout in EVENT_LAYOUTS.values()}
_LAYOUT_OF_PREFIX = {bytes([FORMAT_VERSION, code]): layout for code, layout in EVENT_LAYOUTS.items()}


def type_of(event: Event) -> EventType:
    return _LAYOUT_OF_CLASS[type(event)].type


def authority_of(event: Spawn | SpawnFailed | Call | Return | Running) -> Authority:
    return Authority(event.coordinator, event.upgrade, event.candidate)


def encode_event(event: Event) -> bytes:
    layout = _LAYOUT_OF_CLASS[type(event)]
    values: tuple[Any, ...] = event
    count = len(layout.integers)
    data = layout.struct.pack(FORMAT_VERSION, layout.type, *values[:count])
    for text in values[count:]:
        data += min(len(text), MAXIMUM_TEXT).to_bytes(2) + text[:MAXIMUM_TEXT]
    return data


def decode_event(data: bytes) -> Event | None:
    """None for an event that is damaged, or of a version or type that this release does not know."""
    layout = _LAYOUT_OF_PREFIX.get(data[:PREFIX_LENGTH])
    if layout is None:
        return None
    try:
        _, _, *values = layout.struct.unpack_from(data)
        for index, members in layout.choices:
            values[index] = members[values[index]]
    except (StructError, KeyError):
        return None
    end = layout.struct.size
    for _ in layout.texts:
        start = end + 2
        end = start + int.from_bytes(data[end:start])
        values.append(data[start:end])
    return tuple.__new__(layout.value_class, values) if end == len(data) else None


def event_record(time_ns: int, channel: int, sender: Sender, event: Event) -> Record:
    return Record(time_ns, channel, sender, True, encode_event(event))


# For the readers of whole captures, where the same few events come again and again.
decode_common_event = lru_cache(maxsize=1024)(decode_event)
