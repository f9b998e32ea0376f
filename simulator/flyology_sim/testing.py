"""Write your own cases in Scapy: `with spawn_agent(argv) as agent`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scapy.packet import Packet

from flyology_scapy.capture.events import Carried, Exit
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.layers import Flyology
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import CAPABILITY_MARKER
from flyology_sim.conform.cases import AUTHORITY
from flyology_sim.hosts.posix import PosixHost, write_journal
from flyology_sim.hosts.posix_process import resolve_command
from flyology_sim.images import Image, ScriptStep, Send, SendDescriptors, Shut
from flyology_sim.peers.script import Player, exit_of

TIMEOUT_S = 10.0  # only a failing test waits this long


class SpawnedAgent:
    """The coordinator's end of one agent's lanes. Sending to an agent that has gone is no error."""

    def __init__(self, host: PosixHost, authority: Authority) -> None:
        self._host, self.authority = host, authority
        listener = host.listen()
        self.address: tuple[str, int] = listener.socket.getsockname()
        self._process = host.clock.run(host.spawn(Image(), authority))
        self.pid = self._process.pid
        self._player = Player(host.kernel, self._process, listener)
        self._outbound = StreamDecoder()
        self._sent = 0

    def send(self, frames: Packet | bytes) -> None:
        """A Flyology layer gets the authority and next sequence, unless it sets them. Bytes go as given."""
        if isinstance(frames, Packet):
            frames = frames.copy()
            layers = (layer for layer in frames.iterpayloads() if isinstance(layer, Flyology))
            for sequence, layer in enumerate(layers, self._sent + 1):
                for name, value in (self.authority._asdict() | {"sequence": sequence}).items():
                    if name not in layer.fields:
                        layer.setfieldval(name, value)
        data = bytes(frames)
        self._sent += len(self._outbound.feed(data))
        self._play(Send(data))

    def recv(self, timeout: float = TIMEOUT_S) -> Packet | None:
        """The agent's next frame, whatever it is. None if its lane ends first, or time runs out."""
        return self._host.clock.run(self._next_frame(timeout))

    def sr1(self, frames: Packet | bytes, timeout: float = TIMEOUT_S) -> Packet | None:
        self.send(frames)
        return self.recv(timeout)

    def send_listener(
        self, carried: Sequence[Carried] = (Carried.Listener,), marker: bytes = CAPABILITY_MARKER
    ) -> None:
        """Hand over the listener at `address`, or other descriptors in its place."""
        self._play(SendDescriptors(tuple(carried), marker))

    def close(self) -> None:
        """Close both lanes, as a coordinator that dies."""
        self._play(Shut("both"))

    def wait(self, timeout: float = TIMEOUT_S) -> Exit | None:
        """How the agent ended, or None if it still lives."""
        return self._host.clock.run(self._exit(timeout))

    @property
    def output(self) -> bytes:
        """The end of its stdout and stderr."""
        return self._process.stderr

    def write_capture(self, path: StrPath) -> None:
        with replacing(path) as file:
            write_journal(file, self._host.journal)

    def _play(self, step: ScriptStep) -> None:
        self._host.clock.run(self._player.play(step))

    async def _exit(self, timeout_s: float) -> Exit | None:
        return await exit_of(self._host.kernel, self._process, self._host.kernel.deadline(timeout_s))

    async def _next_frame(self, timeout_s: float) -> Packet | None:
        kernel, player = self._host.kernel, self._player
        deadline_ns = kernel.deadline(timeout_s)
        player.read()
        while not (player.replies or player.at_eof) and kernel.now_ns < deadline_ns:
            self._process.control.watch()
            await kernel.park(deadline_ns)
            player.read()
        return Flyology(player.replies.pop(0).data) if player.replies else None


@contextmanager
def spawn_agent(
    argv: Sequence[str | os.PathLike[str]], authority: tuple[int, int, int] = AUTHORITY
) -> Iterator[SpawnedAgent]:
    """Start an agent as a coordinator does. Leaving the block kills its process group."""
    with PosixHost(resolve_command(argv)) as host:
        yield SpawnedAgent(host, Authority(*authority))
