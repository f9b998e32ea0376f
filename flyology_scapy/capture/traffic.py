"""Find the Flyology records among packets of any protocol."""

from collections.abc import Iterable, Iterator

from flyology_scapy.capture.batch import Batch
from flyology_scapy.capture.exported_pdu import LINK_TYPE
from flyology_scapy.capture.pcap.packets import Packets
from flyology_scapy.capture.tags import tagged_records


def records_in(stream: Iterable[Packets]) -> Iterator[Batch]:
    for packets in stream:
        yield tagged_records(packets.take(packets.link_type == LINK_TYPE))[0]
