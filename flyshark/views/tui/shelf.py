"""Any number of results, in the capture's order, with only their index in memory."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from msgspec import msgpack

from flyshark.views.archive import Spool

T = TypeVar("T")

_SORT_EVERY_S = 0.5


class Shelf(Generic[T]):
    """One thread adds. `index` has a row for each item: its `keys`, the first of which is its order."""

    def __init__(
        self, spool: Spool, item_type: type[T], keys: Callable[[T], tuple[int, ...]], width: int
    ) -> None:
        self._spool, self._keys, self._decode = spool, keys, msgpack.Decoder(item_type).decode
        self.index = np.zeros((0, width + 2), np.uint64)  # then its offset and size
        self._unsorted: list[np.typing.NDArray[np.uint64]] = []
        self._sort_at = 0.0

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> T:
        return self.item(self.index[position])

    def item(self, row: np.typing.NDArray[np.uint64]) -> T:
        return self._decode(self._spool.read(*row[-2:].tolist()))

    def position(self, order: int) -> int:
        """Of the first item at or after this order."""
        return bisect_left(self.index[:, 0], order)

    def add(self, items: Sequence[T]) -> None:
        if items:
            encoded = list(map(msgpack.encode, items))
            sizes = np.fromiter(map(len, encoded), np.uint64)
            offsets = sizes.cumsum() - sizes + self._spool.add(b"".join(encoded))
            keys = np.array(list(map(self._keys, items)), np.uint64)
            self._unsorted.append(np.column_stack([keys, offsets, sizes]))
        if time.monotonic() > self._sort_at:
            self.sort()

    def sort(self) -> None:
        """Show what has been added."""
        if self._unsorted:
            index = np.concatenate([self.index, *self._unsorted])
            self.index, self._unsorted = index[index[:, 0].argsort(kind="stable")], []
            self._sort_at = time.monotonic() + _SORT_EVERY_S
