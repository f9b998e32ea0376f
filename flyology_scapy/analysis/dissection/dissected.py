"""A batch of records, with any field as a column."""

from collections import defaultdict
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.analysis.check.channel import Breach
from flyology_scapy.analysis.dissection.fields import (
    EVENT_PROTOCOL,
    FRAME_PROTOCOL,
    Field,
    Group,
    Type,
    field_named,
    field_text,
)
from flyology_scapy.analysis.dissection.frames import NO_STATUS, Column, Frames, objects
from flyology_scapy.analysis.dissection.packets import packet_keys
from flyology_scapy.analysis.dissection.summary import Summary, summaries
from flyology_scapy.analysis.dissection.tracker import Notes
from flyology_scapy.capture.batch import Batch, Ints, Mask
from flyology_scapy.capture.events import Event, decode_common_event
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, Kind


class Replies:
    """The first reply to each record, by the record's index. It fills as later batches are dissected.

    With `numbers_only` it takes half the memory, and serves `flyology.response_in` but not `partner`.
    """

    def __init__(self, numbers_only: bool = False) -> None:
        self.indices = self.numbers = np.zeros(0, np.uint32)  # 0 for none
        self._numbers_only = numbers_only

    def add(self, dissected: "Dissected") -> None:
        requests = dissected.notes.request
        rows = np.flatnonzero(requests["number"])
        answered, firsts = np.unique(requests["index"][rows], return_index=True)
        needed = int(dissected.indices[-1]) + 1

        def noted(column: NDArray[np.uint32], values: Ints) -> NDArray[np.uint32]:
            if needed > len(column):  # replaced, not resized: another thread may be reading it
                column = np.pad(column, (0, needed + needed // 8 - len(column)))
            column[answered] = np.where(column[answered], column[answered], values[rows[firsts]])
            return column

        self.numbers = noted(self.numbers, dissected.batch.number)
        if not self._numbers_only:
            self.indices = noted(self.indices, dissected.indices)


class Dissected:
    """Records in capture order; a row is one of them. The records of one packet are never split up."""

    def __init__(
        self,
        frames: Frames,
        indices: Ints,
        facts: NDArray[np.void],
        first_time_ns: int,
        notes: Notes | None,
        replies: Replies | None,
    ) -> None:
        self.batch: Batch = frames.batch
        self.indices = indices  # of each record in the whole dissection, from 0
        self.frames, self.facts, self.first_time_ns = frames, facts, first_time_ns
        self._notes, self._replies = notes, replies

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def notes(self) -> Notes:
        if self._notes is None:
            raise FlysharkError("this field needs the earlier packets: name it in the Dissection's `fields`")
        return self._notes

    @cached_property
    def packet_starts(self) -> Ints:
        """The first row of each packet."""
        return np.flatnonzero(np.diff(packet_keys(self.batch), prepend=-1))

    @cached_property
    def packet_of(self) -> Ints:
        """For each row, its packet's place in `packet_starts`."""
        starts = self.packet_starts
        return np.repeat(np.arange(len(starts)), np.diff(starts, append=len(self)))

    def take(self, rows: Ints | Mask | slice) -> "Dissected":
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            rows = np.flatnonzero(rows)
        chosen: Any = rows
        notes = None if self._notes is None else self._notes.take(chosen)
        frames = Frames(self.batch.take(rows))
        return Dissected(
            frames, self.indices[rows], self.facts[rows], self.first_time_ns, notes, self._replies
        )

    def data(self, row: int) -> bytes:
        return self.batch.take(slice(row, row + 1)).contents()[0]

    def summary(self, row: int) -> Summary:
        """For many rows, `summaries(dissected.take(rows))` is much faster."""
        return summaries(self.take(slice(row, row + 1)))[0]

    def finding(self, row: int) -> Breach | None:
        """The rule of frame or channel scope that this record breaks."""
        breach: Breach | None = self.notes.breach[row]
        return breach

    def partner(self, row: int) -> int | None:
        """The index of a reply's request, or of a request's first reply if that has been read."""
        if (request := self.notes.request[row])["number"]:
            return int(request["index"])
        return (self._replies and int(self._replies.indices[self.indices[row]])) or None

    @cached_property
    def events(self) -> dict[int, Event | None]:
        """By row. None for one that cannot be read."""
        rows = np.flatnonzero(self.batch.is_event)
        return dict(
            zip(rows.tolist(), map(decode_common_event, self.batch.take(rows).contents()), strict=True)
        )

    def column(self, field: Field | str) -> Column:
        """Times are in nanoseconds. A field of the packet belongs to the packet's first row."""
        field = field_named(field) if isinstance(field, str) else field
        if field.type is Type.protocol:
            rows = self.rows_with(field)
            return Column(rows, objects(self.batch.take(rows).contents()))
        match field.group:
            case Group.packet:
                return Column(self.packet_starts, self._of_packets(field.short_name)[self.packet_starts])
            case Group.frame:
                return self._of_frames(field.short_name)
            case Group.event:
                return self._of_events(field)
            case Group.channel:
                return self._of_channels(field.short_name)
            case Group.column:
                return Column(self.packet_starts, objects(self._of_summaries(field.short_name.lower())))

    def rows_with(self, field: Field) -> Ints:
        if field.name in (FRAME_PROTOCOL, EVENT_PROTOCOL):
            return np.flatnonzero(self.batch.is_event == (field.name == EVENT_PROTOCOL))
        return self.column(field).rows

    def _of_packets(self, name: str) -> Ints:
        match name:
            case "number":
                return self.batch.number
            case "len" | "Length":
                return self.facts["length"]
            case "time_delta":
                return self.facts["delta_ns"]
            case "time_relative" | "Time":
                return self.batch.time_ns - self.first_time_ns
        return self.batch.time_ns

    def _of_frames(self, name: str) -> Column:
        batch, frames = self.batch, self.frames
        match name:
            case "sender":
                return Column(np.arange(len(batch)), batch.sender)
            case "status":
                return _where(frames.status != NO_STATUS, frames.status)
            case "payload_status":
                return _where(frames.payload_status != NO_STATUS, frames.payload_status)
            case "payload":
                rows = np.flatnonzero(~batch.is_event & (batch.length > HEADER_LENGTH))
                return Column(rows, objects(frames.payloads(rows)))
            case "failure":
                rows = np.flatnonzero(frames.kind == Kind.Failure_Message)
                return Column(rows, objects(list(map(field_text, frames.payloads(rows)))))
        return (
            frames.header_column(HEADER.by_name[name])
            if name in HEADER.by_name
            else frames.payload_column(name)
        )

    @cached_property
    def _event_values(self) -> dict[str, dict[int, Any]]:
        values: dict[str, dict[int, Any]] = defaultdict(dict)
        for row, event in self.events.items():
            if event is not None:
                for name, value in zip(event._fields, event, strict=True):
                    values[name][row] = value
        return values

    def _of_events(self, field: Field) -> Column:
        batch, name = self.batch, field.short_name
        if name in (prefix := ("version", "type")):
            offset = prefix.index(name)
            return _where(batch.is_event & (batch.length > offset), batch.buffer[batch.start + offset])
        found = self._event_values[name]
        rows = np.fromiter(found, np.int64, len(found))
        if field.type is Type.text:
            return Column(rows, objects(list(map(lru_cache(field_text), found.values()))))
        return Column(rows, np.fromiter(found.values(), np.uint64, len(found)))

    def _of_channels(self, name: str) -> Column:
        label, phase, request, breach = self.notes
        match name:
            case "channel":
                return _where(label["channel"], label["channel"].astype(np.uint64))
            case "phase":
                return _where(phase, phase)
            case "request_in":
                return _where(request["number"], request["number"])
            case "response_time":
                return _where(request["number"], self.batch.time_ns - request["time_ns"])
            case "response_in":
                numbers = np.zeros(len(self), np.uint32)
                if self._replies:
                    numbers = self._replies.numbers[self.indices]
                return _where(numbers, numbers)
        rows, breaches = _where(breach, breach)
        if name == "rule":
            return Column(rows, objects([each.rule.id for each in breaches]))
        return Column(rows, np.array([each.rule.severity for each in breaches], np.uint8))

    @cached_property
    def packet_summaries(self) -> list[Summary]:
        """One for each packet, with the Info of all its frames."""
        lines, starts = summaries(self), self.packet_starts.tolist()
        if len(starts) == len(lines):
            return lines
        infos = [line.info for line in lines]
        bounds = zip(starts, [*starts[1:], len(lines)], strict=True)
        return [Summary(*lines[end - 1][:-1], ", ".join(infos[start:end])) for start, end in bounds]

    def _of_summaries(self, name: str) -> list[str]:
        return [getattr(line, name) for line in self.packet_summaries]


def _where(present: NDArray[Any], values: NDArray[Any]) -> Column:
    rows = np.flatnonzero(present)
    return Column(rows, values[rows])
