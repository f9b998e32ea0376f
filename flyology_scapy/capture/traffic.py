"""Find the Flyology records among packets of any protocol, and put them in order."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from flyology_scapy.capture.bare_frames import ChannelsByAuthority
from flyology_scapy.capture.batch import Batch, PlacedBatch
from flyology_scapy.capture.exported_pdu import LINK_TYPE
from flyology_scapy.capture.pcap.packets import Packets
from flyology_scapy.capture.tags import tagged_records

if TYPE_CHECKING:
    from flyology_scapy.capture.tcp.reassembler import Reassembler

MAXIMUM_DELAYED_BYTES = 16 << 20  # of records that wait behind a gap in some other connection


def records_in(stream: Iterable[Packets], in_bulk: bool = True) -> Iterator[Batch]:
    """An empty batch, in or out, marks a pause in a live input."""
    by_authority = ChannelsByAuthority()
    tcp: Reassembler | None = None
    delayed = PlacedBatch.empty()
    count = 0
    for packets in stream:
        is_tagged = packets.link_type == LINK_TYPE
        found, until = [delayed], None
        if is_tagged.any():
            batch, is_ours = tagged_records(packets.take(is_tagged))
            by_authority.assign(batch)
            found.append(PlacedBatch.of(batch, np.flatnonzero(is_tagged)[is_ours] + count))
        if not is_tagged.all():
            tcp = tcp or _reassembler(in_bulk)
            found += tcp.feed(packets, count)
        if tcp and len(packets):
            until = tcp.waiting_since
        elif tcp:
            found += tcp.pause()
        count += len(packets)
        ready, delayed = _split(found, until) if tcp else (found[-1], delayed)
        yield from [ready] if len(ready) else []
        yield from [] if len(packets) else [Batch.empty()]
    if tcp and len(rest := _split([delayed, *tcp.finish()], None)[0]):
        yield rest


def _reassembler(in_bulk: bool) -> "Reassembler":
    from flyology_scapy.capture.tcp.reassembler import Reassembler  # most captures never need it

    return Reassembler(in_bulk)


def _split(found: list[PlacedBatch], until: int | None) -> tuple[PlacedBatch, PlacedBatch]:
    """The records before packet `until`, in order, and the rest."""
    records = PlacedBatch.concatenate(found)
    records = records.take(np.argsort(records.order, kind="stable"))
    if until is None or records.length.sum() > MAXIMUM_DELAYED_BYTES:
        return records, PlacedBatch.empty()
    count = int(records.order.searchsorted(until))
    return records.take(slice(count)), records.take(slice(count, None)).compact()
