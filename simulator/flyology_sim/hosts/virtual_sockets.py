"""Socketpairs and the listening socket, on virtual time.

As with real AF_UNIX sockets, what is written can be read at once; the latency is the reader's waking up.
"""

from collections import deque
from errno import ECONNRESET, EPIPE
from typing import Self

from flyology_scapy.capture.events import Carried, Closing, Descriptor
from flyology_scapy.protocol.wire import Sender
from flyology_sim.hosts.interface import Handoff, Listener
from flyology_sim.hosts.journal import Client, Journal
from flyology_sim.kernel.core import Kernel
from flyology_sim.kernel.waiting import Signal

WAKE_UP_NS = 50_000


def latency_ns(kernel: Kernel, least_ns: int) -> int:
    """From one to three times the least, by the seed, so that different seeds meet different races."""
    return least_ns + int(kernel.random() * 2 * least_ns)


class _End:
    __slots__ = (
        "_arrival",
        "_at_eof",
        "_image",
        "_journal",
        "_kernel",
        "_peer",
        "_sender",
        "_shut",
        "closed",
    )
    _peer: Self

    def __init__(self, kernel: Kernel, journal: Journal, image: int, sender: Sender) -> None:
        self._kernel = kernel
        self._journal = journal
        self._image = image
        self._sender = sender
        self._arrival = Signal(kernel)
        self._at_eof = self._shut = self.closed = False

    @classmethod
    def pair(cls, kernel: Kernel, journal: Journal, image: int) -> tuple[Self, Self]:
        """The coordinator's end, and the agent's."""
        near, far = cls(kernel, journal, image, Sender.Coordinator), cls(kernel, journal, image, Sender.Agent)
        near._peer, far._peer = far, near
        return near, far

    def watch(self) -> None:
        self._arrival.watch()

    def _deliver(self) -> None:
        if self._shut or self._peer.closed:
            raise BrokenPipeError(EPIPE, "Broken pipe")
        self._peer._arrival.notify(latency_ns(self._kernel, WAKE_UP_NS))

    def _shut_down(self) -> None:
        if not (self._shut or self._peer.closed):
            self._deliver()
        self._shut = self._peer._at_eof = True

    def drop(self) -> None:
        """Close as an exit does, with no record."""
        self._shut_down()
        self.closed = True


class VirtualControlLane(_End):
    __slots__ = ("_unread",)

    def __init__(self, kernel: Kernel, journal: Journal, image: int, sender: Sender) -> None:
        super().__init__(kernel, journal, image, sender)
        self._unread = b""

    def write(self, data: bytes) -> None:
        self._deliver()
        self._peer._unread += data
        self._journal.sent(self._image, self._sender, data, len(self._unread))

    def read(self, size: int) -> bytes | None:
        if data := self._unread:
            self._unread = data[size:]
            return data[:size]
        if not self._at_eof:
            return None
        if self._peer.closed and self._peer._unread:  # Linux tells, once, that the peer left bytes unread
            self._peer._unread = b""
            raise ConnectionResetError(ECONNRESET, "Connection reset by peer")
        return b""

    def readable(self) -> bool:
        return self._at_eof or self._unread != b""

    def shutdown_write(self) -> None:
        if not self._shut:
            self._journal.closed(self._image, self._sender, Closing.Half_Closed)
            self._shut_down()

    def close(self) -> None:
        if not self.closed:
            self._journal.closed(self._image, self._sender, Closing.Closed, len(self._unread))
            self.drop()


class VirtualCapabilityLane(_End):
    __slots__ = ("_messages", "accepted")

    def __init__(self, kernel: Kernel, journal: Journal, image: int, sender: Sender) -> None:
        super().__init__(kernel, journal, image, sender)
        self._messages: list[Handoff] = []
        self.accepted: set[VirtualConnection] = set()  # open connections, through listeners received here

    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        if not marker:  # a stream carries descriptors only with a byte
            return
        self._deliver()
        copy = None
        if isinstance(listener, VirtualListener) and Carried.Listener in carried:
            copy = VirtualListener(listener.backlog, self._image, self._peer.accepted)
        self._peer._messages.append(Handoff(marker[:1], carried, copy))
        self._peer._messages += [Handoff(bytes([byte])) for byte in marker[1:]]
        event = Descriptor(len(carried), carried[0] if carried else Carried.Unknown, marker)
        self._journal.add(self._image, event, self._sender)

    def receive(self) -> Handoff | None:
        if self._messages:
            return self._messages.pop(0)
        return Handoff(b"") if self._at_eof else None

    def shutdown_write(self) -> None:
        self._shut_down()

    def close(self) -> None:
        self.drop()


class Backlog:
    """The one listening socket, which every handle shares."""

    __slots__ = ("arrival", "kernel", "waiting")

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.arrival = Signal(kernel)
        self.waiting: deque[tuple[Client, float]] = deque()


class VirtualConnection:
    __slots__ = ("_client", "_kernel", "_open", "_service_s")

    def __init__(
        self, kernel: Kernel, client: Client, service_s: float, open_ones: "set[VirtualConnection]"
    ) -> None:
        self._kernel = kernel
        self._client = client
        self._service_s = service_s
        self._open = open_ones
        open_ones.add(self)

    async def serve(self) -> None:
        await self._kernel.sleep(self._service_s)
        self._client.outcome = "served"
        self._open.discard(self)

    def close(self) -> None:
        if self in self._open:
            self._client.outcome = "lost"
            self._open.remove(self)


class VirtualListener:
    __slots__ = ("_accepted", "_closed", "_image", "backlog")

    def __init__(self, backlog: Backlog, image: int, accepted: set[VirtualConnection]) -> None:
        self.backlog = backlog
        self._image = image
        self._accepted = accepted
        self._closed = False

    def accept(self) -> VirtualConnection | None:
        if self._closed or not self.backlog.waiting:
            return None
        client, service_s = self.backlog.waiting.popleft()
        client.image, client.outcome = self._image, "accepted"
        return VirtualConnection(self.backlog.kernel, client, service_s, self._accepted)

    def watch(self) -> None:
        self.backlog.arrival.watch()

    def close(self) -> None:
        self._closed = True
