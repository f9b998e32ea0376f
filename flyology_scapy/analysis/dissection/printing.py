"""A field's value as tshark prints it."""

import time
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.analysis.dissection.fields import Field, Type
from flyology_scapy.analysis.dissection.frames import objects
from flyology_scapy.capture.pcap.packets import NANOSECONDS

Printer = Callable[[Any], str]

LABEL_BYTES = 36  # shown in the detail tree, as in Wireshark


def seconds(time_ns: int) -> str:
    digits = str(time_ns).zfill(10 if time_ns >= 0 else 11)
    return f"{digits[:-9]}.{digits[-9:]}"


def _date(time_ns: int) -> str:
    before, after = _around_fraction(time_ns // NANOSECONDS)
    return f"{before}.{time_ns % NANOSECONDS:09d} {after}"


@lru_cache(maxsize=64)
def _around_fraction(whole_seconds: int) -> tuple[str, str]:
    local = time.localtime(whole_seconds)
    return time.strftime(f"%b {local.tm_mday:2}, %Y %H:%M:%S", local), local.tm_zone


def value_printer(field: Field) -> Printer:
    """As -T fields has it."""
    printers: dict[Type, Printer] = {
        Type.protocol: lambda _: field.name,
        Type.seconds: seconds,
        Type.date: _date,
        Type.bytes: bytes.hex,
    }
    return printers.get(field.type, str)


def label_printer(field: Field) -> Printer:
    """As the detail tree has it."""
    plain = value_printer(field)
    names = {int(member): member.name for member in field.names or ()}
    opening, closing = (f"[{field.title}: ", "]") if field.generated else (f"{field.title}: ", "")
    if field.type is Type.protocol:
        return lambda _: field.title
    if names:
        return lambda value: f"{opening}{names.get(value, 'Unknown')} ({value}){closing}"
    if field.type is Type.bytes:
        return lambda value: opening + value[:LABEL_BYTES].hex() + "…" * (len(value) > LABEL_BYTES)
    unit = " seconds" if field.type is Type.seconds else ""
    return lambda value: f"{opening}{plain(value)}{unit}{closing}"


def printed(values: NDArray[Any], printer: Printer) -> NDArray[np.object_]:
    """`printer` of every value. Values repeat, so each is printed once."""
    if values.dtype == object:
        return objects(list(map(cache(printer), values.tolist())))
    if (
        len(values)
        and 0 <= (low := int(values.min())) <= (high := int(values.max())) < low + len(values) // 2
    ):
        places: NDArray[np.intp] = (values - low).astype(np.intp)
        return objects(list(map(printer, range(low, high + 1))))[places]
    if (values[1:] > values[:-1]).all():
        return objects(list(map(printer, values.tolist())))
    distinct, which = np.unique(values, return_inverse=True)
    return objects(list(map(printer, distinct.tolist())))[which]
