"""Stand-in images for a real coordinator. Each is our agent, run here on the lanes that its process lends."""

import os
import shlex
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from flyology_scapy.capture.events import Close, Exit, Killer, Spawn
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.exceptions import AdaError
from flyology_sim.fuzz import relay
from flyology_sim.fuzz.moves import End, Misreply, Move, Rest, Say
from flyology_sim.hosts.interface import SIGKILL, Handoff
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_sockets import PosixCapabilityLane, PosixControlLane
from flyology_sim.images import SITUATIONS, Image
from flyology_sim.kernel.core import Context, Stopped
from flyology_sim.peers.agent import Agent
from flyology_sim.peers.application import ModelApplication

MOST_IMAGES = 64  # in one run of the coordinator
TAKING_S = 1.0
_GREETING_BYTES = 1 << 16


class StandIns:
    """`path` is the image. `departed` is the index in the journal at which the misreply began."""

    def __init__(self, clock: RealClock, case: Misreply, owned: ExitStack) -> None:
        self.clock, self.case, self._owned = clock, case, owned
        self.journal = Journal(clock.kernel)
        self.images: list[StandIn] = []
        self.departed: int | None = None
        self.complaint = ""
        folder = Path(owned.enter_context(TemporaryDirectory(prefix="flyshark-")))
        self.path = folder / "stand-in"
        command = shlex.join([sys.executable, "-I", "-S", relay.__file__, str(folder / "link")])
        self.path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        self.path.chmod(0o700)
        self._server = self._attended(
            socket.socket(socket.AF_UNIX), lambda _: self._accept(), str(folder / "link")
        )

    def _attended(
        self, end: socket.socket, on_ready: Callable[[socket.socket], None], address: str | None = None
    ) -> socket.socket:
        self._owned.enter_context(end)
        if address:
            end.bind(address)
            end.listen()
        self._owned.callback(self.clock.forget, end.fileno())
        self.clock.attend(end.fileno(), lambda: on_ready(end))
        return end

    def _accept(self) -> None:
        link = self._server.accept()[0]
        if len(self.images) < MOST_IMAGES:
            self._attended(link, self._adopt)
        else:
            link.close()

    def _adopt(self, link: socket.socket) -> None:
        self.clock.forget(link.fileno())
        self.catch_up()
        greeting, fds, _, _ = socket.recv_fds(link, _GREETING_BYTES, 2)
        if not greeting:  # it was killed first
            return
        pid, *arguments = os.fsdecode(greeting).split("\0")
        with ExitStack() as held:
            for fd in fds:
                held.callback(os.close, fd)
            try:
                authority = Authority.from_arguments(arguments)
                control, capability = (
                    self._owned.enter_context(socket.socket(fileno=os.dup(fd))) for fd in fds
                )
            except (ValueError, OSError):
                self.complaint = "started an image without its authority or its two lanes"
                link.shutdown(socket.SHUT_RDWR)
                return
        number = len(self.images) + 1
        self.journal.add(number, Spawn(*authority, int(pid), b"stand-in"), Sender.Coordinator)
        self.images.append(image := StandIn(self, number, authority, link, control, capability))
        self._owned.callback(image.release)

    def catch_up(self) -> None:
        """Record what has happened to the images so far."""
        for image in self.images:
            image.look()


class _Capability(PosixCapabilityLane):
    handoff: Handoff | None = None

    def receive(self) -> Handoff | None:
        self.handoff = super().receive()
        return self.handoff

    def close(self) -> None:
        if self.handoff and self.handoff.listener:
            self.handoff.listener.close()
        super().close()


class StandIn:
    """The host of one agent."""

    def __init__(
        self, all_: StandIns, number: int, authority: Authority, link: socket.socket,
        control: socket.socket, capability: socket.socket,
    ) -> None:  # fmt: skip
        self._all, self._link, self._clock = all_, link, all_.clock
        self.kernel, self.journal, self.number, self.authority = (
            all_.clock.kernel,
            all_.journal,
            number,
            authority,
        )
        self.control = PosixControlLane(self._clock, control, self.journal, number, Sender.Agent)
        self.capability = _Capability(self._clock, capability, self.journal, number, Sender.Agent)
        self.control.inbound = self._arrive
        self._contexts: dict[str, Context] = {}
        self._case = all_.case if all_.case.image == number else Misreply()
        self._replies = self._sequence = 0
        self._payloads: dict[Kind, bytes] = {}
        self._ended = False
        link.setblocking(False)
        self._clock.attend(link.fileno(), self.look)
        self.context("agent").spawn(self._live())

    def context(self, name: str) -> Context:
        return self._contexts.setdefault(name, self.kernel.context(f"{id(self)}/{name}"))

    def crash(self) -> NoReturn:
        self.end(relay.KILL)
        raise Stopped

    def look(self) -> None:
        if not self._ended:
            self.control.pull()
            with suppress(BlockingIOError):
                self._link.recv(1)  # it says nothing more, so this is its death
                self.capability.receive()
                self._record_end(Exit(0, SIGKILL, Killer.Coordinator))

    def end(self, code: int) -> None:
        if not self._ended:
            self.control.pull()
            self._record_end(Exit(0, SIGKILL) if code == relay.KILL else Exit(code))
            with suppress(OSError):
                self._link.send(bytes([code]))

    def _record_end(self, how: Exit) -> None:
        self.journal.add(self.number, how)
        self.release()

    def release(self) -> None:
        self._ended = True
        for context in self._contexts.values():
            context.stop()
        self._clock.forget(self._link.fileno())
        self.control.drop()
        self.capability.close()

    def _arrive(self, data: bytes) -> None:
        if not data:
            self.journal.add(self.number, Close(), Sender.Coordinator)
        self.control.arrive(data)

    async def _live(self) -> None:
        situation = self._case.situation
        image = Image(faults=(SITUATIONS[situation],) if situation else (), workers=1)
        code = 0
        try:
            await Agent(self, ModelApplication(self, image), image, self._carry).run()
        except AdaError:
            code = 1
        self.end(code)
        raise Stopped

    async def _carry(self, data: bytes) -> None:
        frame = decode(data)[1]
        self._payloads[frame.kind] = frame.payload
        self._replies += 1
        moves: tuple[Move, ...] = (Say(frame.kind),)
        if self._replies == self._case.at:
            self.control.pull()
            self._all.departed, moves = len(self.journal.entries), self._case.moves
        for index, move in enumerate(moves, 1):
            if isinstance(move, Say):
                await self._say(move, is_last=index == len(moves))
            elif isinstance(move, Rest):
                await self.kernel.sleep(move.seconds)
            elif isinstance(move, End):
                self.end(relay.KILL if move.lane == "both" else 1)
                raise Stopped

    async def _say(self, move: Say, is_last: bool) -> None:
        proof = self._payloads.get(Kind.Prepared_Message, b"") * (move.kind is Kind.Ready_Message)
        *pieces, last = move.pieces(self.authority, self._sequence + 1, self._payloads.get(move.kind, proof))
        # A frame that is said again takes no number.
        self._sequence += is_last or not (move.flaw and move.flaw.field == "sequence")
        for piece in pieces:
            self.control.write(piece)
            await self.control.taken(self.kernel.deadline(TAKING_S))
        self.control.write(last)
