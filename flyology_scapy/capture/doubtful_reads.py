"""Which of the coordinator's reads are worth a Read event as they happen. Light enough for the tap."""

from flyology_scapy.model.silence import may_be_silence
from flyology_scapy.protocol.wire import HEADER, KIND_OFFSET, Kind

_KIND = slice(KIND_OFFSET, KIND_OFFSET + 1)
_SEQUENCE = HEADER.by_name["sequence"]
_FIRST = (1).to_bytes(_SEQUENCE.size)
_FAILURE, _ACKNOWLEDGMENT = bytes([Kind.Failure_Message]), bytes([Kind.Acknowledgment])
_LAST_REPLIES = (bytes([Kind.Drained_Message]), bytes([Kind.Compensation_Message]), _ACKNOWLEDGMENT)


def may_end_an_exchange(reply: bytes) -> bool:
    """After any other reply, the coordinator's next frame shows that it was read."""
    kind = reply[_KIND]
    if kind == _ACKNOWLEDGMENT and reply.startswith(_FIRST, _SEQUENCE.offset):
        return False
    return kind == _FAILURE or kind in _LAST_REPLIES


def settles_a_doubt(reply: bytes, commanded_ns: int, read_ns: int) -> bool:
    """A Failure_Message may come while nobody is reading, and a slow reply after the deadline."""
    return reply[_KIND] == _FAILURE or (may_end_an_exchange(reply) and may_be_silence(commanded_ns, read_ns))
