"""The agent: one image's side of the protocol, with the control flow of Flyology's.

The real one polls every 5 ms. This one waits for a change and then for the poll that would have seen it.
"""

from contextlib import suppress
from typing import Protocol

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.frame import Authority, Frame
from flyology_scapy.protocol.payloads import AGENT_FAILURE_LIMIT, Provision
from flyology_scapy.protocol.wire import Compensation, Kind, Role
from flyology_sim.exceptions import (
    AdaError,
    AgentError,
    DeadlineExpired,
    HandoffProtocolError,
    HandoffValidationError,
    name_and_message,
)
from flyology_sim.hosts.interface import ImageHost, Listener
from flyology_sim.images import Image
from flyology_sim.kernel.core import NEVER
from flyology_sim.kernel.waiting import Signal
from flyology_sim.peers.channel import Carrier, Channel, ada_image, decode_payload, encode_payload

POLL_NS = 5_000_000

_NOT_A_LISTENER = {
    Carried.Not_Listening: b"socket is not listening",
    Carried.Not_A_Stream: b"socket is not a stream",
}


class Application(Protocol):
    """The six hooks. `run_server` runs on the image's server context, and the others on its hooks context."""

    @property
    def readiness(self) -> Signal | None:
        """Notified whenever `ready` may answer differently. With None it is polled."""

    async def prepare(self, provision: Provision) -> None: ...
    async def run_server(self, listener: Listener, role: Role) -> None: ...
    async def ready(self, provision: Provision) -> bool: ...
    async def request_stop(self) -> None: ...
    async def promoted(self, authority: Authority) -> None: ...
    async def compensate(self, authority: Authority) -> Compensation: ...


