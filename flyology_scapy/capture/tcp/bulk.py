"""The array path: whole frames out of connections whose segments came in order, perhaps twice.

It decides nothing that is in doubt. Such a 4-tuple is left untouched, for `Table.feed`.
"""

import numpy as np

from flyology_scapy.capture.batch import SENDER_OF_KIND, SLACK, Ints, Mask, Octets, PlacedBatch, gather, spans
from flyology_scapy.capture.columns import Columns, changes
from flyology_scapy.capture.records import IMAGE_MASK
from flyology_scapy.capture.tcp.connection import CLOSE, WINDOW, Connection
from flyology_scapy.capture.tcp.identity import DECISIVE_LEAD, image_of, origin_of
from flyology_scapy.capture.tcp.lane import SEQUENCE_MASK
from flyology_scapy.capture.tcp.segments import ACK, FIN, RST, SYN, Segments
from flyology_scapy.capture.tcp.table import Table
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, MAGIC, MAGIC_NUMBER, MAXIMUM_PAYLOAD


def find_magic(buffer: Octets) -> Ints:
    starts = np.flatnonzero(buffer[: -len(MAGIC)] == MAGIC[0])
    return starts.compress(gather(buffer, starts, ">u4") == MAGIC_NUMBER)


def take_clean(segments: Segments, table: Table) -> tuple[PlacedBatch, Mask]:
    """The records of the clean connections, and which segments are left. Segments are sorted by key."""
    bulk = _Bulk(segments, table)
    bulk.load_states()
    bulk.trim_repeats()
    bulk.test_numbers()
    bulk.cut_frames()
    bulk.name_sides()
    bulk.spread_doubt()
    records = bulk.records()
    bulk.store_states()
    return records, bulk.doubtful[bulk.group]


