"""pcap and pcapng files, as packets in columns."""

from collections.abc import Iterable, Iterator

from flyology_scapy.capture.batch import SLACK
from flyology_scapy.capture.chunks import Damage
from flyology_scapy.capture.pcap import classic, pcapng
from flyology_scapy.capture.pcap.packets import Packets, Parser

MAGIC_LENGTH = 4

_LARGE_BLOCK = 16 << 20


def parser_for(head: bytes) -> Parser | None:
    """None unless a capture file starts with these bytes."""
    magic = head[:MAGIC_LENGTH]
    if magic == pcapng.MAGIC:
        return pcapng.PcapngParser()
    return classic.ClassicParser(magic) if magic in classic.VARIANTS else None


def read_packets(parser: Parser, chunks: Iterable[bytes]) -> Iterator[Packets]:
    """Raises Damage after the last good packet. An empty chunk, which marks a pause, gives no rows."""
    # Freeing one large block makes glibc keep smaller ones, and not fault in new pages for every chunk.
    bytes(_LARGE_BLOCK)
    rest = b""
    for chunk in chunks:
        if not chunk:
            yield Packets.empty()
            continue
        data = b"".join((rest, chunk, bytes(SLACK)))
        before = parser.offset
        yield from filter(None, parser.parse(data, len(data) - SLACK))
        rest = data[parser.offset - before : -SLACK]
    if rest:
        raise Damage(parser.offset, f"the file is cut short, {len(rest)} bytes into the {parser.unit} there")
