"""The listening socket, and the small server that our agent runs on it.

Whatever a client sends, the answer names the image, and the connection closes. An HTTP request gets HTTP.
"""

import socket
from contextlib import suppress

from flyology_sim.hosts.posix_clock import RealClock

LOOPBACK = "127.0.0.1"
REQUEST_PATIENCE_S = 1.0  # a client that says nothing is answered after this long
SERVICE_HEADER = b"\r\nFlyshark-Service-Microseconds: "  # asks the server to take its time
_SERVICE_DIGITS = 8
_REQUEST_BYTES = 64 << 10


class PosixConnection:
    def __init__(self, clock: RealClock, client: socket.socket, image: int) -> None:
        self._clock, self._client, self._image = clock, client, image
        client.setblocking(False)

    async def serve(self) -> None:
        kernel = self._clock.kernel
        deadline_ns = kernel.deadline(REQUEST_PATIENCE_S)
        try:
            while (request := self._read()) is None and kernel.now_ns < deadline_ns:
                self._clock.watch(self._client.fileno())
                await kernel.park(deadline_ns)
            head = request or b""
            service = head.partition(SERVICE_HEADER)[2].partition(b"\r")[0][:_SERVICE_DIGITS]
            if service.isdigit():
                await kernel.sleep(int(service) / 1e6)
            answer = b"generation %d\n" % self._image
            if b" HTTP/1." in head:
                answer = b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer)
            self._read()  # closing with bytes unread would reset the connection
            with suppress(OSError):
                self._client.send(answer)
        finally:
            self.close()

    def _read(self) -> bytes | None:
        try:
            return self._client.recv(_REQUEST_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def close(self) -> None:
        self._clock.forget(self._client.fileno())
        self._client.close()


class PosixListener:
    def __init__(self, clock: RealClock, listening: socket.socket, image: int = 0) -> None:
        self._clock, self._image = clock, image
        self.socket = listening

    @staticmethod
    def on_loopback() -> socket.socket:
        return socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)

    def accept(self) -> PosixConnection | None:
        try:
            self.socket.setblocking(False)  # every holder shares this flag, so it waits until it is needed
            return PosixConnection(self._clock, self.socket.accept()[0], self._image)
        except OSError:
            return None

    def watch(self) -> None:
        self._clock.watch(self.socket.fileno())

    def close(self) -> None:
        self._clock.forget(self.socket.fileno())
        self.socket.close()
