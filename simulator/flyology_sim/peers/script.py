"""Raw steps on the two lanes: a script drives an agent, or stands in for one. Both work on any host."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from flyology_scapy.capture.events import Exit, Killer
from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import HEADER_LENGTH, MAXIMUM_FRAME, Kind, Status
from flyology_sim.hosts.interface import Host, ImageHost, Listener, Process
from flyology_sim.images import Await, Image, Pause, Quit, ScriptStep, Send, SendDescriptors, Shut
from flyology_sim.kernel.core import NEVER, Kernel

PATIENCE_S = 2.0
MAXIMUM_REPLIES = 1000  # beyond one for each frame sent to it, a peer that floods the lane is not read


class Reply(NamedTuple):
    """A frame from the peer, valid or not, and the index of the last step begun when it came."""

    step: int
    data: bytes

    @property
    def frame(self) -> Frame | None:
        status, frame = decode(self.data)
        return frame if status is Status.Decoded else None


class Reaction(NamedTuple):
    """`exit` is None if the agent still lived. `stalled_at` is the step whose Await was not met, if any."""

    replies: tuple[Reply, ...]
    exit: Exit | None
    stalled_at: int | None
    stderr: bytes


class Player:
    """Plays steps one at a time at either end of the lanes, and keeps what the peer sends."""

    def __init__(self, kernel: Kernel, end: Process | ImageHost, listener: Listener | None = None) -> None:
        self._kernel, self._listener = kernel, listener
        self._control, self._capability = end.control, end.capability
        self._stream = StreamDecoder()
        self._step = -1
        self._awaited = 0
        self._most_replies = MAXIMUM_REPLIES
        self._closed = False
        self.replies: list[Reply] = []
        self.at_eof = False

    async def play(self, step: ScriptStep, patience_s: float = PATIENCE_S) -> bool:
        """False if an Await is not met. Writing to a peer that has gone is no error."""
        self.read()
        self._step += 1
        if isinstance(step, Pause):
            await self._kernel.sleep(step.seconds)
        elif isinstance(step, Await):
            return await self._await(step.kind, self._kernel.deadline(patience_s))
        elif not self._closed:
            with suppress(OSError):
                self._write(step)
        return True

    def _write(self, step: Send | SendDescriptors | Shut | Quit) -> None:
        match step:
            case Send(data):
                self._most_replies += len(data) // HEADER_LENGTH
                self._control.write(data)
            case SendDescriptors(carried, marker):
                self._capability.send(marker, carried, self._listener)
            case Shut("control"):
                self._control.shutdown_write()
            case Shut("capability"):
                self._capability.shutdown_write()
            case _:
                self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = self.at_eof = True
            self._control.close()
            self._capability.close()

    def read(self) -> None:
        """Take whatever has come."""
        while not self.at_eof:
            try:
                data = self._control.read(MAXIMUM_FRAME)
            except OSError:
                data = b""
            if data is None:
                return
            self.replies += [Reply(self._step, frame) for frame in self._stream.feed(data)]
            self.at_eof = not data or len(self.replies) >= self._most_replies

    def so_far(self) -> tuple[Reply, ...]:
        """The replies already read, and last the start of a frame that has not ended, if there is one."""
        rest = self._stream.pending
        return (*self.replies, Reply(self._step, rest)) if rest else tuple(self.replies)

    def finish(self) -> tuple[Reply, ...]:
        """Every reply, and last the start of a frame that never ended, if there is one."""
        self.read()
        return self.so_far()

    async def _await(self, kind: Kind | None, deadline_ns: int) -> bool:
        while not self._closed:
            self.read()
            if kind is None:
                if (handoff := self._capability.receive()) is not None:
                    self._listener = handoff.listener or self._listener
                    return bool(handoff.marker)
                self._capability.watch()
            else:
                for reply in self.replies[self._awaited :]:
                    self._awaited += 1
                    if (frame := reply.frame) and frame.kind is kind:
                        return True
                if self.at_eof:
                    break
                self._control.watch()
            if self._kernel.now_ns >= deadline_ns:
                break
            await self._kernel.park(deadline_ns)
        return False


async def exit_of(kernel: Kernel, process: Process, deadline_ns: int = NEVER) -> Exit | None:
    """Wait for a process to end; None if the deadline comes first."""
    while (how := process.poll()) is None and kernel.now_ns < deadline_ns:
        process.watch()
        await kernel.park(deadline_ns)
    return how


async def drive_agent(
    host: Host,
    image: Image,
    authority: Authority,
    steps: Iterable[ScriptStep],
    patience_s: float = PATIENCE_S,
    linger_s: float = PATIENCE_S,
) -> Reaction:
    """Start an image, play the coordinator's steps, wait `linger_s` for its exit, and kill what is left."""
    kernel, listener = host.kernel, host.listen()
    process = await host.spawn(image, authority)
    player = Player(kernel, process, listener)
    stalled_at = None
    for index, step in enumerate(steps):
        if not await player.play(step, patience_s):
            stalled_at = index
            break
    silent = stalled_at is not None and not player.at_eof  # it has had its time already
    how = await exit_of(kernel, process, kernel.deadline(0 if silent else linger_s))
    replies = player.finish()
    player.close()
    process.kill(Killer.Coordinator)
    await exit_of(kernel, process)
    listener.close()
    return Reaction(replies, how, stalled_at, process.stderr)


async def stand_in(host: ImageHost, steps: Iterable[ScriptStep]) -> int:
    """Play an agent's steps, and give the exit code. With no Quit, it stays until it is killed."""
    player = Player(host.kernel, host)
    for step in steps:
        if isinstance(step, Quit):
            player.read()
            return host.crash() if step.code is None else step.code
        if not await player.play(step, patience_s=-1):
            break
    while True:
        player.read()
        if not player.at_eof:
            host.control.watch()
        await host.kernel.park()
