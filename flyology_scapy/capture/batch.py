"""Records in columns. Every source yields batches, and a record is a row of one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.wire import Sender, sender_of

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Octets = NDArray[np.uint8]

# Spare bytes after the last record of a buffer, so that a fixed-size view of a short record stays inside it.
SLACK = 128
RECORDS_PER_BATCH = 32_768
_ROWS_PER_COPY = 2_048

COLUMN_TYPES = {
    "start": np.int64,
    "length": np.int64,
    "time_ns": np.int64,
    "channel": np.uint64,
    "sender": np.uint8,
    "is_event": np.bool_,
    "number": np.int64,
    "file": np.int32,
}
_SENDERS = tuple(Sender)


def gather(buffer: Octets, offsets: Ints, dtype: Any) -> NDArray[Any]:
    """The value of type `dtype` at each byte offset, aligned or not."""
    size = np.dtype(dtype).itemsize
    # Indexing opaque items is a plain copy; indexing structured ones goes field by field.
    windows = np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
    values: NDArray[Any] = windows[offsets].view(dtype)
    return values


def scatter(buffer: Octets, offsets: Ints, rows: Octets) -> None:
    """Put each row of a matrix at its byte offset."""
    size = rows.shape[1]
    windows = np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
    windows[offsets] = rows.view(f"V{size}")[:, 0]


def spans(starts: Ints, lengths: Ints) -> Ints:
    """The positions start..start+length of every span, end to end."""
    ends = np.cumsum(lengths)
    positions: Ints = np.repeat(starts - ends + lengths, lengths)
    return positions + np.arange(len(positions))


class Rows:
    """Spans of one buffer, with columns. Row `i` has the bytes `buffer[start[i] : start[i] + length[i]]`.

    The buffer ends with at least SLACK bytes that belong to no row, and is never written again.
    """

    column_types: ClassVar[Mapping[str, Any]]

    buffer: Octets
    start: Ints
    length: Ints
    time_ns: Ints
    number: Ints
    file: NDArray[np.int32]

    def __init__(self, buffer: Octets, **columns: Any) -> None:
        self.buffer = buffer
        if "file" not in columns:
            columns["file"] = np.zeros(len(columns["start"]), np.int32)
        for name, dtype in self.column_types.items():
            setattr(self, name, np.asarray(columns[name], dtype))

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(SLACK, np.uint8), **dict.fromkeys(cls.column_types, ()))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Copies each buffer from its first row to its last: `compact` a few scattered rows first."""
        batches = [batch for batch in batches if len(batch)]
        if len(batches) <= 1:
            return batches[0] if batches else cls.empty()
        columns = {name: np.concatenate([getattr(b, name) for b in batches]) for name in cls.column_types}
        lows = [batch.start.min() for batch in batches]
        used = [b.buffer[low : (b.start + b.length).max()] for b, low in zip(batches, lows, strict=True)]
        bases = np.cumsum([0, *map(len, used[:-1])])
        columns["start"] += np.repeat(bases - lows, [len(b) for b in batches])
        return cls(np.concatenate([*used, np.zeros(SLACK, np.uint8)]), **columns)

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints | Mask | slice) -> Self:
        """Those rows, over the same buffer."""
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            rows = slice(None) if rows.all() else np.flatnonzero(rows)
        return type(self)(self.buffer, **{name: getattr(self, name)[rows] for name in self.column_types})

    def compact(self) -> Self:
        """The same rows over a buffer that holds nothing else."""
        packed = self.take(slice(None))
        # A position takes eight times the room of its byte, so only a few rows have theirs at once.
        parts = (slice(first, first + _ROWS_PER_COPY) for first in range(0, len(self), _ROWS_PER_COPY))
        copies = [self.buffer[spans(self.start[rows], self.length[rows])] for rows in parts]
        packed.buffer = np.concatenate([*copies, np.zeros(SLACK, np.uint8)])
        packed.start = np.cumsum(self.length) - self.length
        return packed

    def contents(self) -> list[bytes]:
        """The bytes of each row."""
        view = self.buffer.data
        starts, ends = self.start.tolist(), (self.start + self.length).tolist()
        return [view[start:end].tobytes() for start, end in zip(starts, ends, strict=True)]


class Batch(Rows):
    """Rows whose columns are Record's."""

    column_types = COLUMN_TYPES

    channel: NDArray[np.uint64]
    sender: Octets
    is_event: Mask

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> "Batch":
        columns = dict(zip(Record._fields, zip(*records, strict=True), strict=False))
        data = columns.pop("data", ())
        length = np.fromiter(map(len, data), np.int64, len(data))
        buffer = np.frombuffer(b"".join(data) + bytes(SLACK), np.uint8)
        empty = dict.fromkeys(COLUMN_TYPES, ())
        return cls(buffer, **empty | columns | {"start": np.cumsum(length) - length, "length": length})

    def __iter__(self) -> Iterator[Record]:
        rows = zip(
            self.time_ns.tolist(),
            self.channel.tolist(),
            map(_SENDERS.__getitem__, self.sender.tolist()),
            self.is_event.tolist(),
            self.contents(),
            self.number.tolist(),
            self.file.tolist(),
            strict=True,
        )
        return (tuple.__new__(Record, row) for row in rows)


class PlacedBatch(Batch):
    """Records that are not yet in order. Each follows the packet `order`, counted across all inputs."""

    column_types = COLUMN_TYPES | {"order": np.int64}

    order: Ints

    @classmethod
    def of(cls, batch: Batch, order: Ints | Sequence[int]) -> "PlacedBatch":
        return cls(batch.buffer, order=order, **{name: getattr(batch, name) for name in COLUMN_TYPES})


SENDER_OF_KIND = np.array([sender_of(kind) for kind in range(256)], np.uint8)


def batched(records: Iterable[Record], size: int = RECORDS_PER_BATCH) -> Iterator[Batch]:
    """Batches of a recorder's records. Those with no number get the one that a written capture gives them."""
    remaining = iter(records)
    count = 0
    while chunk := list(islice(remaining, size)):
        batch = Batch.from_records(chunk)
        batch.number = np.where(batch.number, batch.number, np.arange(count + 1, count + 1 + len(batch)))
        count += len(batch)
        yield batch
