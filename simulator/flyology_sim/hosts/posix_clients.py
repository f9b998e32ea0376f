"""Real clients of the listener, on loopback.

We do not know what a foreign server speaks, so only what is certain is said. A request is served once its
answer comes. It is lost if an image took it and hung up, and the same request was answered at another time.
"""

import socket
from contextlib import suppress

from flyology_sim.hosts.journal import Client, Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_server import SERVICE_HEADER, PosixListener

# HTTP servers, line servers and the one-byte server of Flyology's examples all answer this.
DEFAULT_REQUEST = b"GET / HTTP/1.0\r\nHost: localhost" + SERVICE_HEADER + b"%d\r\n\r\n"
MAXIMUM_OPEN = min(500, socket.SOMAXCONN)  # within the backlog, and the usual limit on descriptors
ANSWER_BYTES = 64 << 10
CONNECT_PATIENCE_S = 1.0


class Clients:
    """`request` replaces the default one. With an `answer`, only a reply that contains it counts."""

    def __init__(self, clock: RealClock, journal: Journal) -> None:
        self._clock, self._journal = clock, journal
        self._listener: PosixListener | None = None
        self._open: dict[socket.socket, tuple[Client, bytearray]] = {}
        self._abandoned: dict[object, Client] = {}
        self._dropped: list[Client] = []
        self._answered = False
        self.request: bytes | None = None
        self.answer = b""

    def listen(self) -> PosixListener:
        self._listener = _Listener(self._clock, self)
        return self._listener

    def connect(self, service_s: float) -> None:
        if self._listener is None or len(self._open) >= MAXIMUM_OPEN:
            return
        end, client = socket.socket(), Client(self._clock.kernel.now_ns)
        try:
            end.settimeout(CONNECT_PATIENCE_S)
            end.connect(self._listener.socket.getsockname())
        except OSError as error:
            end.close()
            if isinstance(error, ConnectionError):  # an image has shut down the socket that all share
                client.outcome = "lost"
                self._journal.clients.append(client)
            return
        end.setblocking(False)
        client.outcome = "accepted"  # unless it is found in the backlog
        self._journal.clients.append(client)
        self._open[end] = client, bytearray()
        self._clock.attend(end.fileno(), lambda: self._read(end))
        with suppress(OSError):
            end.send(DEFAULT_REQUEST % round(service_s * 1e6) if self.request is None else self.request)

    def _read(self, end: socket.socket) -> None:
        client, reply = self._open[end]
        try:
            data = end.recv(ANSWER_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        reply += data
        if reply and self.answer in reply:
            client.outcome, self._answered = "served", True
        elif data and len(reply) < ANSWER_BYTES:
            return
        else:
            self._dropped.append(client)
        while self._answered and self._dropped:
            self._dropped.pop().outcome = "lost"
        if data and len(reply) < ANSWER_BYTES:  # let the server finish, but do not keep it waiting for more
            with suppress(OSError):
                end.shutdown(socket.SHUT_WR)
        else:
            self._close(end)

    def _close(self, end: socket.socket) -> None:
        del self._open[end]
        self._clock.forget(end.fileno())
        end.close()

    def stop(self) -> None:
        """Whatever happens from now on is our doing, and not the upgrade's."""
        for end in list(self._open):
            self._read(end)
            if end in self._open:
                self._abandoned[end.getsockname()] = self._open[end][0]
                self._close(end)

    def sweep(self, listening: socket.socket) -> None:
        """Find the clients that no image took."""
        self.stop()
        with suppress(OSError):
            while self._abandoned:
                listening.setblocking(False)
                end, address = listening.accept()
                end.close()
                if client := self._abandoned.pop(address, None):
                    client.outcome = "waiting"


class _Listener(PosixListener):
    def __init__(self, clock: RealClock, clients: Clients) -> None:
        super().__init__(clock, self.on_loopback())
        self._clients = clients

    def close(self) -> None:
        self._clients.sweep(self.socket)
        super().close()
