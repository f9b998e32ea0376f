"""Scapy fields from the wire description, and what all our layers share."""

import random
from enum import IntEnum
from typing import Any, ClassVar

from scapy.fields import AnyField, EnumField, Field, XIntField, XStrFixedLenField
from scapy.packet import Packet
from scapy.volatile import RandField

from flyology_scapy.protocol import wire
from flyology_scapy.protocol.wire import INTEGER_CODES, Layout

# A header has eight fields to fuzz, and the first bad one hides the rest: most frames should pass them all.
INVALID_SHARE = 1 / 16


class RandWire(RandField[int]):
    """Mostly a value that passes the field's test, often at an edge; sometimes one that fails it."""

    def __init__(self, low: int, high: int, size: int) -> None:
        self.low, self.high, self.size = low, high, size

    def _fix(self) -> int:
        low, high, values = self.low, self.high, 1 << 8 * self.size
        if random.random() < INVALID_SHARE:
            return random.choice((low - 1, high + 1, random.randint(high + 1, values + low - 1))) % values
        return random.choice((low, high)) if random.random() < 1 / 8 else random.randint(low, high)


class _Tested:
    """Fuzzes around the range that the wire allows."""

    tested: wire.Field

    def randval(self) -> Any:
        low, high = (
            int.from_bytes(x) if isinstance(x, bytes) else x for x in (self.tested.low, self.tested.high)
        )
        return RandWire(low, high, self.tested.size)


class NumberField(_Tested, Field[int, int]):
    pass


class ChoiceField(_Tested, EnumField[int]):
    pass


class MagicField(XIntField):
    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return int.from_bytes(x) if isinstance(x, bytes) else x

    def randval(self) -> Any:
        return None  # fuzz() leaves it alone, or no frame would get past the first test


class BytesField(XStrFixedLenField):
    """Takes bytes, which are filled up with zeros, or a number."""

    def i2m(self, pkt: Packet | None, x: Any) -> bytes:
        value = x._fix() if isinstance(x, RandField) else x
        data = value.to_bytes(self.sz) if isinstance(value, int) else super().i2m(pkt, value)
        if len(data) > self.sz:
            raise ValueError(f"{len(data)} bytes do not fit in {self.sz}; RawVal overrides the size")
        return data

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return x.hex() if isinstance(x, bytes) else repr(x)


class ReservedField(_Tested, BytesField):
    pass


def integer_field(name: str, default: int | None, size: int, names: type[IntEnum] | None) -> AnyField:
    code = INTEGER_CODES[size]
    return EnumField(name, default, names, code) if names else Field(name, default, code)


def wire_field(field: wire.Field) -> AnyField:
    """Its default is the lowest valid value."""
    if field.status is None:
        return BytesField(field.name, bytes(field.size), field.size)
    if field.status is wire.Status.Bad_Magic:
        return MagicField(field.name, field.low)
    made: ChoiceField | NumberField | ReservedField
    if field.names:
        made = ChoiceField(field.name, field.low, field.names, INTEGER_CODES[field.size])
    elif field.is_integer:
        made = NumberField(field.name, field.low, INTEGER_CODES[field.size])
    else:
        made = ReservedField(field.name, field.low, field.size)
    made.tested = field
    return made


def wire_fields(layout: Layout) -> list[AnyField]:
    return [wire_field(field) for field in layout.fields]


class _Layer(Packet):
    """Scapy summarises only the last layer, and those that it asks for. Ours ask for the one below."""

    def describe(self) -> str:
        shown = (f"{field.name}={self.shown(field.name)}" for field in self.fields_desc)
        return " ".join((self.name or "", *shown))

    def shown(self, name: str) -> str:
        return str(self.get_field(name).i2repr(self, self.getfieldval(name)))

    def mysummary(self) -> Any:
        return self.describe(), [type(self), type(self.underlayer)]

    def dissected(self, cache: bytes, values: dict[str, Any]) -> None:
        """What Packet.do_dissect leaves behind, for layers that unpack all their fields in one call."""
        self.fields.update(values)
        self.raw_packet_cache = cache
        self.raw_packet_cache_fields = {}
        self.explicit = 1


class _FixedLayer(_Layer):
    layout: ClassVar[Layout]

    def do_dissect(self, s: bytes) -> bytes:
        layout = self.layout
        self.dissected(s[: layout.size], dict(zip(layout.by_name, layout.struct.unpack_from(s), strict=True)))
        return s[layout.size :]