class _Bulk:
    """A group is one connection's segments. With `count` groups, group g has the lanes g and count + g."""

    def __init__(self, segments: Segments, table: Table) -> None:
        self.segments, self.table = segments, table
        new_key = changes(segments.key)
        opens = segments.flags & (SYN | ACK) == SYN
        self.firsts = np.flatnonzero(new_key | opens)
        self.count = count = len(self.firsts)
        self.group = np.cumsum(new_key | opens) - 1
        self.lane = self.group + segments.side.astype(np.int64) * count
        self.keys, self.opens = segments.key[self.firsts], opens[self.firsts]
        self.first_of_key = new_key[self.firsts]
        self.last_of_key = np.roll(self.first_of_key, -1)
        self.doubtful = np.zeros(count, np.bool_)
        self.is_new = np.ones(count, np.bool_)
        self.channel, self.coordinator = np.zeros(count, np.uint64), np.zeros(count, np.uint8)
        self.states: dict[int, Connection] = {}
        # By lane.
        self.base = np.zeros(2 * count, np.int64)
        self.resumed, self.closed = np.zeros((2, 2 * count), np.bool_)
        self.pending: dict[int, bytes] = {}

    def _doubt(self, lanes: Ints) -> None:
        self.doubtful[lanes % self.count] = True

    def load_states(self) -> None:
        table, groups = self.table, np.flatnonzero(self.first_of_key)
        keys = self.keys[groups].tolist()
        self.image = np.maximum(self.keys & IMAGE_MASK, 1)
        images = self.image[groups]
        is_open = np.fromiter(map(table.open.__contains__, keys), np.bool_)
        has_ended = np.fromiter(map(table.ended.__contains__, keys), np.bool_)
        is_taken = np.fromiter(map(table.images.__contains__, images.tolist()), np.bool_)
        ranked = np.sort(images)
        is_shared = np.isin(images, ranked[~changes(ranked)])
        opens = self.opens[groups]
        self.doubtful[groups] = is_shared | np.where(is_open, opens, is_taken | has_ended & ~opens)
        for group, key in zip(groups[is_open].tolist(), self.keys[groups[is_open]].tolist(), strict=True):
            self.states[group] = connection = table.open[key]
            if not connection.is_steady or connection.image != image_of(key):
                self.doubtful[group] = True
                continue
            self.is_new[group] = False
            self.channel[group], self.coordinator[group] = connection.channel, connection.coordinator
            for index, lane in zip((group, group + self.count), connection.lanes, strict=True):
                if lane.next is not None:
                    self.resumed[index], self.base[index], self.closed[index] = True, lane.next, lane.closed
                if lane.decoder.pending:
                    self.pending[index] = lane.decoder.pending

    def trim_repeats(self) -> None:
        """Find where each new lane starts, and count as `repeated` the bytes that have been seen before."""
        segments, lane = self.segments, self.lane
        rows = np.flatnonzero((segments.length > 0) | (segments.flags & (SYN | FIN) != 0))
        self.repeated = np.zeros(len(segments), np.int64)
        for side in (0, 1):
            own = rows[segments.side[rows] == side]
            lanes, seq, length = lane[own], segments.seq[own], segments.length[own]
            starts = changes(lanes) & ~self.resumed[lanes]
            self.base[lanes[starts]] = seq[starts] + (1 << 32)
            floor = lanes << 34  # keeps the running maximum within its lane
            offset = floor + (seq - self.base[lanes]).astype(np.int32)
            seen = np.maximum(np.maximum.accumulate(np.append(0, offset + length))[:-1], floor) - offset
            self.repeated[own] = np.clip(seen, 0, length) * (seen < WINDOW)
        self.length = segments.length - self.repeated

    def test_numbers(self) -> None:
        """Each segment must start where the last one ended, and acknowledge nothing that is still to come."""
        segments, lane, count = self.segments, self.lane, self.count
        syn, fin = segments.flags & SYN != 0, segments.flags & FIN != 0
        used = self.length + syn + fin
        before, totals = [], []
        for side in (0, 1):
            own = used * (segments.side == side)
            earlier = np.cumsum(own) - own
            before.append(earlier - earlier[self.firsts][self.group])
            totals.append(np.add.reduceat(own, self.firsts))
        self.total = np.concatenate(totals)
        own_before = np.where(segments.side, before[1], before[0])
        peer_before = before[0] + before[1] - own_before
        peer = np.where(segments.side, lane - count, lane + count)

        starts = (used > 0) & (own_before == 0) & ~self.resumed[lane]
        self.started = self.resumed | (self.total > 0)
        self.has_syn = np.zeros(2 * count, np.bool_)
        self.has_syn[lane[syn]] = True
        ahead = (segments.seq + self.repeated - self.base[lane] - own_before).astype(np.int32)
        unseen = (segments.ack - self.base[peer] - peer_before) & SEQUENCE_MASK
        peer_is_silent = (peer_before == 0) & ~self.resumed[peer]
        odd = np.where(used, (ahead != 0) | self.closed[lane], (ahead > 0) & self.started[lane])
        odd |= (segments.ack != 0) & (unseen != 0) & ((unseen <= WINDOW) | peer_is_silent)
        odd |= (segments.ack != 0) & ~self.started[peer]
        odd |= (segments.flags & RST != 0) | (segments.missing != 0)
        odd |= syn & (~starts | (segments.length > 0) | fin | (segments.flags & ACK == 0) & (peer_before > 0))
        odd |= fin & (own_before + used != self.total[lane])
        self._doubt(lane[odd])
        self.fins = np.flatnonzero(fin)
        self.closed[lane[self.fins]] = True

    def _join_streams(self) -> tuple[Ints, Ints, Ints]:
        """Lay every lane's bytes end to end. Returns the segments with data, their ends, and lanes' sizes."""
        segments = self.segments
        wanted = (self.length > 0) & ~self.doubtful[self.group]
        rows = np.concatenate([np.flatnonzero(wanted & (segments.side == side)) for side in (0, 1)])
        length, lane = self.length[rows], self.lane[rows]
        stream = segments.buffer[spans(segments.start[rows] + self.repeated[rows], length)]
        sizes = np.bincount(lane, length, 2 * self.count).astype(np.int64)
        carried = np.zeros_like(sizes)
        if self.pending:
            carried[list(self.pending)] = list(map(len, self.pending.values()))
            pending = np.frombuffer(b"".join(data for _, data in sorted(self.pending.items())), np.uint8)
            stream = np.insert(stream, np.repeat(np.cumsum(sizes) - sizes, carried), pending)
        self.stream = np.concatenate([stream, np.frombuffer(CLOSE + bytes(SLACK), np.uint8)])
        self.close_at = len(stream)
        self.latest = np.full(2 * self.count, -1)
        self.latest[lane] = rows
        return rows, np.cumsum(length) + np.cumsum(carried)[lane], sizes + carried

    def cut_frames(self) -> None:
        """Frames must fill each lane from its start, but for an unfinished one at the end."""
        rows, row_ends, sizes = self._join_streams()
        self.lane_end = np.cumsum(sizes)
        lane_start = self.lane_end - sizes
        starts = find_magic(self.stream)
        lane = self.lane_end.searchsorted(starts, "right")
        headers = Columns(self.stream, starts, HEADER)
        ends = starts + HEADER_LENGTH + headers["length"]
        whole = np.flatnonzero((ends <= self.lane_end[lane]) & (headers["length"] <= MAXIMUM_PAYLOAD))
        starts, ends, lane = starts[whole], ends[whole], lane[whole]
        self._doubt(lane[starts != np.where(changes(lane), lane_start[lane], np.roll(ends, 1))])

        self.tail = lane_start.copy()
        self.tail[lane] = ends
        left = self.lane_end - self.tail
        header = Columns(self.stream, self.tail, HEADER)
        is_junk = (header["magic"] != MAGIC_NUMBER) | (header["length"] > MAXIMUM_PAYLOAD)
        is_adrift = (self.tail == lane_start) & ~self.resumed & ~self.has_syn & self.started
        self._doubt(np.flatnonzero(is_adrift | (left > 0) & self.closed | (left >= HEADER_LENGTH) & is_junk))

        completing = rows[row_ends.searchsorted(ends)]
        order = np.argsort(completing, kind="stable")
        self.frame_row, self.frame_start, self.frame_end = completing[order], starts[order], ends[order]

    def name_sides(self) -> None:
        """A new connection's first frames must be valid, and agree on who the coordinator is."""
        frames = np.bincount(self.group[self.frame_row], minlength=self.count)
        self.doubtful |= self.is_new & (frames < DECISIVE_LEAD)
        groups = np.flatnonzero(self.is_new & ~self.doubtful)
        voters = (np.cumsum(frames) - frames)[groups] + np.arange(DECISIVE_LEAD)[:, None]
        headers = Columns(self.stream, self.frame_start[voters.ravel()], HEADER)
        votes = (
            self.segments.side[self.frame_row[voters]] ^ SENDER_OF_KIND[headers["kind"].reshape(voters.shape)]
        )
        self.doubtful[groups] = ~(headers.are_valid().reshape(voters.shape) & (votes == votes[0])).all(axis=0)
        self.coordinator[groups] = votes[0]
        firsts = self.firsts[groups]
        addresses, is_destination = self.segments.addresses[firsts], self.segments.side[firsts] ^ votes[0]
        origins = np.fromiter(map(origin_of, addresses.tolist(), is_destination.tolist()), np.uint64)
        self.channel[groups] = origins | self.image[groups]

    def spread_doubt(self) -> None:
        """Connections that use the same ports in turn go one way together."""
        self.is_closed = self.closed.reshape(2, -1).all(axis=0)
        self.doubtful |= ~self.last_of_key & ~self.is_closed
        by_key = np.logical_or.reduceat(self.doubtful, np.flatnonzero(self.first_of_key))
        self.doubtful = by_key[np.cumsum(self.first_of_key) - 1]

    def records(self) -> PlacedBatch:
        segments, closes = self.segments, len(self.fins)
        rows = np.concatenate([self.frame_row, self.fins])
        group = self.group[rows]
        return PlacedBatch(
            self.stream,
            start=np.concatenate([self.frame_start, np.full(closes, self.close_at)]),
            length=np.concatenate([self.frame_end - self.frame_start, np.full(closes, len(CLOSE))]),
            is_event=np.arange(len(rows)) >= len(self.frame_row),
            channel=self.channel[group],
            sender=segments.side[rows] ^ self.coordinator[group],
            **{name: getattr(segments, name)[rows] for name in ("order", "time_ns", "number", "file")},
        ).take(~self.doubtful[group])

    def store_states(self) -> None:
        table, places = self.table, (self.base + self.total).reshape(2, -1)
        for group in np.flatnonzero(~self.doubtful & ~self.is_new & self.is_closed).tolist():
            table.drop(int(self.keys[group]))
        ended = ~self.doubtful & self.is_closed & self.last_of_key
        endings = zip(*places[:, ended].tolist(), strict=True)
        table.ended.update(zip(self.keys[ended].tolist(), endings, strict=True))

        groups = np.flatnonzero(~self.doubtful & ~self.is_closed)
        connections = []
        for group, key in zip(groups.tolist(), self.keys[groups].tolist(), strict=True):
            if (connection := self.states.get(group)) is None:
                connection = table.begin(key)
                connection.evidence = None
                connection.channel, connection.coordinator = (
                    int(self.channel[group]),
                    int(self.coordinator[group]),
                )
            table.open.move_to_end(key)
            connections.append(connection)
        for side in (0, 1):
            self._store_lanes(connections, side, groups + side * self.count)

    def _store_lanes(self, connections: list[Connection], side: int, lanes: Ints) -> None:
        first = self.base + self.has_syn
        columns = (self.total, self.base, first, self.closed, self.tail, self.lane_end, self.latest)
        latest = iter(self.segments.take(self.latest[lanes][self.latest[lanes] >= 0]))
        rows = zip(connections, *(column[lanes].tolist() for column in columns), strict=True)
        for connection, used, base, start, closed, tail, end, row in rows:
            if used:
                lane = connection.lanes[side]
                lane.first, lane.next, lane.closed = lane.first or start, base + used, closed
                lane.searched, lane.decoder.pending = None, self.stream[tail:end].tobytes()
                lane.latest = next(latest) if row >= 0 else lane.latest
