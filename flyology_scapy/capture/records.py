"""A record: one frame or one event, on one channel. This module is light enough for the tap."""

from binascii import crc32
from typing import NamedTuple

from flyology_scapy.model.recorders import Recorder as Recorder
from flyology_scapy.protocol.wire import Sender


class Record(NamedTuple):
    """`data` is the bytes as sent, valid or not, or an encoded event.

    `time_ns` counts from 1970, and is 0 where the source has no clock. `number` is the packet's number in
    Wireshark, and `file` the index of its input; a recorder leaves both at 0.
    """

    time_ns: int
    channel: int
    sender: Sender
    is_event: bool
    data: bytes
    number: int = 0
    file: int = 0


# A channel id is two IPv4 addresses. The high one, the origin, stands for the coordinator's process: it lies
# in the reserved 240.0.0.0/4, with the recorder in its first byte. The low one tells that origin's images
# apart, and is 0 for the coordinator's own events.
ORIGIN_SHIFT = 32
ORIGIN_PREFIX = 0xF0
RECORDER_SHIFT = 56
IMAGE_MASK = 0xFFFF_FFFF
DEFAULT_CHANNEL = 0  # the reader tells such frames apart by authority

_RECORDERS = {ORIGIN_PREFIX | recorder: recorder for recorder in Recorder}


def origin_id(recorder: Recorder, identity: bytes) -> int:
    """The channel of a coordinator's own events; `| image` gives an image's channel.

    `identity` is anything that tells this coordinator process from others, so that captures can be merged.
    """
    return (ORIGIN_PREFIX | recorder) << RECORDER_SHIFT | (crc32(identity) & 0xFF_FFFF) << ORIGIN_SHIFT


def recorder_of(channel: int) -> Recorder:
    return _RECORDERS.get(channel >> RECORDER_SHIFT, Recorder.Unknown)
