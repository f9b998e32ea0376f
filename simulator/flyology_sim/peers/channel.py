"""One end of a control channel: whole frames, in sequence, under one authority."""

from collections.abc import Callable
from functools import lru_cache

from flyology_scapy.protocol import payloads
from flyology_scapy.protocol.frame import Authority, Frame, declared_length, decode, encode
from flyology_scapy.protocol.wire import HEADER_LENGTH, Kind, Status
from flyology_sim.exceptions import (
    AdaError,
    DeadlineExpired,
    OperationCancelled,
    ProtocolError,
    SequenceError,
    TransportError,
    ValidationError,
    os_failure,
)
from flyology_sim.hosts.interface import ControlLane
from flyology_sim.kernel.core import Kernel, Work
from flyology_sim.kernel.waiting import Token

Carrier = Callable[[bytes], Work[None]]

_DECODED = Status.Decoded
# Runs of the simulator send the same few frames and payloads again and again.
_encode, _decode = lru_cache(maxsize=4096)(encode), lru_cache(maxsize=4096)(decode)
encode_payload = lru_cache(maxsize=256)(payloads.encode_payload)
decode_payload = lru_cache(maxsize=256)(payloads.decode_payload)


def ada_image(member: Kind | Status) -> bytes:
    """A name as Ada's 'Image spells it."""
    return member.name.upper().encode()


def check_cancelled(token: Token | None) -> None:
    if token is not None and token.requested:
        raise OperationCancelled(b"cancellation was requested")


class Channel:
    """A failed send or receive poisons it: it closes, for good. A `carrier` writes in its place."""

    __slots__ = ("_authority", "_carrier", "_kernel", "_received", "_sent", "is_open", "lane", "poisoned")

    def __init__(
        self, kernel: Kernel, lane: ControlLane, authority: Authority, carrier: Carrier | None = None
    ) -> None:
        self._kernel = kernel
        self._authority = authority
        self._carrier = carrier
        self._sent = self._received = 0
        self.lane = lane
        self.is_open = True
        self.poisoned = False

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.lane.close()

    async def send(self, kind: Kind, payload: bytes = b"") -> None:
        if not self.is_open:
            raise self._unusable()
        self._sent += 1
        data = _encode(tuple.__new__(Frame, (kind, self._authority, self._sent, payload)))
        try:
            if self._carrier is None:
                self.lane.write(data)
            else:
                await self._carrier(data)
        except OSError as error:
            raise self._poison(TransportError(os_failure("socket send", error))) from error

    async def available(self, deadline_ns: int, token: Token | None = None) -> bool:
        """Wait for a byte or EOF. A timeout here, between frames, does not poison."""
        if not self.is_open:
            raise ValidationError(b"control channel is closed")
        kernel, lane = self._kernel, self.lane
        while True:
            if token is not None:
                check_cancelled(token)
            if lane.readable():
                return True
            if kernel.now_ns >= deadline_ns:
                return False
            if token is not None:
                token.watch()
            lane.watch()
            await kernel.park(deadline_ns)

    async def receive(self, deadline_ns: int) -> Frame:
        if not self.is_open:
            raise self._unusable()
        kernel, lane = self._kernel, self.lane
        data, size = b"", HEADER_LENGTH
        while True:
            try:
                part = lane.read(size - len(data))
            except OSError as error:
                raise self._poison(TransportError(os_failure("socket receive", error))) from error
            if part is None:
                if kernel.now_ns >= deadline_ns:
                    raise self._poison(DeadlineExpired(b"socket operation timed out"))
                lane.watch()
                await kernel.park(deadline_ns)
            elif not part:
                raise self._poison(TransportError(b"socket closed while receiving"))
            elif len(data := data + part) == size:
                status, frame = _decode(data)
                if status is _DECODED:
                    break
                if status is not Status.Need_More_Data:
                    raise self._poison(ProtocolError(b"invalid control header: " + ada_image(status)))
                size = declared_length(data) or size
        if frame.authority != self._authority:
            raise self._poison(ProtocolError(b"control authority does not match channel"))
        self._received += 1
        if frame.sequence != self._received:
            raise self._poison(SequenceError(b"control sequence is out of order"))
        return frame

    def _poison(self, error: AdaError) -> AdaError:
        self.poisoned = True
        self.close()
        return error

    def _unusable(self) -> AdaError:
        if self.poisoned:
            return ProtocolError(b"control channel is poisoned")
        return ValidationError(b"control channel is closed")
