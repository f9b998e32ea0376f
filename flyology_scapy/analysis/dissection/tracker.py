"""Follow every channel, and note for each record its phase, its request and its finding."""

from collections.abc import Hashable
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.analysis.dissection.frames import NO_STATUS, Frames
from flyology_scapy.analysis.dissection.lanes import NAME, NO_STAMP, Lane
from flyology_scapy.analysis.dissection.moves import Link, Move, Moves
from flyology_scapy.capture.batch import Ints, Mask, Octets, gather
from flyology_scapy.capture.events import (
    FORMAT_VERSION,
    PREFIX_LENGTH,
    Call,
    EventType,
    Return,
    Spawn,
    SpawnFailed,
    decode_event,
)
from flyology_scapy.capture.records import ORIGIN_SHIFT, Recorder, recorder_of
from flyology_scapy.protocol.conversation import DONE
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import (
    AUTHORITY_BYTES,
    HEADER_LENGTH,
    PROOF,
    PROVISION,
    Kind,
    Sender,
    Status,
)

# Past this, half are forgotten: the finished ones first, then the oldest.
MAXIMUM_CHANNELS = 100_000

LABEL = np.dtype([(name, ">u8") for name in ("channel", "coordinator", "upgrade", "candidate")])
STAMP = np.dtype([(name, np.int64) for name in ("index", "number", "time_ns")])

_SENDERS = tuple(Sender)
_PROVISIONED_OFFSET = HEADER_LENGTH + PROVISION.by_name["topology_epoch"].offset  # a proof lies here
_SEQUENCE_BITS = 8
_COMMAND, _ANSWERS_LATEST = int(Link.Command), int(Link.Answers_Latest)
_MAY_BEGIN = b""  # in place of a proof: the record may begin a channel, or belong to none
_NAMING_EVENTS = (EventType.Spawn, EventType.Spawn_Failed, EventType.Call, EventType.Return)
_NAMING_PREFIXES = frozenset(bytes([FORMAT_VERSION, event_type]) for event_type in _NAMING_EVENTS)
_LONGEST_TOKEN = 400
_DRAINING_PREVIOUS = Phase.Draining_Previous


class Notes(NamedTuple):
    """By record. Channels and packets count from 1, so 0 stands for none; so does the phase Stable."""

    label: NDArray[np.void]  # LABEL: the channel, and its authority as far as it is known
    phase: Octets
    request: NDArray[np.void]  # STAMP
    breach: NDArray[np.object_]

    def take(self, rows: Ints | slice) -> "Notes":
        return Notes._make(column[rows] for column in self)


