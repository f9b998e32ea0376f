"""The two lanes and the listener, on real sockets."""

import fcntl
import os
import socket
import termios
from collections.abc import Callable
from contextlib import ExitStack, suppress
from errno import EPIPE
from selectors import EVENT_READ, EVENT_WRITE

from flyology_scapy.capture.events import Carried, Closing, Descriptor
from flyology_scapy.protocol.wire import MAXIMUM_DESCRIPTORS, Sender
from flyology_scapy.record.sockets import carried_by
from flyology_sim.hosts.interface import Handoff, Listener
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_server import PosixListener
from flyology_sim.kernel.waiting import Signal

READ_AHEAD_BYTES = 64 << 10  # a peer that floods the lane is not read further ahead than this
_TAKING_POLL_S = 0.0005


class PosixControlLane:
    """It reads ahead, so that the peer's bytes are in the journal when they come, read or not.

    `sender` is this end. What arrives goes through `inbound`, which a saboteur may take over.
    """

    def __init__(
        self, clock: RealClock, end: socket.socket, journal: Journal, image: int, sender: Sender
    ) -> None:
        self._clock, self._end, self._journal, self._image, self._sender = clock, end, journal, image, sender
        self._arrival = Signal(clock.kernel)
        self._unread = self._unsent = b""
        self._reset: OSError | None = None
        self._events = 0
        self._exhausted = self._at_eof = self._shut = self._closed = False
        self.inbound: Callable[[bytes], None] = self.arrive
        end.setblocking(False)
        self._attend()

    def write(self, data: bytes) -> None:
        if self._shut or self._closed:
            raise BrokenPipeError(EPIPE, os.strerror(EPIPE))
        self.pull()
        self._unsent += data
        self._push()
        self._journal.sent(self._image, self._sender, data, len(self._unread))

    def read(self, size: int) -> bytes | None:
        if not self.readable():
            return None
        data, self._unread = self._unread[:size], self._unread[size:]
        self._attend()
        if not data and (reset := self._reset):
            self._reset = None
            raise reset
        return data

    def readable(self) -> bool:
        if not self._unread:
            self.pull()
        return self._at_eof or self._unread != b""

    def _is_taken(self) -> bool:
        """Has the peer read all that was written? Only Linux tells; elsewhere it is taken to have."""
        try:
            return not (self._unsent or any(fcntl.ioctl(self._end, termios.TIOCOUTQ, bytes(4))))
        except (OSError, ValueError):
            return True

    async def taken(self, deadline_ns: int) -> bool:
        kernel = self._clock.kernel
        while not (taken := self._is_taken()) and kernel.now_ns < deadline_ns:
            await kernel.sleep(_TAKING_POLL_S)
        return taken

    def watch(self) -> None:
        self._arrival.watch()

    def shutdown_write(self) -> None:
        if not (self._shut or self._closed):
            self._shut = True
            self._journal.closed(self._image, self._sender, Closing.Half_Closed)
            with suppress(OSError):
                self._push()

    def close(self) -> None:
        if not self._closed:
            self.pull()
            self._journal.closed(self._image, self._sender, Closing.Closed, len(self._unread))
            self.drop()

    def drop(self) -> None:
        """Close with no record."""
        self._closed = self._exhausted = self._at_eof = True
        self._clock.forget(self._end.fileno())
        self._end.close()

    def pull(self) -> None:
        """Take what the peer has sent."""
        room = READ_AHEAD_BYTES - len(self._unread)
        while room > 0 and not self._exhausted:
            try:
                data = self._end.recv(room)
            except BlockingIOError:
                break
            except OSError as error:
                data, self._reset = b"", error
            room -= len(data)
            self._exhausted = not data
            self._clock.tick()
            self.inbound(data)
        self._attend()

    def arrive(self, data: bytes) -> None:
        """Bytes from the peer, or none for its end of file."""
        if data and not self._at_eof:
            self._unread += data
            self._journal.sent(self._image, Sender(1 - self._sender), data)
        self._at_eof |= not data
        self._arrival.notify()

    def _push(self) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self._end.send(self._unsent) :]
            if self._shut:
                self._end.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""
            raise
        finally:
            self._attend()

    def _step(self) -> None:
        self.pull()
        if self._unsent and not self._closed:
            with suppress(OSError):
                self._push()

    def _attend(self) -> None:
        reads = not self._exhausted and len(self._unread) < READ_AHEAD_BYTES
        events = EVENT_READ * reads | EVENT_WRITE * bool(self._unsent)
        if events != self._events and not self._closed:
            self._events = events
            self._clock.forget(self._end.fileno())
            if events:
                self._clock.attend(self._end.fileno(), self._step, events)


class PosixCapabilityLane:
    """`sender` is this end. Descriptors that arrive and are not the listener are closed at once."""

    def __init__(
        self, clock: RealClock, end: socket.socket, journal: Journal, image: int, sender: Sender
    ) -> None:
        self._clock, self._end, self._journal, self._image, self._sender = clock, end, journal, image, sender
        end.setblocking(False)

    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        if not marker:  # a stream carries descriptors only with a byte
            return
        with ExitStack() as made:
            fds = {kind: _descriptor(kind, listener, made) for kind in set(carried)}
            if carried:
                socket.send_fds(self._end, [marker], [fds[kind] for kind in carried])
            else:
                self._end.send(marker)
        self._note(self._sender, marker, carried)

    def receive(self) -> Handoff | None:
        try:
            marker, fds, _, _ = socket.recv_fds(self._end, 1, MAXIMUM_DESCRIPTORS)
        except BlockingIOError:
            return None
        except OSError:
            return Handoff(b"")
        carried, listener = tuple(map(carried_by, fds)), None
        for fd, kind in zip(fds, carried, strict=True):
            if kind is Carried.Listener and listener is None:
                listener = PosixListener(self._clock, socket.socket(fileno=fd), self._image)
            else:
                os.close(fd)
        if marker:
            self._note(Sender(1 - self._sender), marker, carried)
        return Handoff(marker, carried, listener)

    def _note(self, sender: Sender, marker: bytes, carried: tuple[Carried, ...]) -> None:
        event = Descriptor(len(carried), carried[0] if carried else Carried.Unknown, marker)
        self._journal.add(self._image, event, sender)

    def watch(self) -> None:
        self._clock.watch(self._end.fileno())

    def shutdown_write(self) -> None:
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._clock.forget(self._end.fileno())
        self._end.close()


def _descriptor(kind: Carried, listener: Listener | None, made: ExitStack) -> int:
    if kind is Carried.Listener:
        own = listener.socket if isinstance(listener, PosixListener) else None
        return (own or made.enter_context(PosixListener.on_loopback())).fileno()
    if kind is Carried.Not_Listening or kind is Carried.Not_A_Stream:
        style = socket.SOCK_STREAM if kind is Carried.Not_Listening else socket.SOCK_DGRAM
        return made.enter_context(socket.socket(socket.AF_INET, style)).fileno()
    ends = os.pipe()
    for end in ends:
        made.callback(os.close, end)
    return ends[0]
