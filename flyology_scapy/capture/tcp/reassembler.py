"""Packets in, records out: pick the connections worth following, and send each down the right path."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Batch, Mask, PlacedBatch, gather
from flyology_scapy.capture.pcap.packets import Packets
from flyology_scapy.capture.tcp.bulk import find_magic, take_clean
from flyology_scapy.capture.tcp.segments import SYN, Segments, segments_in
from flyology_scapy.capture.tcp.table import FOREIGN, Table
from flyology_scapy.protocol.wire import HEADER_LENGTH, MAGIC

MAXIMUM_BUFFERED_BYTES = 16 << 20  # out of order, over all connections
MAXIMUM_BACKLOG_BYTES = 16 << 20

_SMALL_BYTES = 256 << 10
_COLUMN_BYTES = 128  # about, of a segment
_SCALAR_ROWS = 8192  # at a time, so that the limits hold within a chunk too

Keys = NDArray[np.uint64]


def _among(keys: Keys, wanted: Keys) -> Mask:
    """`wanted` is sorted."""
    found: Mask = wanted.take(wanted.searchsorted(keys), mode="clip") == keys
    return found


class _Backlog:
    """The latest segments of connections that have shown no magic, in case one does."""

    def __init__(self) -> None:
        self._parts: deque[Segments] = deque()

    @staticmethod
    def _size(part: Segments) -> int:
        return len(part.buffer) + len(part) * _COLUMN_BYTES

    def add(self, segments: Segments) -> None:
        if not len(segments):
            return
        if segments.length.sum() < _SMALL_BYTES:
            segments = segments.compact()
            if self._parts and self._size(self._parts[-1]) < _SMALL_BYTES:
                segments = Segments.concatenate([self._parts.pop(), segments])
        self._parts.append(segments)
        while len(self._parts) > 1 and sum(map(self._size, self._parts)) > MAXIMUM_BACKLOG_BYTES:
            self._parts.popleft()

    def recall(self, keys: Keys) -> list[Segments]:
        recalled = []
        for index, part in enumerate(list(self._parts) if len(keys) else ()):
            if (wanted := _among(part.key, keys)).any():
                recalled.append(part.take(wanted).compact())
                self._parts[index] = part.take(~wanted)
        return recalled


class Reassembler:
    """With `in_bulk` off, every segment takes the scalar path, which the array path must equal."""

    def __init__(self, in_bulk: bool = True) -> None:
        self._in_bulk = in_bulk
        self._table = Table()
        self._backlog = _Backlog()

    @property
    def waiting_since(self) -> int | None:
        """The order of the earliest packet whose records are being held back."""
        packets = (connection.waiting_since for connection in self._table.waiting.values())
        return min((packet.order for packet in packets if packet), default=None)

    def feed(self, packets: Packets, first_order: int) -> list[PlacedBatch]:
        table, batches = self._table, []
        segments = segments_in(packets, first_order)
        if self._in_bulk and len(segments) and len(segments := self._worth_following(segments)):
            records, left = take_clean(segments, table)
            batches.append(records)
            rows = np.flatnonzero(left)
            segments = segments.take(rows[np.argsort(segments.order[rows])])
        for start in range(0, len(segments), _SCALAR_ROWS):
            for segment in segments.take(slice(start, start + _SCALAR_ROWS)):
                table.feed(segment)
            table.trim()
            batches += self._scalar_records()
        for key in list(table.waiting):
            table.expire(key, first_order + len(packets) - 1, int(packets.time_ns[-1]))
        if sum(connection.held_bytes for connection in table.waiting.values()) > MAXIMUM_BUFFERED_BYTES:
            self._stop_waiting(for_retransmissions=True)
        table.trim()
        return batches + self._scalar_records()

    def pause(self) -> list[PlacedBatch]:
        """A live input has gone quiet, so segments that were merely out of order would have come by now."""
        self._stop_waiting(for_retransmissions=False)
        return self._scalar_records()

    def finish(self) -> list[PlacedBatch]:
        for key in list(self._table.open):
            self._table.end(key)
        return self._scalar_records()

    def _stop_waiting(self, for_retransmissions: bool) -> None:
        for key, connection in list(self._table.waiting.items()):
            connection.stop_waiting(for_retransmissions)
            self._table.review(key, connection)

    def _scalar_records(self) -> list[PlacedBatch]:
        if not (output := self._table.output):
            return []
        orders, records = zip(*output, strict=True)
        output.clear()
        return [PlacedBatch.of(Batch.from_records(records), orders)]

    def _worth_following(self, segments: Segments) -> Segments:
        """The segments of connections that are open or show the magic, sorted by key."""
        keys, which = np.unique(segments.key, return_inverse=True)
        is_open = np.fromiter(map(self._table.open.__contains__, keys.tolist()), np.bool_)
        wanted = is_open.copy()
        wanted[which[_show_magic(segments)]] = True
        self._backlog.add(segments.take(~wanted[which]))
        newcomers = keys[wanted & ~is_open]
        recalled = self._backlog.recall(newcomers)
        segments = segments.take(wanted[which])
        if recalled:
            sparse = segments.length.sum() < _SMALL_BYTES
            segments = Segments.concatenate([*recalled, segments.compact() if sparse else segments])
        ended = self._table.ended
        if foreign := [key for key in ended.keys() & newcomers.tolist() if ended[key] is FOREIGN]:
            lasting = np.setdiff1d(np.array(foreign, np.uint64), segments.key[segments.flags & SYN != 0])
            segments = segments.take(~np.isin(segments.key, lasting))
        return segments.take(np.argsort(segments.key, kind="stable"))


def _show_magic(segments: Segments) -> Mask:
    """Which segments hold the magic, or end with its start. One letter after a long run means nothing."""
    buffer, end = segments.buffer, segments.start + segments.length
    order = np.argsort(segments.start, kind="stable")
    found = find_magic(buffer)
    rows = order[segments.start[order].searchsorted(found, "right") - 1]
    shows = np.zeros(len(segments), np.bool_)
    shows[rows[(found >= segments.start[rows]) & (found + len(MAGIC) <= end[rows])]] = True
    last = gather(buffer, end - len(MAGIC), ">u4")
    for size in range(1, len(MAGIC)):
        telling = (segments.length >= size) & ((size > 1) | (segments.length <= HEADER_LENGTH))
        shows |= telling & (last & (1 << 8 * size) - 1 == int.from_bytes(MAGIC[:size]))
    return shows
