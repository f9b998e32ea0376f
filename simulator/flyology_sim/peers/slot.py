"""One of the coordinator's two places for an image: its process, its lanes, and what it was started with."""

from functools import partial

from flyology_scapy.capture.events import Killer
from flyology_scapy.protocol.frame import Authority, Frame
from flyology_scapy.protocol.payloads import Provision, failure_text
from flyology_scapy.protocol.wire import Kind
from flyology_sim.exceptions import (
    DeadlineExpired,
    HandoffProtocolError,
    HandoffSystemError,
    ProtocolError,
    SpawnError,
    UpgradeError,
    os_failure,
)
from flyology_sim.hosts.interface import Host, Listener, Process
from flyology_sim.hosts.journal import Fired
from flyology_sim.images import DescriptorFault, Image
from flyology_sim.kernel.waiting import Token
from flyology_sim.peers.channel import Channel, ada_image, encode_payload
from flyology_sim.peers.sabotage import Saboteur
from flyology_sim.peers.script import exit_of

_SOUND_HANDOFF = DescriptorFault()


def refuse_failure(frame: Frame) -> None:
    if frame.kind is Kind.Failure_Message:
        raise UpgradeError(failure_text(frame.payload))


class Slot:
    """Poison outlives the image: the real coordinator never resets a slot's channels, so nor do we."""

    __slots__ = (
        "_control_poisoned",
        "_handoff_poisoned",
        "_host",
        "_process",
        "_proof",
        "channel",
        "image",
        "occupied",
        "provision",
    )
    _process: Process
    channel: Channel
    image: Image
    provision: Provision

    def __init__(self, host: Host) -> None:
        self._host = host
        self.occupied = self._control_poisoned = self._handoff_poisoned = False

    @property
    def process(self) -> Process | None:
        return self._process if self.occupied else None

    def has_exited(self) -> bool:
        return self.occupied and self._process.poll() is not None

    async def spawn(self, image: Image, provision: Provision, authority: Authority) -> None:
        host = self._host
        try:
            self._process = process = await host.spawn(image, authority)
        except OSError as error:
            raise SpawnError(f"posix_spawn failed, error= {error.errno}".encode()) from error
        self.occupied, self.image, self.provision = True, image, provision
        self._proof = encode_payload(provision.proof)
        carrier = None
        if Saboteur.is_needed(image.faults):
            kill, context = partial(process.kill, Killer.Other), host.kernel.context("faults")
            saboteur = Saboteur(
                image.faults, process.control, context, host.journal, process.number, kill,
                alive=lambda: process.poll() is None,
            )  # fmt: skip
            saboteur.start()
            carrier = saboteur.carry
        self.channel = Channel(host.kernel, process.control, authority, carrier)
        self.channel.is_open = False  # a lane that is never adopted is never closed either
        if self._handoff_poisoned:
            process.control.close()
            raise HandoffProtocolError(b"handoff channel is poisoned")

    def adopt(self) -> None:
        if self._control_poisoned:
            raise ProtocolError(b"control channel is poisoned")
        self.channel.is_open = True

    def send_listener(self, listener: Listener) -> None:
        handoff = _SOUND_HANDOFF
        for fault in self.image.faults:
            if isinstance(fault, DescriptorFault):
                self._host.journal.add(self._process.number, Fired(handoff := fault))
        try:
            self._process.capability.send(handoff.marker, handoff.carried, listener)
        except OSError as error:
            self._handoff_poisoned = True
            raise HandoffSystemError(os_failure("SCM_RIGHTS send", error)) from error

    async def next_frame(self, deadline_ns: int, complaint: bytes, token: Token | None = None) -> Frame:
        if not await self.channel.available(deadline_ns, token):
            raise DeadlineExpired(complaint)
        return await self.channel.receive(deadline_ns)

    async def expect(self, kind: Kind, deadline_ns: int, token: Token | None = None) -> Frame:
        frame = await self.next_frame(deadline_ns, b"control response deadline expired", token)
        if frame.kind is not kind:
            refuse_failure(frame)
            raise UpgradeError(b"expected %s, received %s" % (ada_image(kind), ada_image(frame.kind)))
        return frame

    def check_proof(self, frame: Frame) -> None:
        if frame.payload != self._proof:
            raise UpgradeError(b"image topology proof does not match desired state")

    async def drain(self, deadline_ns: int) -> None:
        await self.channel.send(Kind.Drain_Message)
        await self.expect(Kind.Drained_Message, deadline_ns)
        await self.wait_and_release(deadline_ns)

    async def wait_and_release(self, deadline_ns: int) -> None:
        how = await exit_of(self._host.kernel, self._process, deadline_ns)
        await self.clean_up()
        if how is None:
            raise DeadlineExpired(b"subprocess pipe deadline expired")
        if how.code or how.signal:
            raise UpgradeError(b"image agent exited unsuccessfully")

    async def clean_up(self) -> None:
        """Close the lanes, kill the process group, and wait for it."""
        if self.occupied:
            self.occupied = False
            self._control_poisoned |= self.channel.poisoned
            self.channel.close()
            self._process.capability.close()
            self._process.kill(Killer.Coordinator)
            await exit_of(self._host.kernel, self._process)
