"""A capture read once, checked and dissected, and kept in a temporary file for random access."""

import pickle
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from tempfile import SpooledTemporaryFile, gettempdir
from threading import Lock

import numpy as np

from flyology_scapy.analysis.check.checking import Checking, Reading
from flyology_scapy.analysis.dissection import Dissected, Dissection, Replies
from flyology_scapy.analysis.dissection.frames import Frames
from flyology_scapy.capture.batch import Batch, Ints
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath

_IN_MEMORY_BYTES = 8 << 20
_PIECES_CACHED = 2
_WRAPPING_BYTES = 128  # around a record in a capture file. More than that is other traffic


class Spool:
    """Bytes by their offset. One thread may add while others read."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self._lock = Lock()

    def add(self, data: bytes) -> int:
        with self._lock:
            try:
                offset, unwritten = self._file.seek(0, 2), memoryview(data)
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError as error:
                raise FlysharkError(
                    f"{gettempdir()}: cannot write a temporary file: {error.strerror}; set TMPDIR"
                ) from error
            return offset

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        with self._lock:
            self._file.close()


class Archive:
    """Iterate `checking` to fill it. A record is named by its order, as in the checker's places."""

    def __init__(self, *paths: StrPath, upgrade: int | None = None, reading: Reading = iter) -> None:
        self._replies, self._reading = Replies(), reading
        self._dissection = Dissection(*paths, replies=self._replies, every_record=True)
        self.capture = self._dissection.capture
        self.checking = Checking(self.capture, upgrade, self._keeping)
        self.spool = Spool()
        self.starts = [0]  # the first order of each piece, then the number of records
        self._places: list[tuple[int, int]] = []
        self.piece = lru_cache(_PIECES_CACHED)(self.uncached_piece)

    def __len__(self) -> int:
        return self.starts[-1]

    def piece_of(self, order: int) -> int:
        return bisect_right(self.starts, order) - 1

    def pieces(self, first: int = 0, last: int | None = None) -> Iterator[Dissected]:
        """Those that hold any order from `first` to `last`."""
        end = len(self) - 1 if last is None else min(last, len(self) - 1)
        return map(self.piece, range(self.piece_of(max(first, 0)), self.piece_of(end) + 1))

    def take(self, orders: Ints) -> Iterator[Dissected]:
        """`orders` rise."""
        pieces = np.searchsorted(self.starts, orders, "right") - 1
        for number in dict.fromkeys(pieces.tolist()):
            yield self.piece(number).take(orders[pieces == number] - self.starts[number])

    def record(self, order: int) -> Dissected:
        return next(self.take(np.array([order])))

    def _keeping(self, capture: Capture) -> Iterator[Batch]:
        for dissected in self._dissection.of(self._reading(capture)):
            batch = dissected.batch
            if len(batch.buffer) > batch.length.sum() + _WRAPPING_BYTES * len(batch):
                batch = batch.compact()
            parts = (batch, dissected.facts, dissected.first_time_ns, dissected.notes)
            data = pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
            self._places.append((self.spool.add(data), len(data)))
            self.starts.append(len(self) + len(batch))
            del data
            yield dissected.batch

    def uncached_piece(self, number: int) -> Dissected:
        batch, facts, first_time_ns, notes = pickle.loads(self.spool.read(*self._places[number]))
        orders = np.arange(self.starts[number], self.starts[number + 1])
        return Dissected(Frames(batch), orders, facts, first_time_ns, notes, self._replies)
