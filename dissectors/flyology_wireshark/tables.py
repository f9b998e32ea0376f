"""Write lua/tables.lua from the Python tables: `python -m flyology_wireshark.tables`."""

import json
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from flyology_scapy.analysis.check import channel, rules
from flyology_scapy.analysis.dissection import fields, summary
from flyology_scapy.analysis.dissection.tree import RECORD_FIELDS
from flyology_scapy.capture import events, records
from flyology_scapy.capture.tags import SNAPPED
from flyology_scapy.protocol import conversation, policy, replies, wire
from flyology_scapy.protocol.conversation import START, Position, resume_points, step

TABLES = Path(__file__).with_name("lua") / "tables.lua"

_WIDTH = 110
_ENUMS: tuple[type[IntEnum], ...] = (
    *(wire.Kind, wire.Status, wire.Sender, wire.Role, wire.Compensation, policy.Phase, conversation.State),
    *(events.EventType, events.Carried, events.Closing, events.Killer, records.Recorder, rules.Severity),
)


def _lua(value: Any, indent: str = "") -> str:
    if isinstance(value, bytes):
        return (
            '"' + "".join(chr(b) if b == 32 or bytes([b]).isalnum() else f"\\x{b:02x}" for b in value) + '"'
        )
    if isinstance(value, str | int):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    if isinstance(value, Mapping):
        items = [f"{_key(key)} = {_lua(each, inner)}" for key, each in value.items() if each is not None]
    else:
        items = [_lua(each, inner) for each in value]
    lines: list[str] = []
    for item in items:
        if lines and "{" not in item and len(inner + lines[-1] + item) + 3 <= _WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    if len(line := "{ " + ", ".join(items) + " }") + len(indent) <= _WIDTH - 20:
        return line
    return "{\n" + "".join(f"{inner}{line},\n" for line in lines) + indent + "}"


def _key(key: str | int) -> str:
    return key if isinstance(key, str) and key.isidentifier() else f"[{_lua(key)}]"


def _set(members: Iterable[Any]) -> dict[Any, bool]:
    return dict.fromkeys(sorted(members), True)


def _enum_name(names: type[IntEnum] | None) -> str | None:
    return names.__name__ if names else None


def _layout(layout: wire.Layout) -> dict[str, Any]:
    """Lua has no 64-bit integers, so the tests compare bytes."""

    def test(field: wire.Field) -> dict[str, Any]:
        low, high = (end.to_bytes(field.size) if field.is_integer else end for end in (field.low, field.high))
        common = {"first": field.offset + 1, "last": field.offset + field.size, "status": field.status}
        if low == high:
            return common | {"must_be": low}
        if (field.low, field.high) == (1, wire.U64_MAX):
            return common | {"must_not_be": bytes(field.size)}
        if field.size > 4:
            raise ValueError(f"the plugin cannot test the range of {field.name}")
        return common | {"low": field.low, "high": field.high}

    return {
        "name": layout.name,
        "size": layout.size,
        "fields": [
            {"name": field.name, "offset": field.offset, "size": field.size} for field in layout.fields
        ],
        "tests": list(map(test, layout.tests)),
    }


def _event(layout: events.EventLayout) -> list[dict[str, Any]]:
    choices = dict(layout.choices)
    return [
        {
            "name": field.name,
            "size": field.size or None,
            "names": _enum_name(field.names),
            "allowed": _set(choices[index]) if index in choices else None,
            "is_quiet": field.name in summary.QUIET_EVENT_FIELDS or None,
        }
        for index, field in enumerate(layout.fields)
    ]


def _conversation() -> dict[str, Any]:
    """Positions are numbered, and `steps` maps a kind to the next one."""
    known = sorted(channel.ANYWHERE)
    numbers = {position: number for number, position in enumerate(known, 1)}

    def row(position: Position) -> dict[str, Any]:
        moves = {kind: moved for kind in wire.Kind if (moved := step(position, wire.sender_of(kind), kind))}
        return {
            **position._asdict(),
            "steps": {kind: numbers[then] for kind, (then, _) in moves.items()},
            "rules": {kind: each.rule for kind, (_, each) in moves.items() if each.rule} or None,
        }

    points: dict[int, dict[int, list[int]]] = {kind: {} for kind in wire.Kind}
    for (kind, sequence), positions in sorted(resume_points().items()):
        points[kind][sequence] = [numbers[position] for position in positions]
    return {
        "START": numbers[START],
        "ANYWHERE": [numbers[position] for position in channel.ANYWHERE],
        "POSITIONS": list(map(row, known)),
        "RESUME_POINTS": points,
        "AWAITED": {
            state: {sender: channel.awaited(state, sender) or None for sender in wire.Sender}
            for state in conversation.State
        },
        "IDLE": _set(conversation.IDLE),
        "DONE": _set(conversation.DONE),
        "TERMINAL": _set(policy.TERMINAL),
        "PHASE_AFTER_FAILURE": {phase: policy.phase_after_failure(phase) for phase in policy.Phase},
        "ANSWERS": {reply: _set(commands) for reply, commands in replies.ANSWERS.items()},
    }


def lua_tables() -> str:
    enums = dict.fromkeys([*_ENUMS, *(field.names for field in RECORD_FIELDS if field.names)])
    tables = {
        "NAMES": {names.__name__: {member: member.name for member in names} for names in enums},
        "FIELDS": [
            {
                "name": field.name,
                "title": field.title,
                "type": f"uint{8 * field.size}" if field.type is fields.Type.unsigned else field.type.name,
                "names": _enum_name(field.names),
            }
            for field in RECORD_FIELDS
            if field.type is not fields.Type.protocol
        ],
        "MAGIC": wire.MAGIC,
        "MAXIMUM_PAYLOAD": wire.MAXIMUM_PAYLOAD,
        "CAPABILITY_MARKER": wire.CAPABILITY_MARKER,
        "HEADER": _layout(wire.HEADER),
        "PAYLOADS": {kind: _layout(layout) for kind, layout in wire.PAYLOADS.items()},
        "SENDER_OF": {kind: wire.sender_of(kind) for kind in wire.Kind},
        "UNUSED_KINDS": _set(wire.UNUSED_KINDS),
        "FORMAT_VERSION": events.FORMAT_VERSION,
        "EVENTS": {code: _event(layout) for code, layout in events.EVENT_LAYOUTS.items()},
        "ORIGIN_PREFIX": records.ORIGIN_PREFIX,
        "SEES_PROCESSES": _set(channel.SEES_PROCESSES),
        "SNAPPED": SNAPPED,
        **_conversation(),
        "RULES": [
            {
                "id": rule.id,
                "severity": rule.severity,
                "summary": rule.summary,
                "follows": rule.follows or None,
            }
            for rule in rules.RULES.values()
            if rule.scope is not rules.Scope.capture
        ],
        "FRAME_RULES": {status: rule.id for status, rule in rules.FRAME_RULES.items()},
        "PAYLOAD_RULES": {status: rule.id for status, rule in rules.PAYLOAD_RULES.items()},
        "PROTOCOL_COLUMNS": summary.PROTOCOL_COLUMNS,
        "INFO_TEXT_BYTES": summary.INFO_TEXT_BYTES,
        "ESCAPED_RANGES": fields.ESCAPED_RANGES,
    }
    return f"-- Generated by `python -m flyology_wireshark.tables`. Do not edit.\nreturn {_lua(tables)}\n"


if __name__ == "__main__":
    TABLES.write_text(lua_tables(), encoding="utf-8")
