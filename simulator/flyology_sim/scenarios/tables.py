"""Typed values to and from TOML tables, by their annotations. A mistake names its key and the choices."""

from collections.abc import Iterable
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import MAXIMUM_FRAME, U64_MAX
from flyology_scapy.text import wire_text
from flyology_sim import images

MAXIMUM_SECONDS = 86_400
QUOTE_LENGTH = 40

TYPE_NAMES: dict[type, str] = {
    images.HookFault: "hook",
    images.TaskFault: "task",
    images.KillFault: "kill",
    images.DescriptorFault: "descriptor",
    WireFault: "wire",
    images.Send: "send",
    images.SendDescriptors: "send_descriptors",
    images.Await: "await",
    images.Pause: "pause",
    images.Shut: "shut",
    images.Quit: "quit",
}
_RANGES = {  # every other integer is a nonzero 64-bit value
    "workers": (1, 64),
    "mask": (1, 255),
    "code": (0, 255),
    "offset": (0, MAXIMUM_FRAME),
    "limit": (0, 1_000_000),
    "accepting": (0, U64_MAX),
    "clients_lost": (0, U64_MAX),
}
_SITUATION_NAMES = {repr(fault): name for name, fault in images.SITUATIONS.items()}
_hints = cache(get_type_hints)


class Mistake(ValueError):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}" if key else cause)


def choose(key: str, value: object, choices: Iterable[str], what: str = "value") -> str:
    names = list(choices)
    if not isinstance(value, str) or value not in names:
        problem = f"missing {what}" if value is None else f"unknown {what} {_quoted(value)}"
        raise Mistake(key, f"{problem}; choose from {', '.join(names)}")
    return value


def _quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= QUOTE_LENGTH else text[:QUOTE_LENGTH] + "..."


def _require(key: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise Mistake(key, f"expected {wanted}, not {_quoted(value)}")


def from_toml(kind: Any, value: Any, key: str = "") -> Any:
    """The value of type `kind` that a TOML value spells. Raises Mistake."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        return from_toml(members[0], value, key) if len(members) == 1 else _tagged(members, value, key)
    if origin is Literal:
        return choose(key, value, arguments)
    if origin is tuple:
        _require(key, value, isinstance(value, list), "an array")
        return tuple(from_toml(arguments[0], item, f"{key}[{n}]") for n, item in enumerate(value, 1))
    if issubclass(kind, Enum):
        return kind[choose(key, value, kind.__members__)]
    return _record(kind, value, key) if issubclass(kind, tuple) else _scalar(kind, value, key)


def _tagged(members: list[type], value: Any, key: str) -> Any:
    if isinstance(value, str) and images.HookFault in members:
        return images.SITUATIONS[choose(key, value, images.SITUATIONS, "fault")]
    _require(key, value, isinstance(value, dict), "a table")
    by_name = {TYPE_NAMES[member]: member for member in members}
    fields = dict(value)
    return _record(by_name[choose(f"{key}.type", fields.pop("type", None), by_name, "type")], fields, key)


def _record(kind: Any, table: Any, key: str) -> Any:
    _require(key, table, isinstance(table, dict), "a table")
    hints, prefix = _hints(kind), f"{key}." if key else ""
    fields = {
        name: from_toml(hints[choose(key, name, hints, "key")], value, prefix + name)
        for name, value in table.items()
    }
    for name, hint in hints.items():
        if name not in fields and name not in kind._field_defaults:
            if get_origin(hint) is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
                from_toml(hint, None, prefix + name)  # raises, with the choices
            raise Mistake(prefix + name, "missing")
    return kind(**fields)


def _scalar(kind: type, value: Any, key: str) -> Any:
    if kind is float:
        holds = type(value) in (int, float) and 0 <= value <= MAXIMUM_SECONDS
        _require(key, value, holds, f"seconds from 0 to {MAXIMUM_SECONDS}")
        return float(value)
    if kind is int:
        low, high = _RANGES.get(key.rpartition(".")[2], (1, U64_MAX))
        _require(key, value, type(value) is int and low <= value <= high, f"an integer from {low} to {high}")
    elif kind is bytes:
        return _bytes(value, key)
    else:
        _require(key, value, type(value) is kind, "true or false" if kind is bool else "a string")
    return value


def _bytes(value: Any, key: str) -> bytes:
    if isinstance(value, str):
        return value.encode()
    holds = isinstance(value, dict) and list(value) == ["hex"] and isinstance(value["hex"], str)
    _require(key, value, holds, 'a string or { hex = "..." }')
    try:
        return bytes.fromhex(value["hex"])
    except ValueError:
        raise Mistake(f"{key}.hex", "expected pairs of hex digits") from None


def to_toml(value: Any) -> Any:
    """The inverse of `from_toml`. Defaults are left out, and a fault that has a name is written by it."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bytes):
        text = wire_text(value)
        return text if text.isprintable() and text.encode() == value else {"hex": value.hex()}
    if type(value) is tuple:
        return [to_toml(item) for item in value]
    if not hasattr(value, "_fields"):
        return value
    tag = TYPE_NAMES.get(type(value))
    if tag and (situation := _SITUATION_NAMES.get(repr(value))):
        return situation
    defaults = value._field_defaults
    return ({"type": tag} if tag else {}) | {
        name: to_toml(field)
        for name, field in value._asdict().items()
        if name not in defaults or field != defaults[name]
    }
