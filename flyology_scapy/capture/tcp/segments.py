"""TCP segments out of packets: link, IP and TCP headers, as arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Ints, Mask, Octets, Rows, gather
from flyology_scapy.capture.pcap.packets import Packets

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
MAXIMUM_VLAN_TAGS = 8
MAXIMUM_EXTENSION_HEADERS = 16

# By link type: the header's length, and where its EtherType lies if it has one.
_LINKS: dict[int, tuple[int, int | None]] = {
    1: (14, 12),  # Ethernet
    113: (16, 14),  # SLL
    276: (20, 0),  # SLL2
    **dict.fromkeys((0, 108), (4, None)),  # loopback
    **dict.fromkeys((12, 14, 101, 228, 229), (0, None)),  # raw IP
}
_IPV4, _IPV6, _VLANS = 0x0800, 0x86DD, (0x8100, 0x88A8, 0x9100)
_TCP, _FRAGMENT, _AUTHENTICATION = 6, 44, 51
_EXTENSIONS = (0, 43, 60, _FRAGMENT, _AUTHENTICATION)
_IPV4_LENGTH, _IPV6_LENGTH, _TCP_LENGTH = 20, 40, 20
_TCP_HEAD = np.dtype(
    [
        ("source", ">u2"),
        ("destination", ">u2"),
        ("seq", ">u4"),
        ("ack", ">u4"),
        ("size", "u1"),
        ("flags", "u1"),
    ]
)
IPV4_MAPPED = bytes(10) + b"\xff\xff"


class Segment(NamedTuple):
    """`order` counts packets across all inputs. `key` stands for the 4-tuple, and `side` for one end of it.

    `ack` is 0 where there is none. `missing` counts the bytes after `data` that the snap length cut off.
    """

    data: bytes
    order: int
    number: int
    time_ns: int
    file: int
    key: int
    side: int
    seq: int
    ack: int
    flags: int
    missing: int
    addresses: bytes  # the source's, then the destination's, as IPv6


class Segments(Rows):
    column_types = dict.fromkeys(("start", "length", *Segment._fields[1:]), np.int64) | {
        "file": np.int32,
        "key": np.uint64,
        "side": np.uint8,
        "flags": np.uint8,
        "addresses": "V32",
    }

    order: Ints
    key: NDArray[np.uint64]
    side: Octets
    seq: Ints
    ack: Ints
    flags: Octets
    missing: Ints
    addresses: NDArray[np.void]

    def __iter__(self) -> Iterator[Segment]:
        columns = (getattr(self, name).tolist() for name in Segment._fields[1:])
        return map(Segment._make, zip(self.contents(), *columns, strict=True))


class _Carried(NamedTuple):
    """What IP says. `length` runs from the TCP header on, and is negative where IP does not give it."""

    is_tcp: Mask
    start: Ints
    length: Ints
    has_more_fragments: Mask


def segments_in(packets: Packets, first_order: int) -> Segments:
    buffer, end = packets.buffer, packets.start + packets.length
    network, is_ip = _network_starts(packets, end)
    version = buffer[network] >> 4
    carried = _in_ipv4(buffer, network)
    carried.is_tcp[version != 4] = False
    if len(sixes := np.flatnonzero(is_ip & (version == 6))):
        for column, values in zip(carried, _in_ipv6(buffer, network[sixes], end[sixes]), strict=True):
            column[sixes] = values
    rows = np.flatnonzero(is_ip & carried.is_tcp & (carried.start + _TCP_HEAD.itemsize <= end))
    start, end = carried.start[rows], end[rows]

    head = gather(buffer, start, _TCP_HEAD)
    # A card that splits segments itself leaves IP's length at zero. Otherwise that length shuts out padding.
    sent_end = np.where(carried.length[rows] < 0, end + packets.missing[rows], start + carried.length[rows])
    payload = start + (head["size"] >> 4 << 2)
    length = np.maximum(np.minimum(end, sent_end) - payload, 0)
    flags = np.where(carried.has_more_fragments[rows], head["flags"] & (0xFF ^ FIN), head["flags"])
    addresses = _addresses(buffer, network[rows], version[rows] == 6)
    source = _mixed(_mixed(_mixed(addresses[:, 0]) ^ addresses[:, 1]) ^ head["source"])
    destination = _mixed(_mixed(_mixed(addresses[:, 2]) ^ addresses[:, 3]) ^ head["destination"])
    segments = Segments(
        buffer,
        start=np.minimum(payload, end),
        length=length,
        missing=sent_end - payload - length,
        order=rows + first_order,
        number=packets.number[rows],
        time_ns=packets.time_ns[rows],
        file=packets.file[rows],
        key=source + destination,
        side=source > destination,
        seq=head["seq"],
        ack=head["ack"] * (flags & ACK != 0),
        flags=flags,
        addresses=addresses.view("V32")[:, 0],
    )
    return segments.take((payload - start >= _TCP_LENGTH) & (payload <= sent_end))


def _network_starts(packets: Packets, end: Ints) -> tuple[Ints, Mask]:
    buffer = packets.buffer
    start, ether_type = packets.start.copy(), np.zeros(len(packets), np.uint16)
    for link_type, (header_length, type_offset) in _LINKS.items():
        rows = np.flatnonzero(packets.link_type == link_type)
        # With no EtherType, the version in IP's own header decides.
        ether_type[rows] = _IPV4 if type_offset is None else gather(buffer, start[rows] + type_offset, ">u2")
        start[rows] += header_length
    rows = np.flatnonzero(ether_type != _IPV4)
    for _ in range(MAXIMUM_VLAN_TAGS):
        if not len(rows := rows[_is_any(ether_type[rows], _VLANS)]):
            break
        ether_type[rows] = gather(buffer, start[rows] + 2, ">u2")
        start[rows] += 4
    return np.minimum(start, end), _is_any(ether_type, (_IPV4, _IPV6))


def _is_any(values: NDArray[np.integer], choices: tuple[int, ...]) -> Mask:
    found: Mask = np.logical_or.reduce([values == choice for choice in choices])
    return found


def _in_ipv4(buffer: Octets, start: Ints) -> _Carried:
    header_length = (buffer[start] & 0x0F).astype(np.int64) * 4
    fragment = gather(buffer, start + 6, ">u2")
    is_tcp = (buffer[start + 9] == _TCP) & (fragment & 0x1FFF == 0) & (header_length >= _IPV4_LENGTH)
    length = gather(buffer, start + 2, ">u2") - header_length
    return _Carried(is_tcp, start + header_length, length, fragment & 0x2000 != 0)


def _in_ipv6(buffer: Octets, start: Ints, end: Ints) -> _Carried:
    at, following = start + _IPV6_LENGTH, buffer[start + 6]
    fragment = np.zeros(len(start), np.uint16)
    rows = np.arange(len(start))
    for _ in range(MAXIMUM_EXTENSION_HEADERS):
        if not len(rows := rows[_is_any(following[rows], _EXTENSIONS) & (at[rows] < end[rows])]):
            break
        kind, here = following[rows], at[rows]
        size = buffer[here + 1].astype(np.int64)
        fragment[rows] |= gather(buffer, here + 2, ">u2") * (kind == _FRAGMENT)
        following[rows] = buffer[here]
        at[rows] += np.select([kind == _FRAGMENT, kind == _AUTHENTICATION], [8, size * 4 + 8], size * 8 + 8)
    declared = gather(buffer, start + 4, ">u2")
    length = np.where(declared, start + _IPV6_LENGTH + declared - at, -1)
    return _Carried((following == _TCP) & (fragment >> 3 == 0), at, length, fragment & 1 != 0)


def _addresses(buffer: Octets, network: Ints, is_ipv6: Mask) -> NDArray[np.uint64]:
    words = np.zeros((len(network), 8), "<u4")
    words[:, 2] = words[:, 6] = int.from_bytes(IPV4_MAPPED[-4:], "little")
    words[:, 3], words[:, 7] = gather(buffer, network + 12, "<u4"), gather(buffer, network + 16, "<u4")
    words.view("V32")[is_ipv6, 0] = gather(buffer, network[is_ipv6] + 8, "V32")
    return words.view("<u8")


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
