"""One connection, a segment at a time: put segments in causal order, and make records of their bytes."""

from collections import OrderedDict
from heapq import heappop, heappush
from typing import NamedTuple

from flyology_scapy.capture.events import Close, Hole, encode_event
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.tags import SNAPPED
from flyology_scapy.capture.tcp.identity import MAXIMUM_PROBE_BYTES, Evidence, origin_of
from flyology_scapy.capture.tcp.lane import Lane, distance
from flyology_scapy.capture.tcp.segments import ACK, FIN, RST, SYN, Segment
from flyology_scapy.protocol.wire import HEADER, MAGIC, Sender

# Missing bytes are awaited within all of these limits, and then become a hole.
MAXIMUM_WAIT_PACKETS = 65_536
MAXIMUM_WAIT_NS = 120 * 10**9
MAXIMUM_HELD_BYTES = 1 << 20

WINDOW = 1 << 20  # a number further than this from the stream's place says nothing about the stream
CLOSE = encode_event(Close())
AFTER_EVERYTHING = 1 << 62

_FAR_BEHIND, _FAR_AHEAD = -(1 << 24), 1 << 30  # data out here is a later connection's
_SENDERS = tuple(Sender)
_SEQUENCE = HEADER.by_name["sequence"]
_LOST = b"TCP segments are not in the capture"
_JOINED = b"the capture starts inside a frame"
_UNFINISHED = b"the capture ends inside a frame"

Output = list[tuple[int, Record]]  # each record with the order of the packet that it follows


class _Piece(NamedTuple):
    order: int
    side: int
    is_event: bool
    data: bytes
    packet: Segment


