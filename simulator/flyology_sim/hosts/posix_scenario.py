"""The posix host for a scenario, whose images differ: each gets its faults, as far as they can be caused."""

import os
import select
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import cast

from flyology_scapy.capture.events import Exit, Killer
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import AGENT_KINDS
from flyology_sim.hosts.interface import ControlLane
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix import PosixHost
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_process import EXTRA_FD, PosixProcess
from flyology_sim.hosts.posix_witness import testimony
from flyology_sim.hosts.virtual import EXIT_NS
from flyology_sim.images import SITUATIONS, HookFault, Image, KillFault, TaskFault
from flyology_sim.kernel.core import Fiber
from flyology_sim.kernel.waiting import Mailbox
from flyology_sim.peers.sabotage import Saboteur
from flyology_sim.peers.script import MAXIMUM_REPLIES
from flyology_sim.scenarios.files import save_scenario
from flyology_sim.scenarios.model import Scenario

START_UP_PATIENCE_S = 30.0
_NAMES = {fault: name for name, fault in SITUATIONS.items()}


def is_our_agent(argv: Sequence[str]) -> bool:
    """Whether the command ends in `flyshark agent` and its options, perhaps behind a tap."""
    return any(os.path.basename(word) == "flyshark" and after == "agent" for word, after in pairwise(argv))


def inside_faults(image: Image) -> Iterator[str]:
    """The name of each thing about an image that only our own agent can do."""
    for fault in image.faults:
        if isinstance(fault, HookFault | TaskFault):
            yield (
                _NAMES.get(fault)
                or f"{'hook' if isinstance(fault, HookFault) else 'task'} {fault[0]} {fault[1]}"
            )
    for setting in ("ready_timeout_s", "drain_timeout_s", "control_timeout_s", "linger_s", "script"):
        if getattr(image, setting) != Image._field_defaults[setting]:
            yield setting


class OwnAgentHost(PosixHost):
    """Our agent takes its image from a file, and tells what no wire shows. Its start-up takes no time."""

    def __init__(self, argv: Sequence[str]) -> None:
        super().__init__(argv)
        self._hearings: list[_Hearing] = []

    async def spawn(self, image: Image, authority: Authority) -> PosixProcess:
        process = await super().spawn(image, authority)
        with self.clock.stopped():
            select.select([self._hearings[-1].fd], [], [], START_UP_PATIENCE_S)
        return process

    def _start(self, number: int, image: Image, authority: Authority) -> PosixProcess:
        path = os.path.join(self._owned.enter_context(TemporaryDirectory(prefix="flyshark-")), "image.toml")
        save_scenario(Scenario((), (image._replace(name=Image().name),)), path)
        argv = [*self.argv, f"--scenario={path}", f"--witness={EXTRA_FD}", *authority.arguments()]
        heard, told = os.pipe()
        self._hearings.append(hearing := _Hearing(self.clock, self.journal, number, image, heard))
        self._owned.callback(hearing.close)
        try:
            process = _OwnProcess(self.clock, self.journal, number, argv, told)
        finally:
            os.close(told)
        process.before_exit = hearing.close
        return process

    def catch_up(self) -> None:
        for hearing in self._hearings:
            hearing.listen()


class _OwnProcess(PosixProcess):
    """As in the model, the coordinator acts on the last frame before it sees the exit, even under load."""

    _finalizing: Fiber[None] | None = None

    def poll(self) -> Exit | None:
        how = super().poll()
        if how and not how.signal and self._finalizing is None:
            self._finalizing = self._clock.kernel.context("faults").spawn(self._finalize())
        return how if self._finalizing is None or self._finalizing.done else None

    async def _finalize(self) -> None:
        await self._clock.kernel.sleep_until(self._clock.kernel.now_ns + EXIT_NS)
        self._ended.notify()


class _Hearing:
    def __init__(self, clock: RealClock, journal: Journal, number: int, image: Image, fd: int) -> None:
        self._clock, self._journal, self._number, self._image, self.fd = clock, journal, number, image, fd
        self._rest = b""
        os.set_blocking(fd, False)
        clock.attend(fd, self.listen)

    def listen(self) -> None:
        with suppress(BlockingIOError):
            while self.fd >= 0:
                if not (data := os.read(self.fd, 1 << 16)):
                    return self._clock.forget(self.fd)
                *lines, self._rest = (self._rest + data).split(b"\n")
                for line in lines:
                    if (item := testimony(line, self._image)) is not None:
                        self._journal.add(self._number, item)
        return None

    def close(self) -> None:
        if self.fd >= 0:
            self.listen()
            self._clock.forget(self.fd)
            os.close(self.fd)
            self.fd = -1


class ForeignAgentHost(PosixHost):
    """The faults that our own agent applies as it sends are applied here, as its frames arrive."""

    def _start(self, number: int, image: Image, authority: Authority) -> PosixProcess:
        process = super()._start(number, image, authority)
        faults = [f for f in image.faults if isinstance(f, WireFault | KillFault) and f.kind in AGENT_KINDS]
        if faults:
            context, relay = self.kernel.context("faults"), _Relay(self, process)
            lane = cast(ControlLane, relay)
            context.spawn(relay.run(Saboteur(tuple(faults), lane, context, self.journal, number, relay.kill)))
        return process


class _Relay:
    """To a saboteur, this is the agent's end of the control lane."""

    def __init__(self, host: PosixHost, process: PosixProcess) -> None:
        self._process = process
        self._stream = StreamDecoder()
        self._frames: Mailbox[bytes] = Mailbox(host.kernel)
        self._taken = 0
        self._killed = False
        process.control.inbound = self._take

    def _take(self, data: bytes) -> None:
        if self._taken < MAXIMUM_REPLIES:
            for frame in self._stream.feed(data) if data else [b""]:
                self._taken += 1
                self._frames.put(frame)

    async def run(self, saboteur: Saboteur) -> None:
        while frame := await self._frames.get():
            await saboteur.carry(frame)
        self.write(self._stream.finish())
        self.shutdown_write()

    def write(self, data: bytes) -> None:
        if data and not self._killed:  # it would not have lived to send this
            self._process.control.arrive(data)

    def shutdown_write(self) -> None:
        self._process.control.arrive(b"")

    def kill(self) -> None:
        self._killed = True
        self._process.kill(Killer.Other)
