"""What a descriptor is, asked of the system. Light enough for the tap."""

import select
import socket

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD

LANE_FDS = (CONTROL_FD, CAPABILITY_FD)


def carried_by(fd: int) -> Carried:
    try:
        carrier = socket.socket(fileno=fd)
    except OSError:
        return Carried.Not_A_Socket
    try:
        if carrier.type != socket.SOCK_STREAM:
            return Carried.Not_A_Stream
        listening = carrier.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return Carried.Listener if listening else Carried.Not_Listening
    except OSError:
        return Carried.Unknown
    finally:
        carrier.detach()


def is_hung_up(end: socket.socket) -> bool:
    poller = select.poll()
    poller.register(end, 0)
    return bool(poller.poll(0))


def has_lanes() -> bool:
    """Whether descriptors 3 and 4 are what a coordinator gives an image."""
    for fd in LANE_FDS:
        try:
            lane = socket.socket(fileno=fd)
        except OSError:
            return False
        try:
            lane.getpeername()
            if (lane.family, lane.type) != (socket.AF_UNIX, socket.SOCK_STREAM):
                return False
        except OSError:
            return False
        finally:
            lane.detach()
    return True
