"""The wire description as array code: many headers or payloads tested at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Ints, Mask, Octets, gather
from flyology_scapy.protocol.wire import INTEGER_CODES, Layout


def changes(*columns: NDArray[Any]) -> Mask:
    """Where any column differs from the row before; the first row does."""
    changed = np.zeros(len(columns[0]), np.bool_)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


class Columns:
    """One layout's fields at each of many offsets in a buffer, whether or not the bytes are valid."""

    def __init__(self, buffer: Octets, offsets: Ints, layout: Layout) -> None:
        self.layout = layout
        self.rows = gather(buffer, offsets, f"V{layout.size}")

    def at(self, offset: int, dtype: str, size: int) -> NDArray[Any]:
        matrix = self.rows.view(np.uint8).reshape(-1, self.layout.size)
        column: NDArray[Any] = matrix[:, offset : offset + size].view(dtype)[:, 0]
        return column

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A strided view: integers are big-endian, and other fields opaque."""
        field = self.layout.by_name[name]
        dtype = f">{INTEGER_CODES[field.size]}" if field.is_integer else f"V{field.size}"
        return self.at(field.offset, dtype, field.size)

    def are_valid(self) -> Mask:
        """Where `Layout.status_of` would give Decoded."""
        valid = np.ones(len(self.rows), np.bool_)
        for field in self.layout.tests:
            if not field.is_integer:  # reserved bytes, as two words that overlap
                valid &= (
                    self.at(field.offset, "u4", 4) | self.at(field.offset + field.size - 4, "u4", 4)
                ) == 0
                continue
            native = self.at(field.offset, f"u{field.size}", field.size)  # no test for equality needs a swap
            if field.low == field.high:
                valid &= native == np.frombuffer(field.low.to_bytes(field.size), native.dtype)[0]
            elif (field.low, field.high) == (1, np.iinfo(native.dtype).max):
                valid &= native != 0
            else:
                values = self[field.name].astype(native.dtype)
                valid &= (values >= field.low) & (values <= field.high)
        return valid
