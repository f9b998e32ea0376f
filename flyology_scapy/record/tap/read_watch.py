"""Learn from the tap's own end of the control lane that the coordinator has read a reply."""

import fcntl
import socket
import sys
import time

from flyology_scapy.capture.doubtful_reads import may_end_an_exchange, settles_a_doubt
from flyology_scapy.capture.events import Reached, Read
from flyology_scapy.protocol.wire import Sender
from flyology_scapy.record.sockets import is_hung_up
from flyology_scapy.record.tap.recording import Recording

_LOOKS_AFTER_S = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)  # nothing wakes a sender for a read


def _is_all_read(end: socket.socket) -> bool:
    """On Linux, an AF_UNIX socket is charged for what it sent until the peer has read the whole of it."""
    if sys.platform != "linux":
        return False
    import termios  # not before it is needed: the tap starts inside a deadline

    try:
        queued = fcntl.ioctl(end, termios.TIOCOUTQ, bytes(4))
    except OSError:
        return False
    # A close empties the queue too. It hangs up first, so this order of tests cannot miss one.
    return not any(queued) and not is_hung_up(end)


class ReadWatch:
    def __init__(self, outer: socket.socket, recording: Recording) -> None:
        self._outer = outer
        self._recording = recording
        self._commanded_ns = 0
        self._reply = b""
        self._looks: list[float] = []

    @property
    def due(self) -> float | None:
        """When to look next, on the monotonic clock."""
        return self._looks[0] if self._looks else None

    def relaying(self, sender: Sender, last_frame: bytes) -> None:
        """`last_frame` is empty if the bytes end inside a frame."""
        if sender is Sender.Coordinator:
            self._commanded_ns = time.time_ns()
        elif may_end_an_exchange(last_frame):
            now = time.monotonic()
            self._reply, self._looks = last_frame, [now + delay for delay in _LOOKS_AFTER_S]
        else:
            self._reply, self._looks = b"", []

    def look(self, is_all_sent: bool) -> None:
        if not self._reply:
            return
        now = time.monotonic()
        self._looks = [due for due in self._looks if due > now]
        if is_all_sent and _is_all_read(self._outer):
            if settles_a_doubt(self._reply, self._commanded_ns, time.time_ns()):
                self._recording.event(Sender.Coordinator, Read(Reached.Last_Frame))
            self._reply, self._looks = b"", []
