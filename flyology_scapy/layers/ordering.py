"""One direction of a TCP connection, from segments in any order to frames, a segment at a time."""

from bisect import insort

from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import MAGIC

SEQUENCE_SPACE = 1 << 32
# A segment further than this from the stream belongs to a new connection on the same ports.
MAXIMUM_DISTANCE_BYTES = 1 << 24
# With more segments than this behind a hole, the capture has missed the bytes of the hole.
MAXIMUM_HELD_SEGMENTS = 256

_Segments = list[tuple[int, bytes]]  # each with its offset: a sequence number that goes on past the wrap


class _Run:
    """A stretch of the stream. Unless its `start` is known, it begins at the first magic."""

    def __init__(self, start: int | None = None, begins_by: int | None = None) -> None:
        self.start = self._position = start
        self._begins_by = begins_by
        self._is_lost = start is None
        self._decoder = StreamDecoder()
        self.held: _Segments = []
        self.before_start: _Segments = []

    def add(self, segments: _Segments) -> list[bytes]:
        for offset, data in segments:
            self._note_early(offset, data)
            old = 0 if self._position is None else max(0, self._position - offset)
            if data[old:]:
                insort(self.held, (offset + old, data[old:]))
        pieces = self._release()
        while len(self.held) > MAXIMUM_HELD_SEGMENTS:
            pieces += self.skip_hole()
        return pieces

    def _note_early(self, offset: int, data: bytes) -> None:
        if self.start is not None and offset < self.start:
            self.before_start.append((offset, data[: self.start - offset]))

    def _search(self) -> tuple[int | None, int]:
        """The offset of a magic in the first held bytes that have no hole, and the segments searched."""
        end, tail = self.held[0][0], b""
        for count, (offset, data) in enumerate(self.held):
            if offset > end:
                return None, count
            joined = tail + data[end - offset :]
            if (found := joined.find(MAGIC)) >= 0:
                return end - len(tail) + found, count
            end, tail = max(end, offset + len(data)), joined[1 - len(MAGIC) :]
        return None, len(self.held)

    def _find_place(self) -> None:
        if self._begins_by is not None and self.held[0][0] > self._begins_by:
            return
        found, _ = self._search()
        if found is None:
            return
        self._position, self._is_lost = found, False
        if self.start is None:
            self.start = found
            for segment in self.held:
                self._note_early(*segment)

    def _release(self) -> list[bytes]:
        if self._is_lost and self.held:
            self._find_place()
        pieces: list[bytes] = []
        if self._is_lost or self._position is None:
            return pieces
        while self.held and self.held[0][0] <= self._position:
            offset, data = self.held.pop(0)
            pieces += self._decoder.feed(data[self._position - offset :])
            self._position = max(self._position, offset + len(data))
        return pieces

    def lose_place(self) -> None:
        """Give up the frame that a hole has cut."""
        self._decoder.finish()
        self._is_lost, self._begins_by = True, None

    def skip_hole(self) -> list[bytes]:
        self.lose_place()
        found, searched = self._search()
        if found is None:
            del self.held[:searched]
        return self._release()


class Direction:
    """A SYN gives `first_sequence`. Without one, the first byte may be known to be by `begins_by`."""

    def __init__(self, first_sequence: int | None = None, begins_by: int | None = None) -> None:
        self.first_sequence = first_sequence
        self.is_closed = False
        self._latest = begins_by if first_sequence is None else first_sequence
        # Without a SYN, bytes from before the first frame that we saw may still come: they get further runs.
        self._runs = [_Run(first_sequence, begins_by)]

    @property
    def has_started(self) -> bool:
        return self._runs[0].start is not None

    def _offset(self, sequence: int) -> int:
        return sequence if self._latest is None else self._latest + distance(self._latest, sequence)

    def is_far_from(self, sequence: int) -> bool:
        return self._latest is not None and abs(distance(self._latest, sequence)) > MAXIMUM_DISTANCE_BYTES

    def add(self, sequence: int, data: bytes) -> list[bytes]:
        """The frames that this segment completes."""
        self._latest = self._offset(sequence)
        segments = [(self._latest, data)]
        pieces: list[bytes] = []
        for run in self._runs:
            pieces[:0] = run.add(segments)
            segments, run.before_start = run.before_start, []
            if not segments or self.first_sequence is not None:
                break
            if run is self._runs[-1] and len(self._runs) < MAXIMUM_HELD_SEGMENTS:
                self._runs.append(_Run())
        return pieces

    def acknowledged(self, sequence: int) -> None:
        """The peer has every byte before this one, so a hole there will never be filled."""
        run = self._runs[0]
        if run.held and run.held[0][0] < self._offset(sequence) <= run.held[-1][0] + len(run.held[-1][1]):
            run.lose_place()

    def finish(self) -> list[bytes]:
        """The whole frames that still wait behind holes."""
        pieces = []
        for run in reversed(self._runs):
            while run.held:
                pieces += run.skip_hole()
        return pieces


def distance(earlier: int, later: int) -> int:
    """From one sequence number to another, the short way round."""
    half = SEQUENCE_SPACE // 2
    return (later - earlier + half) % SEQUENCE_SPACE - half
