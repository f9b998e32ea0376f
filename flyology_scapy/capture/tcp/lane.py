"""One direction of a connection: its place in the stream, and its bytes cut into pieces."""

from flyology_scapy.capture.tcp.segments import Segment
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import HEADER, HEADER_LENGTH, MAGIC

SEQUENCE_MASK = 0xFFFF_FFFF
_HALF = 1 << 31
_RANGES = [(HEADER.fields.index(field), field.low, field.high) for field in HEADER.tests]


def distance(seq: int, origin: int) -> int:
    """How far `seq` lies after `origin`, across the wrap. Negative if it lies before."""
    return ((seq - origin + _HALF) & SEQUENCE_MASK) - _HALF


def resembles_header(data: bytes, start: int = 0) -> bool:
    """A header with one fault at most: a faulty peer's, but hardly another protocol's."""
    if len(data) - start < HEADER_LENGTH:
        return False
    values = HEADER.struct.unpack_from(data, start)
    return sum(not low <= values[index] <= high for index, low, high in _RANGES) <= 1


class Lane:
    """`next` is the position of the next byte due; it does not wrap, and is None until something shows it.

    `first` is where the lane began, once the lane itself has shown that; until then `next` is from an ACK.
    """

    __slots__ = ("closed", "decoder", "first", "held", "latest", "next", "searched", "skipped")

    def __init__(self) -> None:
        self.next: int | None = None
        self.first: int | None = None
        self.closed = False
        self.held: list[tuple[int, int, Segment]] = []  # a heap by position, then arrival
        self.latest: Segment | None = None  # of those that brought bytes, the last to arrive
        self.decoder = StreamDecoder()
        self.searched: bytes | None = b""  # not None while the next frame's start is unknown
        self.skipped = 0  # by that search

    def pieces(self, data: bytes) -> list[bytes]:
        if self.searched is not None:
            data = self._from_next_header(self.searched + data)
        return self.decoder.feed(data)

    def lose_place(self) -> int:
        """Returns the number of bytes that will now never make a frame."""
        dropped = len(self.decoder.finish()) + len(self.searched or b"")
        self.searched, self.skipped = b"", 0
        return dropped

    def _from_next_header(self, data: bytes) -> bytes:
        start = 0
        if self.skipped or not (data.startswith(MAGIC) or resembles_header(data)):
            start = data.find(MAGIC)
            while start >= 0 and not resembles_header(data, start):
                start = data.find(MAGIC, start + 1)
        if start < 0:
            self.searched = data[1 - HEADER_LENGTH :]
            self.skipped += len(data) - len(self.searched)
            return b""
        self.searched = None
        self.skipped += start
        return data[start:]
