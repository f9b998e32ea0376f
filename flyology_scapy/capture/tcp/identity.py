"""Is a connection Flyology's, and which end is the coordinator?"""

from functools import lru_cache

from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id
from flyology_scapy.capture.tcp.lane import resembles_header
from flyology_scapy.capture.tcp.segments import IPV4_MAPPED
from flyology_scapy.protocol.wire import KIND_OFFSET, MAGIC, MAXIMUM_FRAME, VERSION, sender_of

MAXIMUM_PROBE_BYTES = 4 * MAXIMUM_FRAME  # of a connection, to show that it is Flyology's
DECISIVE_LEAD = 2  # so that one frame from the wrong side cannot turn the channel round

_OPENING = MAGIC + VERSION.to_bytes(2)
_ADDRESS_LENGTH = 16


@lru_cache(4096)
def origin_of(addresses: bytes, is_destination: int) -> int:
    address = addresses[_ADDRESS_LENGTH:] if is_destination else addresses[:_ADDRESS_LENGTH]
    return origin_id(Recorder.Tcp, address.removeprefix(IPV4_MAPPED))


def image_of(key: int) -> int:
    return key & IMAGE_MASK or 1


class Evidence:
    """What a connection's first bytes say.

    It is Flyology's if a direction begins with a header, or has two frames in a row. A frame that lies
    somewhere inside other data, as in a download, is not enough.
    """

    __slots__ = ("_first_vote", "_has_junk", "_last", "_lead", "_recognised", "size")

    def __init__(self) -> None:
        self.size = 0
        self._recognised = self._has_junk = False
        self._last: list[bool | None] = [None, None]  # by side: was its last piece a frame?
        self._lead = 0  # of side 1 over side 0, in frames that make it the coordinator
        self._first_vote: int | None = None

    @property
    def is_decisive(self) -> bool:
        return self._recognised and abs(self._lead) >= DECISIVE_LEAD

    @property
    def coordinator(self) -> int | None:
        """The side, on the evidence so far; None for another protocol."""
        if self._recognised or not self._has_junk:
            return int(self._lead > 0) if self._lead else self._first_vote
        return None

    def piece(self, side: int, data: bytes, follows_skipped_bytes: bool) -> None:
        is_frame = resembles_header(data)
        if is_frame:
            opens = self._last[side] is None and not follows_skipped_bytes
            self._vote(side, data, bool(opens or self._last[side]))
        self._has_junk |= not is_frame
        self._last[side] = is_frame

    def remnant(self, side: int, data: bytes) -> None:
        """The start of a frame whose end is not in the capture."""
        if data.startswith(_OPENING) and len(data) > KIND_OFFSET:
            self._vote(side, data, self._last[side] is not False)

    def _vote(self, side: int, data: bytes, is_in_place: bool) -> None:
        coordinator = side ^ sender_of(data[KIND_OFFSET])
        self._lead += 1 if coordinator else -1
        if data.startswith(MAGIC):
            self._recognised |= is_in_place
            self._first_vote = coordinator if self._first_vote is None else self._first_vote
        else:
            self._has_junk = True
