"""A record's line in the packet list. The Wireshark plugin writes the same columns."""

from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flyology_scapy.analysis.dissection.fields import FIELDS, field_text
from flyology_scapy.analysis.dissection.frames import objects
from flyology_scapy.capture.events import EVENT_FIELDS, Call, Event, EventType, Return, type_of
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation, Kind, Role, Status

if TYPE_CHECKING:
    from flyology_scapy.analysis.dissection.dissected import Dissected

PROTOCOL_COLUMNS = ("Flyology", "Flyology-event")  # indexed by is_event
INFO_TEXT_BYTES = 256  # of any one text; its field has all of it
# Shown when they are not 0.
QUIET_EVENT_FIELDS = (
    "signal",
    "killer",
    "carried",
    "cause",
    "name_truncated",
    "message_truncated",
    "inferred",
    "kind",
)

_KINDS = objects(["", *(kind.name for kind in Kind)])
_PHASES = objects([f" [{phase.name}]" if phase else "" for phase in Phase])
_ROLES = {role: f" role={role.name}" for role in Role}
_COMPENSATIONS = {result: f" {result.name}" for result in Compensation}


class Summary(NamedTuple):
    number: int
    time_ns: int  # since the first packet
    source: str
    destination: str
    protocol: str
    length: int  # of the packet
    info: str


def summaries(dissected: "Dissected") -> list[Summary]:
    """One for each row."""
    batch, label = dissected.batch, dissected.notes.label
    coordinators, images = _peers("coordinator", label["coordinator"]), _peers("image", label["candidate"])
    sources, destinations = np.where(batch.sender, (images, coordinators), (coordinators, images))
    for row, event in dissected.events.items():
        if isinstance(event, Call | Return):
            ends = ("operator", coordinators[row])
            sources[row], destinations[row] = ends if isinstance(event, Call) else ends[::-1]
    columns = zip(
        batch.number.tolist(),
        (batch.time_ns - dissected.first_time_ns).tolist(),
        sources.tolist(),
        destinations.tolist(),
        objects(list(PROTOCOL_COLUMNS))[batch.is_event * 1].tolist(),
        dissected.facts["length"].tolist(),
        _infos(dissected),
        strict=True,
    )
    return list(map(tuple.__new__, repeat(Summary), columns))


def _peers(noun: str, ids: np.typing.NDArray[np.uint64]) -> np.typing.NDArray[np.object_]:
    distinct, which = np.unique(ids, return_inverse=True)
    return objects([f"{noun} {each}" if each else noun for each in distinct.tolist()])[which]


def _infos(dissected: "Dissected") -> list[str]:
    frames, notes = dissected.frames, dissected.notes
    tails = _PHASES[notes.phase]
    for row in np.flatnonzero(notes.breach).tolist():
        rule = notes.breach[row].rule
        tails[row] += f" [{rule.severity.name}: {rule.id}]"
    details = np.full(len(dissected), "", object)
    for name, texts in (("flyology.role", _ROLES), ("flyology.compensation", _COMPENSATIONS)):
        rows, values = dissected.column(FIELDS[name])
        details[rows] = objects([texts.get(value, "") for value in values.tolist()])
    rows = np.flatnonzero(frames.kind == Kind.Failure_Message)
    details[rows] = objects([f" {_quoted(text)}" for text in frames.payloads(rows)])
    numbers = (frames.headers[name].tolist() for name in (*Authority._fields, "sequence"))
    infos = [
        f"{kind} {coordinator}/{upgrade}/{candidate} seq={sequence}{detail}{tail}" if kind else tail
        for kind, coordinator, upgrade, candidate, sequence, detail, tail in zip(
            _KINDS[frames.kind].tolist(), *numbers, details.tolist(), tails.tolist(), strict=True
        )
    ]
    for row in np.flatnonzero((frames.kind == 0) & ~dissected.batch.is_event).tolist():
        infos[row] = f"{Status(frames.status[row]).name} length={dissected.batch.length[row]}{infos[row]}"
    for row, event in dissected.events.items():
        infos[row] = ("Unreadable event" if event is None else _event_info(type_of(event), event)) + infos[
            row
        ]
    return infos


def _quoted(text: bytes) -> str:
    return f'"{field_text(text[:INFO_TEXT_BYTES])}"' + ("..." if len(text) > INFO_TEXT_BYTES else "")


@lru_cache(maxsize=1024)
def _event_info(event_type: EventType, event: Event) -> str:
    """The type is part of the cache's key, since events of two types can be equal as tuples."""
    words = [event_type.name]
    for name, value in zip(event._fields, event, strict=True):
        if name in Authority._fields:
            words.append(f"{' ' if name == 'coordinator' else '/'}{value}")
        elif isinstance(value, bytes):
            words.append(f" {name}={_quoted(value)}" if value else "")
        elif value or name not in QUIET_EVENT_FIELDS:
            names = EVENT_FIELDS[name].names
            words.append(f" {name}={names(value).name if names and isinstance(value, int) else value}")
    return "".join(words)
