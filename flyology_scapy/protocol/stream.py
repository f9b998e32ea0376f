"""Cut one direction of a control lane into frames."""

from flyology_scapy.protocol.frame import declared_length
from flyology_scapy.protocol.wire import HEADER_LENGTH, MAGIC, MAXIMUM_FRAME


class StreamDecoder:
    """Feed bytes as they come; get whole frames, to pass to `decode`.

    No byte is lost. A header that fails its tests still gives one piece of its declared length, if it has
    the magic and the length is within the limit. Other bytes give a piece that runs to the next magic or
    to the end of what has come, so an observer shows what a real peer would have refused.
    """

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = b""

    def feed(self, data: bytes) -> list[bytes]:
        data = self.pending + data
        pieces = []
        start = 0
        while len(data) - start >= HEADER_LENGTH:
            header = data[start : start + HEADER_LENGTH]
            length = declared_length(header) if header.startswith(MAGIC) else None
            end = start + length if length else _end_of_junk(data, start)
            if end > len(data):
                break
            pieces.append(data[start:end])
            start = end
        self.pending = data[start:]
        return pieces

    def finish(self) -> bytes:
        """The start of a frame that will never end, if there is one."""
        rest, self.pending = self.pending, b""
        return rest


def _end_of_junk(data: bytes, start: int) -> int:
    # A peer judges a whole header, so the piece is never shorter than one.
    limit = min(len(data), start + MAXIMUM_FRAME)
    found = data.find(MAGIC, start + HEADER_LENGTH, limit)
    return found if found >= 0 else limit
