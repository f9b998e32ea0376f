"""What a capture holds besides frames: FlyologyEvent, then one layer for each type of event."""

from typing import Any, ClassVar

from scapy.fields import AnyField, StrField
from scapy.packet import Packet, Raw, bind_top_down

from flyology_scapy.capture.events import (
    EVENT_LAYOUTS,
    FORMAT_VERSION,
    Event,
    EventType,
    decode_event,
    encode_event,
)
from flyology_scapy.layers.fields import _Layer, integer_field
from flyology_scapy.protocol.frame import Authority

_TEXT_LENGTH_SIZE = 2
_RENAMED = {"name": "task_name"}  # every Scapy layer already has a `name`


class TextField(StrField):
    """Bytes behind their length."""

    def addfield(self, pkt: Packet, s: bytes, val: bytes | None) -> bytes:
        text = self.i2m(pkt, val)
        return s + len(text).to_bytes(_TEXT_LENGTH_SIZE) + text

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        end = _TEXT_LENGTH_SIZE + int.from_bytes(s[:_TEXT_LENGTH_SIZE])
        return s[end:], s[_TEXT_LENGTH_SIZE:end]


class FlyologyEvent(_Layer):
    name = "Flyology event"
    fields_desc: ClassVar[list[AnyField]] = [
        integer_field("version", FORMAT_VERSION, 1, None),
        integer_field("type", EventType.Spawn, 1, EventType),
    ]

    @classmethod
    def from_event(cls, event: Event) -> "FlyologyEvent":
        return cls(encode_event(event))

    def to_event(self) -> Event:
        event = decode_event(bytes(self))
        if event is None:
            raise ValueError("this event is damaged, or of an unknown version or type")
        return event

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        is_sound = decode_event(self.self_build() + payload) is not None
        return _EVENT_LAYERS.get(self.type, Raw) if is_sound else Raw

    def describe(self) -> str:
        return "Flyology event" if isinstance(self.payload, _Body) else super().describe()


_EVENT_LAYERS: dict[int, type[Packet]] = {}


class _Body(_Layer):
    event_type: ClassVar[EventType]

    @classmethod
    def register_variant(cls) -> None:
        """Scapy calls this for each subclass."""
        if "event_type" in vars(cls):
            _EVENT_LAYERS[cls.event_type] = cls
            bind_top_down(FlyologyEvent, cls, type=int(cls.event_type))


def _describe(event_type: EventType) -> tuple[EventType, str, list[AnyField]]:
    layout = EVENT_LAYOUTS[event_type]
    defaults: dict[str, Any] = dict.fromkeys(Authority._fields, 1)
    defaults |= {layout.integers[index].name: min(members) for index, members in layout.choices}
    defaults |= layout.value_class._field_defaults
    fields = [integer_field(f.name, defaults.get(f.name, 0), f.size, f.names) for f in layout.integers]
    fields += [TextField(_RENAMED.get(f.name, f.name), defaults.get(f.name, b"")) for f in layout.texts]
    return event_type, event_type.name, fields


class FlyologySpawn(_Body):
    event_type, name, fields_desc = _describe(EventType.Spawn)


class FlyologySpawnFailed(_Body):
    event_type, name, fields_desc = _describe(EventType.Spawn_Failed)


class FlyologyDescriptor(_Body):
    event_type, name, fields_desc = _describe(EventType.Descriptor)


class FlyologyClose(_Body):
    event_type, name, fields_desc = _describe(EventType.Close)


class FlyologyExit(_Body):
    event_type, name, fields_desc = _describe(EventType.Exit)


class FlyologyUnread(_Body):
    event_type, name, fields_desc = _describe(EventType.Unread)


class FlyologyHole(_Body):
    event_type, name, fields_desc = _describe(EventType.Hole)


class FlyologyCall(_Body):
    event_type, name, fields_desc = _describe(EventType.Call)


class FlyologyReturn(_Body):
    event_type, name, fields_desc = _describe(EventType.Return)


class FlyologyTask(_Body):
    event_type, name, fields_desc = _describe(EventType.Task)


class FlyologyRunning(_Body):
    event_type, name, fields_desc = _describe(EventType.Running)


class FlyologyRead(_Body):
    event_type, name, fields_desc = _describe(EventType.Read)


class FlyologySendFailed(_Body):
    event_type, name, fields_desc = _describe(EventType.Send_Failed)