class Agent:
    _provision: Provision
    _listener: Listener

    def __init__(
        self, host: ImageHost, application: Application, image: Image, carrier: Carrier | None = None
    ) -> None:
        self._host, self._application, self._image = host, application, image
        self._kernel = host.kernel
        self._channel = Channel(host.kernel, host.control, host.authority, carrier)
        self._post = host.context("hooks").post
        self._server_ended = Signal(host.kernel)
        self._started = self._finished = self._server_failed = self._failure_reported = False

    async def run(self) -> None:
        """Returns where the real agent exits 0, and raises where it exits 1."""
        try:
            await self._bootstrap()
            await self._serve()
        except Exception as error:
            await self._report(name_and_message(error)[1])
            raise

    async def _bootstrap(self) -> None:
        send = self._channel.send
        await self._expect(Kind.Hello)
        await send(Kind.Acknowledgment)
        status, provision = decode_payload(Kind.Provision, (await self._expect(Kind.Provision)).payload)
        if not isinstance(provision, Provision):
            raise AgentError(b"invalid provisioning payload " + ada_image(status))
        self._provision = provision
        await self._post(self._application.prepare(provision))
        if (await self._expect(Kind.Expect_Capability)).payload:
            raise AgentError(b"listener expectation payload is not empty")
        await send(Kind.Capability_Ready)
        self._listener = await self._receive_listener()
        await send(Kind.Capability_Adopted)
        self._proof = encode_payload(provision.proof)
        await send(Kind.Prepared_Message, self._proof)

    async def _expect(self, kind: Kind) -> Frame:
        frame = await self._channel.receive(self._control_deadline())
        if frame.kind is not kind:
            raise AgentError(b"unexpected process-generation command " + ada_image(frame.kind))
        return frame

    async def _receive_listener(self) -> Listener:
        """This wait has no deadline, and ignores the control lane."""
        lane = self._host.capability
        while (handoff := lane.receive()) is None:
            lane.watch()
            await self._kernel.park()
        if handoff.marker in (b"", b"\0") or len(handoff.carried) != 1:
            lane.close()
            raise HandoffProtocolError(b"invalid SCM_RIGHTS record")
        if handoff.listener is None:
            lane.close()
            complaint = _NOT_A_LISTENER.get(handoff.carried[0], b"capability is not a socket")
            raise HandoffValidationError(complaint)
        return handoff.listener

    async def _serve(self) -> None:
        try:
            while await self._obey((await self._next_command()).kind):
                pass
        except Exception:
            if self._started and not self._finished:
                with suppress(Exception):
                    await self._post(self._application.request_stop())
                await self._server_ends(NEVER)  # an Ada block cannot be left before its task ends
            raise

    async def _obey(self, kind: Kind) -> bool:
        """False once the image has finished."""
        if kind is Kind.Start_Canary_Message:
            return await self._begin_canary()
        if kind is Kind.Promote_Message:
            if not (self._started and await self._post(self._application.ready(self._provision))):
                raise AgentError(b"candidate is not ready for promotion")
            await self._post(self._application.promoted(self._host.authority))
            await self._channel.send(Kind.Acknowledgment)
            return True
        if kind is Kind.Drain_Message or kind is Kind.Shutdown_Message:
            if self._started:
                await self._post(self._application.request_stop())
                await self._await_drain()
                if self._server_failed:
                    raise AgentError(b"managed server failed while draining")
            await self._channel.send(Kind.Drained_Message)
        elif kind is not Kind.Cancel_Message:
            raise AgentError(b"command is invalid for a prepared image agent")
        elif self._started:
            await self._withdraw(request_stop=True)
        else:
            await self._channel.send(Kind.Acknowledgment)
        return False

    async def _next_command(self) -> Frame:
        kernel, lane = self._kernel, self._channel.lane
        began_ns, deadline_ns = kernel.now_ns, self._control_deadline()
        while self._started:
            if self._finished:
                # A command that comes before the poll which would notice the server's end is still obeyed.
                if kernel.now_ns > began_ns and await self._channel.available(self._next_poll(began_ns)):
                    break
                raise AgentError(
                    b"managed server failed after readiness"
                    if self._server_failed
                    else b"managed server stopped before a drain command"
                )
            if lane.readable():
                break
            if kernel.now_ns >= deadline_ns:
                raise DeadlineExpired(b"control command deadline expired")
            lane.watch()
            self._server_ended.watch()
            await kernel.park(deadline_ns)
        return await self._channel.receive(deadline_ns)

    async def _begin_canary(self) -> bool:
        try:
            if self._started:
                raise AgentError(b"candidate server already started")
            self._started = True
            self._host.context("server").spawn(self._run_server())
            if await self._await_readiness():
                await self._channel.send(Kind.Ready_Message, self._proof)
                return True
            await self._withdraw(request_stop=True)
        except Exception as error:
            await self._withdraw(request_stop=not self._finished)
            await self._report(name_and_message(error)[1])
        return False

    async def _run_server(self) -> None:
        try:
            await self._application.run_server(self._listener, self._provision.role)
        except Exception:
            self._server_failed = True
        self._finished = True
        self._server_ended.notify()

    async def _await_readiness(self) -> bool:
        """False if Cancel comes first."""
        kernel, lane, readiness = self._kernel, self._channel.lane, self._application.readiness
        deadline_ns = kernel.deadline(self._image.ready_timeout_s)
        while True:
            finished, seen = self._finished, readiness.count if readiness else 0
            if lane.readable():
                if (await self._channel.receive(self._control_deadline())).kind is Kind.Cancel_Message:
                    return False
                raise AgentError(b"unexpected command during readiness")
            if await self._post(self._application.ready(self._provision)):
                return True
            if finished and self._server_failed:
                raise AgentError(b"candidate server failed")
            if finished:
                raise AgentError(b"candidate server stopped before readiness")
            if kernel.now_ns >= deadline_ns:
                raise AgentError(b"candidate readiness deadline expired")
            polled_ns = kernel.now_ns
            await kernel.sleep_until(polled_ns + POLL_NS)
            while readiness and readiness.count == seen and kernel.now_ns < deadline_ns:
                if self._finished or lane.readable():
                    break
                readiness.watch()
                lane.watch()
                self._server_ended.watch()
                await kernel.park(deadline_ns)
                await kernel.sleep_until(self._next_poll(polled_ns))

    async def _withdraw(self, request_stop: bool) -> None:
        """Revoke, drain, compensate: always in this order."""
        if request_stop:
            await self._post(self._application.request_stop())
        await self._channel.send(Kind.Admission_Revoked_Message)
        await self._await_drain()
        await self._channel.send(Kind.Drained_Message)
        try:
            result = await self._post(self._application.compensate(self._host.authority))
        except Exception:
            result = Compensation.Compensation_Failed
        await self._channel.send(Kind.Compensation_Message, encode_payload(result))

    async def _await_drain(self) -> None:
        kernel = self._kernel
        began_ns = kernel.now_ns
        if not self._finished:
            await self._server_ends(kernel.deadline(self._image.drain_timeout_s))
            await kernel.sleep_until(self._next_poll(began_ns))
        if not self._finished:
            message = b"candidate server did not drain before its deadline"
            await self._report(message)
            raise AgentError(message)

    async def _server_ends(self, deadline_ns: int) -> None:
        while not self._finished and self._kernel.now_ns < deadline_ns:
            self._server_ended.watch()
            await self._kernel.park(deadline_ns)

    async def _report(self, message: bytes) -> None:
        if not self._failure_reported:
            with suppress(AdaError):
                await self._channel.send(Kind.Failure_Message, message[:AGENT_FAILURE_LIMIT])
                self._failure_reported = True

    def _next_poll(self, began_ns: int) -> int:
        now_ns = self._kernel.now_ns
        return max(began_ns + POLL_NS, now_ns + (began_ns - now_ns) % POLL_NS)

    def _control_deadline(self) -> int:
        timeout_s = self._image.control_timeout_s
        return NEVER if timeout_s is None else self._kernel.deadline(timeout_s)