class Connection:
    """`evidence` is None once the sides are known; records wait in `_early` until then."""

    __slots__ = (
        "_early",
        "_held",
        "_in_hole",
        "_order",
        "_output",
        "channel",
        "coordinator",
        "evidence",
        "held_bytes",
        "image",
        "is_foreign",
        "lanes",
    )

    def __init__(self, image: int, output: Output) -> None:
        self.image = image
        self.lanes = (Lane(), Lane())
        self.evidence: Evidence | None = Evidence()
        self.is_foreign = False
        self.channel = self.coordinator = self.held_bytes = self._order = 0
        self._output = output
        self._early: list[_Piece] = []
        self._held: OrderedDict[int, Segment] = OrderedDict()
        self._in_hole = [False, False]  # by side: a hole has been reported, and no frame has come since

    @property
    def is_closed(self) -> bool:
        return self.lanes[0].closed and self.lanes[1].closed

    @property
    def is_over(self) -> bool:
        return self.is_foreign or self.is_closed

    @property
    def is_steady(self) -> bool:
        """Nothing is in doubt, so the array path may carry on from here."""
        in_place = (lane.next is None or lane.searched is None for lane in self.lanes)
        return self.evidence is None and not self._held and all(in_place)

    @property
    def waiting_since(self) -> Segment | None:
        """The earliest packet whose records have yet to come out."""
        held = next(iter(self._held.values())) if self._held else None
        if self._early and self.evidence and self.evidence.coordinator is not None:
            return self._early[0].packet if not held or self._early[0].packet.order < held.order else held
        return held

    def is_replaced_by(self, segment: Segment) -> bool:
        """Does this segment belong to a later connection between the same ports?"""
        lane, peer = self.lanes[segment.side], self.lanes[1 - segment.side]
        if lane.first is None or lane.next is None:
            return segment.flags & (SYN | ACK) == SYN and peer.latest is not None
        if segment.flags & SYN:
            lateness = distance(lane.first, segment.seq + 1)
            return not 0 <= lateness <= (WINDOW if segment.flags & ACK else 0)
        return bool(segment.data) and not _FAR_BEHIND < distance(segment.seq, lane.next) < _FAR_AHEAD

    def feed(self, segment: Segment) -> None:
        lane, peer = self.lanes[segment.side], self.lanes[1 - segment.side]
        if segment.ack and peer.next is None:
            peer.next = segment.ack + (1 << 32)
        position = self._locate(lane, segment)
        if position is None or lane.next is None:
            self._reset_by(segment)
            return
        if not self._held and position <= lane.next and not self._unseen_acknowledged(segment):
            self._deliver(position, segment)
            return
        heappush(lane.held, (position, segment.order, segment))
        self._held[segment.order] = segment
        self.held_bytes += len(segment.data)
        self._deliver_ready()
        while self.held_bytes > MAXIMUM_HELD_BYTES:
            self._skip_one_gap()

    def expire(self, order: int, time_ns: int) -> None:
        """Stop waiting for whatever is overdue when this packet arrives."""
        while (since := self.waiting_since) and (
            order - since.order > MAXIMUM_WAIT_PACKETS or time_ns - since.time_ns > MAXIMUM_WAIT_NS
        ):
            if since.order in self._held:
                self._skip_one_gap()
            else:
                self._settle()

    def stop_waiting(self, for_retransmissions: bool = True) -> None:
        """Bytes that the peer has acknowledged will not be sent again, so they are always given up."""
        while self._held and (
            for_retransmissions or any(map(self._unseen_acknowledged, self._held.values()))
        ):
            self._skip_one_gap()
        if self.evidence and self.evidence.coordinator is not None:
            self._settle()

    def end(self, successor: Segment | None = None) -> None:
        """A new connection takes the ports, or else no more of this one will be seen."""
        while self._held:
            self._skip_one_gap()
        for side, lane in enumerate(self.lanes):
            if successor:
                self._close(side, successor)
            elif lane.latest and not lane.closed and not self._in_hole[side] and self._drop_partial(side):
                self._order = AFTER_EVERYTHING + lane.latest.order
                self._emit(side, True, encode_event(Hole(0, _UNFINISHED)), lane.latest)
        self._settle()

    def _locate(self, lane: Lane, segment: Segment) -> int | None:
        """The position of the segment's first byte; None for an empty one that has no place in the stream.

        A lane's first segment also fixes the lane's start.
        """
        seq = segment.seq + bool(segment.flags & SYN)
        if lane.first is None:
            if not (segment.data or segment.missing or segment.flags & (SYN | FIN)):
                return None
            ahead = WINDOW if lane.next is None else distance(seq, lane.next)
            is_keep_alive = ahead == -1 and len(segment.data) == 1
            follows_gap = 0 < ahead < WINDOW and not segment.flags & SYN and not _is_first_frame(segment.data)
            if not (is_keep_alive or follows_gap):
                lane.next = seq + (1 << 32)
            lane.first = lane.next
            if segment.flags & SYN:
                lane.searched = None
        assert lane.next is not None
        ahead = distance(seq, lane.next)
        return None if ahead > WINDOW and not (segment.data or segment.flags & FIN) else lane.next + ahead

    def _unseen_acknowledged(self, segment: Segment) -> int:
        """How many of the peer's bytes this segment's sender had, and we have not."""
        peer = self.lanes[1 - segment.side]
        if not segment.ack or peer.next is None or peer.closed:
            return 0
        ahead = distance(segment.ack, peer.next)
        return ahead if 0 < ahead <= WINDOW else 0

    def _deliver_ready(self) -> None:
        while ready := [
            lane.held[0][2]
            for lane in self.lanes
            if lane.held
            and (lane.closed or lane.held[0][0] <= (lane.next or 0))
            and not self._unseen_acknowledged(lane.held[0][2])
        ]:
            self._deliver_held(min(ready, key=lambda segment: segment.order).side)

    def _deliver_held(self, side: int) -> None:
        position, order, segment = heappop(self.lanes[side].held)
        del self._held[order]
        self.held_bytes -= len(segment.data)
        self._deliver(position, segment)

    def _skip_one_gap(self) -> None:
        position, _, segment = min(
            (lane.held[0] for lane in self.lanes if lane.held), key=lambda held: held[1]
        )
        lane, peer = self.lanes[segment.side], self.lanes[1 - segment.side]
        unseen = self._unseen_acknowledged(segment)
        if peer.held and peer.next is not None:
            unseen = min(unseen, peer.held[0][0] - peer.next)
        if lane.next is not None and position > lane.next and not lane.closed:
            self._skip(segment.side, position - lane.next, segment, _LOST)
        elif unseen > 0:
            self._skip(1 - segment.side, unseen, segment, _LOST)
        else:  # each side acknowledges what the other holds, as retransmissions can
            self._deliver_held(segment.side)
        self._deliver_ready()

    def _skip(self, side: int, length: int, witness: Segment, reason: bytes) -> None:
        lane = self.lanes[side]
        assert lane.next is not None
        lane.first = lane.first or lane.next
        lane.next += length
        length += self._drop_partial(side)
        if not self._in_hole[side]:
            self._in_hole[side] = True
            self._emit(side, True, encode_event(Hole(length, reason)), witness)

    def _drop_partial(self, side: int) -> int:
        if self.evidence:
            self.evidence.remnant(side, self.lanes[side].decoder.pending)
        return self.lanes[side].lose_place()

    def _deliver(self, position: int, segment: Segment) -> None:
        side, lane = segment.side, self.lanes[segment.side]
        self._reset_by(segment)
        if lane.closed or lane.next is None:
            return
        end = position + len(segment.data) + segment.missing
        if data := segment.data[lane.next - position :]:
            lane.next += len(data)
            if lane.latest is None or segment.order > lane.latest.order:
                lane.latest = segment
            self._take(side, data, lane.latest)
        if end > lane.next:
            self._skip(side, end - lane.next, segment, SNAPPED)
        if segment.flags & FIN and end == lane.next:
            lane.next += 1
            self._close(side, segment)

    def _reset_by(self, segment: Segment) -> None:
        if segment.flags & RST:
            self._close(segment.side, segment)
            self._close(1 - segment.side, segment)

    def _take(self, side: int, data: bytes, packet: Segment) -> None:
        lane = self.lanes[side]
        self._order = max(self._order, packet.order)
        was_searching = lane.searched is not None
        pieces = lane.pieces(data)
        if was_searching and lane.searched is None:
            if lane.skipped and not self._in_hole[side]:
                self._emit(side, True, encode_event(Hole(lane.skipped, _JOINED)), packet)
            self._in_hole[side] = False
        for piece in pieces:
            self._emit(side, False, piece, packet)
            if self.evidence:
                self.evidence.piece(side, piece, lane.skipped > 0)
                if self.evidence.is_decisive:
                    self._settle()
        if self.evidence:
            self.evidence.size += len(data)
            if self.evidence.size > MAXIMUM_PROBE_BYTES:
                self._settle()

    def _close(self, side: int, packet: Segment) -> None:
        lane = self.lanes[side]
        if lane.closed:
            return
        lane.closed = True
        if rest := lane.decoder.finish():
            if self.evidence:
                self.evidence.remnant(side, rest)
            self._emit(side, False, rest, packet)
        elif lane.searched and not self._in_hole[side]:
            self._emit(side, True, encode_event(Hole(lane.skipped + len(lane.searched), _JOINED)), packet)
        self._emit(side, True, CLOSE, packet)

    def _emit(self, side: int, is_event: bool, data: bytes, packet: Segment) -> None:
        self._order = max(self._order, packet.order)
        if self.evidence:
            self._early.append(_Piece(self._order, side, is_event, data, packet))
        elif not self.is_foreign:
            self._output.append((self._order, self._record(side, is_event, data, packet)))

    def _record(self, side: int, is_event: bool, data: bytes, packet: Segment) -> Record:
        sender = _SENDERS[side ^ self.coordinator]
        return Record(packet.time_ns, self.channel, sender, is_event, data, packet.number, packet.file)

    def _settle(self) -> None:
        if self.evidence is None:
            return
        coordinator, early, self.evidence, self._early = self.evidence.coordinator, self._early, None, []
        if coordinator is None or not early:
            self.is_foreign = True
            return
        packet = early[0].packet
        self.coordinator = coordinator
        self.channel = origin_of(packet.addresses, packet.side ^ coordinator) | self.image
        self._output += ((piece.order, self._record(*piece[1:])) for piece in early)


def _is_first_frame(data: bytes) -> bool:
    return data.startswith(MAGIC) and int.from_bytes(data[_SEQUENCE.offset :][: _SEQUENCE.size]) == 1