class Tracker:
    def __init__(self) -> None:
        self._moves = Moves()
        self._lanes: dict[int, Lane] = {}
        self._serving: dict[tuple[int, bytes], Lane | None] = {}  # by origin and coordinator id
        self._indices = count(1)

    def follow(self, frames: Frames, indices: Ints) -> Notes:
        """`indices` name the records, for those that answer them."""
        batch, lanes = frames.batch, self._lanes
        stamps = np.stack([indices, batch.number, batch.time_ns], axis=1).view(f"V{STAMP.itemsize}")[:, 0]
        self._batch, self._breaches = batch, np.full(len(batch), None, object)
        labels: list[bytes] = []
        requests = [NO_STAMP] * len(batch)
        phases = bytearray(len(batch))
        rows = zip(count(), batch.channel.tolist(), *_digest(frames), stamps.tolist())
        for row, channel, token, name, extra, stamp in rows:
            lane = lanes.get(channel)
            if lane is None or extra is _MAY_BEGIN:
                if extra is _MAY_BEGIN and name is None and (noted := self._naming_event(row, channel)):
                    labels.append(noted[0])
                    phases[row] = noted[1]
                    continue
                hello = name if extra is _MAY_BEGIN else None
                if lane is None or (hello and lane.is_replaced_by_hello(hello)):
                    lane = self._begin(channel, hello or b"", spawned=False)
            move = lane.node.moves.get(token) if name is None or name == lane.name else None
            if move is None or (extra and not _fits(lane, token, extra)):
                move = self._judge(row, lane, token, name, extra)
            lane.node, phase, link, is_plain, _, _ = move
            if link == _COMMAND:
                lane.earlier, lane.latest = lane.latest, stamp
            elif link:
                requests[row] = lane.latest if link == _ANSWERS_LATEST else lane.earlier
            if not is_plain:
                self._follow_up(row, channel, lane, move)
            phases[row] = lane.outcome or phase
            labels.append(lane.label)
        if len(lanes) > MAXIMUM_CHANNELS:
            self._forget()
        return Notes(
            np.frombuffer(b"".join(labels), LABEL),
            np.frombuffer(phases, np.uint8),
            np.frombuffer(b"".join(requests), STAMP),
            self._breaches,
        )

    def _data(self, row: int) -> bytes:
        start = self._batch.start.item(row)
        return self._batch.buffer.data[start : start + self._batch.length.item(row)].tobytes()

    def _naming_event(self, row: int, channel: int) -> tuple[bytes, int] | None:
        """Its label and phase; None if it is damaged. An operator's call belongs to no channel."""
        event = decode_event(self._data(row))
        if not isinstance(event, Spawn | SpawnFailed | Call | Return):
            return None
        name = NAME.pack(event.coordinator, event.upgrade, event.candidate)
        if isinstance(event, Call | Return):
            return bytes(8) + name, 0
        lane = self._begin(channel, name, spawned=True)
        if isinstance(event, SpawnFailed):
            lane.outcome, lane.gone = Phase.Failed, True
        return lane.label, lane.outcome or lane.node.phase

    def _begin(self, channel: int, name: bytes, spawned: bool) -> Lane:
        node = self._moves.start(recorder_of(channel), bool(name))
        self._lanes[channel] = lane = Lane(next(self._indices), node, name, spawned)
        return lane

    def _judge(self, row: int, lane: Lane, token: Hashable, name: bytes | None, extra: bytes | None) -> Move:
        is_general = (
            token and (name is None or name == lane.name) and (not extra or _fits(lane, token, extra))
        )
        name_before = lane.name
        move = self._moves.judge(lane, _SENDERS[self._batch.sender.item(row)], name is None, self._data(row))
        if is_general and lane.name == name_before:
            lane.node.moves[token] = move
        return move

    def _follow_up(self, row: int, channel: int, lane: Lane, move: Move) -> None:
        if move.breach:
            self._breaches[row] = move.breach
        if move.ending:
            if recorder_of(channel) is not Recorder.Tcp:  # Wireshark shows a dissector no FIN
                lane.end(_SENDERS[self._batch.sender.item(row)], move.ending)
        elif move.phase is _DRAINING_PREVIOUS:
            if lane.promoted:
                lane.move_after_promotion()
            else:
                coordinator = (channel >> ORIGIN_SHIFT, lane.name[:8])
                self._serving[coordinator] = lane.promote(self._serving.get(coordinator))

    def _forget(self) -> None:
        lanes = self._lanes
        finished = [channel for channel, lane in lanes.items() if lane.gone or lane.node.state in DONE]
        for channel in finished[: len(lanes) - MAXIMUM_CHANNELS // 2]:
            del lanes[channel]
        for channel in list(islice(lanes, max(len(lanes) - MAXIMUM_CHANNELS * 3 // 4, 0))):
            del lanes[channel]
        kept = set(lanes.values())
        self._serving = {coordinator: lane for coordinator, lane in self._serving.items() if lane in kept}


def _fits(lane: Lane, token: Any, proof: bytes) -> bool:
    """Whether a frame's proof leaves its move as it is for every other lane. A provision sets the proof."""
    if token >> _SEQUENCE_BITS + 1 == Kind.Provision:
        lane.proof = lane.proof or proof
        return True
    return proof == lane.proof


def _digest(frames: Frames) -> tuple[list[Hashable], list[bytes | None], list[Any]]:
    """For each record: a token, its authority (None for an event), and its proof or _MAY_BEGIN.

    Equal tokens move a channel alike, given its authority and proof. 0 stands for a record that has none.
    """
    batch, kind, sequence = frames.batch, frames.kind, frames.headers["sequence"]
    may_be_any_size = (kind == Kind.Failure_Message) | (frames.payload_status == Status.Decoded)
    is_empty = (frames.payload_status == NO_STATUS) & (batch.length == HEADER_LENGTH)
    is_clean: Mask = (kind > 0) & (may_be_any_size | is_empty) & (sequence < 1 << _SEQUENCE_BITS)
    codes = (kind.astype(np.uint64) << 1 | batch.sender) << _SEQUENCE_BITS | sequence
    tokens: list[Hashable] = (codes * is_clean).tolist()
    names = frames.headers.at(AUTHORITY_BYTES.start, f"V{NAME.size}", NAME.size).astype(object)
    names[batch.is_event] = None
    extras = np.full(len(batch), None, object)
    for layout, offset in ((PROVISION, _PROVISIONED_OFFSET), (PROOF, HEADER_LENGTH)):
        rows = np.flatnonzero(frames.carrying(layout) & is_clean)
        extras[rows] = gather(batch.buffer, batch.start[rows] + offset, f"V{PROOF.size}").astype(object)
    listed: list[Any] = extras.tolist()
    is_first_hello = (kind == Kind.Hello) & (sequence == 1) & (batch.sender == Sender.Coordinator)
    for row in np.flatnonzero(is_first_hello).tolist():
        listed[row] = _MAY_BEGIN
    rows = np.flatnonzero(batch.is_event)
    for row, sender, data in zip(
        rows.tolist(), batch.sender[rows].tolist(), batch.take(rows).contents(), strict=True
    ):
        if data[:PREFIX_LENGTH] in _NAMING_PREFIXES:
            listed[row] = _MAY_BEGIN
        else:
            tokens[row] = (sender, data) if len(data) <= _LONGEST_TOKEN else 0
    return tokens, names.tolist(), listed
