"""Flyology over TCP. Scapy's IP layers take long to import, so only those who bind a port pay for them."""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from scapy.packet import Packet, Padding, Raw, bind_bottom_up, bind_top_down
from scapy.sessions import IPSession

from flyology_scapy.layers.frames import Flyology, stacked
from flyology_scapy.layers.ordering import MAXIMUM_DISTANCE_BYTES, SEQUENCE_SPACE, Direction, distance
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import MAGIC, MAXIMUM_FRAME

if TYPE_CHECKING:
    from scapy.supersocket import SuperSocket

_Flow = tuple[str, int, str, int]

_bound_ports: set[int] = set()


def bind_tcp(port: int) -> None:
    """Dissect TCP from and to `port` as Flyology, and make it the port of TCP() / Flyology()."""
    from scapy.layers.inet import TCP

    import_module("scapy.layers.inet6")
    bind_top_down(TCP, Flyology, dport=port)
    if port not in _bound_ports:
        _bound_ports.add(port)
        for end in ("sport", "dport"):
            bind_bottom_up(TCP, _Segment, **{end: port})
            TCP.payload_guess.insert(0, TCP.payload_guess.pop())  # ahead of the port's usual protocol


def _flow(tcp: Packet) -> _Flow:
    network = tcp.underlayer
    while network is not None and "src" not in network.default_fields:  # past IPv6 extension headers
        network = network.underlayer
    source, destination = (network.src, network.dst) if network else ("", "")
    return source, tcp.sport, destination, tcp.dport


def _data(tcp: Packet) -> bytes:
    """Ethernet pads short frames, and the padding is no part of the stream."""
    return b"" if isinstance(tcp.payload, Padding) else tcp.payload.original or tcp.payload.do_build()


def _is_another_connection(known: Direction, tcp: Packet, sequence: int) -> bool:
    if tcp.flags.S:
        return known.is_closed or known.first_sequence != sequence
    return not tcp.flags.R and known.is_far_from(sequence)


def _add(directions: dict[_Flow, Direction], tcp: Packet, begins_by: int | None = None) -> list[bytes]:
    """The frames that this segment completes."""
    flow, flags, data = _flow(tcp), tcp.flags, _data(tcp)
    if flags.A and (opposite := directions.get(flow[2:] + flow[:2])):
        opposite.acknowledged(tcp.ack)
    sequence = (tcp.seq + bool(flags.S)) % SEQUENCE_SPACE
    direction = directions.get(flow)
    pieces = []
    if direction is None or _is_another_connection(direction, tcp, sequence):
        pieces = direction.finish() if direction else []
        direction = directions[flow] = Direction(sequence) if flags.S else Direction(None, begins_by)
    direction.is_closed |= bool(flags.F or flags.R)
    return pieces + direction.add(sequence, data) if data else pieces


class _Segment(Packet):
    """What a bound port carries. It is never a layer itself."""

    @classmethod
    def dispatch_hook(cls, _pkt: bytes = b"", *args: Any, **kwargs: Any) -> type[Packet]:
        """Without a session, a segment that does not begin with a whole frame stays Raw."""
        return Flyology if _pkt.startswith(MAGIC) and StreamDecoder().feed(_pkt[:MAXIMUM_FRAME]) else Raw

    @classmethod
    def tcp_reassemble(cls, data: bytes, metadata: dict[str, Any], session: dict[str, Any]) -> Packet:
        """TCPSession fills holes with zeros and forgets what it has delivered, so we order the segments.

        Returning a packet every time keeps its buffer empty; an empty Padding makes it deliver nothing.
        """
        tcp = metadata["original"]["TCP"]
        # We are not shown a SYN or a bare ACK, but its sequence number is left here.
        earliest, metadata["seq"] = metadata.get("seq", tcp.seq), tcp.seq
        begins_by = earliest + 1 if 0 < distance(earliest, tcp.seq) < MAXIMUM_DISTANCE_BYTES else None
        directions = session.setdefault("flyology", {})
        if pieces := _add(directions, tcp, begins_by):
            return stacked(pieces)
        data = _data(tcp)
        return Padding() if data and directions[_flow(tcp)].has_started else Raw(data)


class FlyologySession(IPSession):
    """For sniff(session=...): one packet for each frame on a bound port, in stream order.

    Unlike a layer under TCPSession, it sees each SYN and the end of the capture.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._directions: dict[_Flow, Direction] = {}
        self._latest: dict[_Flow, Packet] = {}

    def recv(self, sock: "SuperSocket") -> Iterator[Packet]:
        try:
            packets = list(super().recv(sock))
        except EOFError:
            for flow, direction in self._directions.items():
                yield from _carrying(self._latest[flow], direction.finish())
            raise
        for packet in packets:
            tcp = packet.getlayer("TCP")
            if tcp is None or _bound_ports.isdisjoint((tcp.sport, tcp.dport)):
                yield packet
                continue
            self._latest[_flow(tcp)] = packet
            yield from _carrying(packet, _add(self._directions, tcp))
            if not _data(tcp):
                yield packet


def _carrying(segment: Packet, pieces: list[bytes]) -> Iterator[Packet]:
    """The segment's headers over each piece."""
    if not pieces:
        return
    headers = segment.copy()
    headers["TCP"].remove_payload()
    headers.wirelen = None
    for layer in headers.iterpayloads():
        for computed in {"len", "plen", "chksum"} & layer.fields.keys():
            layer.delfieldval(computed)
    for piece in pieces:
        yield headers / Flyology(piece)
