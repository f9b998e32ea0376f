"""Records as TCP packets, built by dpkt. Edit the list of segments to make the traffic rough."""

import socket
import struct
from dataclasses import dataclass, replace

import dpkt

from flyology_scapy.capture.events import Close, Exit, decode_event
from flyology_scapy.protocol.wire import Sender

FIN, SYN, RST, ACK = dpkt.tcp.TH_FIN, dpkt.tcp.TH_SYN, dpkt.tcp.TH_RST, dpkt.tcp.TH_ACK
IPV4, IPV6 = ("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")
PORT = 7000


@dataclass(frozen=True)
class Segment:
    time_ns: int
    source: tuple[str, int]
    destination: tuple[str, int]
    seq: int
    ack: int
    flags: int
    data: bytes = b""

    def part(self, start, end=None):
        return replace(self, seq=self.seq + start, data=self.data[start:end])

    def tcp(self):
        numbers = {"seq": self.seq % 2**32, "ack": self.ack % 2**32, "flags": self.flags}
        return dpkt.tcp.TCP(sport=self.source[1], dport=self.destination[1], data=self.data, **numbers)

    def ip(self):
        tcp = self.tcp()
        if ":" in self.source[0]:
            src, dst = (socket.inet_pton(socket.AF_INET6, end[0]) for end in (self.source, self.destination))
            return bytes(dpkt.ip6.IP6(src=src, dst=dst, nxt=6, hlim=64, plen=len(tcp), data=tcp))
        src, dst = (socket.inet_aton(end[0]) for end in (self.source, self.destination))
        return bytes(dpkt.ip.IP(src=src, dst=dst, p=6, data=tcp))

    def ethernet(self):
        ether_type = b"\x86\xdd" if ":" in self.source[0] else b"\x08\x00"
        return (bytes(12) + ether_type + self.ip()).ljust(60, b"\0")


class _Connection:
    def __init__(self, segments, ends, isn):
        self.segments, self.ends, self.next, self.closed = segments, ends, list(isn), set()

    def send(self, time_ns, sender, flags, data=b""):
        seq, ack = self.next[sender], self.next[1 - sender] if flags & ACK else 0
        self.segments.append(
            Segment(time_ns, self.ends[sender], self.ends[1 - sender], seq, ack, flags, data)
        )
        self.next[sender] += len(data) + bool(flags & (SYN | FIN))


def over_tcp(
    records,
    *,
    size=None,
    handshake=True,
    acks=True,
    isn=(1000, 900_000),
    hosts=IPV4,
    first_port=40_000,
    connects=Sender.Agent,
):
    """One connection for each channel, with at most `size` bytes a segment. A Close or an Exit is a FIN."""
    segments, connections = [], {}
    for time_ns, channel, sender, is_event, data, *_ in records:
        if is_event and not isinstance(decode_event(data), Close | Exit):
            continue
        if (connection := connections.get(channel)) is None:
            ends = (hosts[0], PORT), (hosts[1], first_port + len(connections))
            connections[channel] = connection = _Connection(segments, ends, isn)
            if handshake:
                connection.send(time_ns, connects, SYN)
                connection.send(time_ns, 1 - connects, SYN | ACK)
                connection.send(time_ns, connects, ACK)
        if sender in connection.closed:
            continue
        if is_event:
            connection.closed.add(sender)
            connection.send(time_ns, sender, FIN | ACK)
        else:
            for start in range(0, len(data), size or len(data)):
                connection.send(time_ns, sender, ACK, data[start:][:size])
        if acks:
            connection.send(time_ns, 1 - sender, ACK)
    return segments


def write_pcap(path, segments, link_type=1, encode=Segment.ethernet):
    """A classic pcap file with nanosecond times. Returns its path."""
    with open(path, "wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 262_144, link_type))
        for segment in segments:
            packet = encode(segment)
            file.write(
                struct.pack("<IIII", *divmod(segment.time_ns, 10**9), len(packet), len(packet)) + packet
            )
    return path
