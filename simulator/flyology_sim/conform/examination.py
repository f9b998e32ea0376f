"""Play any script at a real agent, wait for no longer than the verdict needs, and judge it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import Kind
from flyology_sim.conform.oracle import Oracle, Verdict
from flyology_sim.hosts.interface import Listener
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix import PosixHost
from flyology_sim.hosts.posix_process import PosixProcess
from flyology_sim.images import Await, Image, Pause, ScriptStep
from flyology_sim.kernel.core import NS_PER_S, Kernel
from flyology_sim.peers.script import PATIENCE_S, Player, Reaction

QUIET_S = 0.05
UNTIL_READ = Pause(0)  # lasts until the agent has read all that was sent, so that a frame is surely split


class Examined(NamedTuple):
    """`silences_s` has each silence that the agent broke, by a reply or its exit."""

    verdict: Verdict
    reaction: Reaction
    journal: Journal
    silences_s: list[float]


def examine_process(
    argv: Sequence[str],
    steps: Sequence[ScriptStep],
    authority: Authority,
    accepted: Provision | None = None,
    patience_s: float = PATIENCE_S,
    quiet_s: float = QUIET_S,
) -> Examined:
    with PosixHost(argv) as host:
        return host.clock.run(examine(host, steps, authority, accepted, patience_s, quiet_s))


async def examine(
    host: PosixHost,
    steps: Sequence[ScriptStep],
    authority: Authority,
    accepted: Provision | None = None,
    patience_s: float = PATIENCE_S,
    quiet_s: float = QUIET_S,
    listener: Listener | None = None,
) -> Examined:
    """An agent that owes something hangs after `patience_s` of silence, less its waits for a processor.

    One that owes nothing is watched for `quiet_s`. The agent is left to the host's owner, to end.
    """
    listener = listener or host.listen()
    process = await host.spawn(Image(), authority)
    watch = _Watch(host.kernel, process, listener, patience_s, quiet_s)
    played: list[ScriptStep] = []
    reads = True
    for step in steps:
        played.append(step)
        await watch.player.play(Pause(0) if isinstance(step, Await) else step)
        if isinstance(step, Pause) and step == UNTIL_READ and reads:
            reads = await process.control.taken(host.kernel.deadline(patience_s))
        if isinstance(step, Await) and not await watch.reply(step.kind, played, authority):
            watch.stalled_at = len(played) - 1
            break
    oracle = Oracle(played, authority, accepted)
    if not watch.timed_out:
        await watch.until(lambda: False, lambda: oracle.is_settled(watch.reaction()))
    reaction = watch.reaction()
    watch.player.close()
    return Examined(oracle.judge(reaction), reaction, host.journal, watch.silences_s)


class _Watch:
    def __init__(
        self, kernel: Kernel, process: PosixProcess, listener: Listener, patience_s: float, quiet_s: float
    ) -> None:
        self._kernel, self._process = kernel, process
        self._patience_ns, self._quiet_ns = round(patience_s * NS_PER_S), round(quiet_s * NS_PER_S)
        self._awaited = 0
        self._exit = process.poll()
        self.player = Player(kernel, process, listener)
        self.stalled_at: int | None = None
        self.timed_out = False
        self.silences_s: list[float] = []

    def reaction(self) -> Reaction:
        """As of the last look."""
        return Reaction(self.player.so_far(), self._exit, self.stalled_at, self._process.stderr)

    async def reply(self, kind: Kind | None, played: Sequence[ScriptStep], authority: Authority) -> bool:
        def has_come() -> bool:
            for reply in self.player.replies[self._awaited :]:
                self._awaited += 1
                if (frame := reply.frame) and frame.kind is kind:
                    return True
            return False

        def cannot_come() -> bool:
            closed = self.player.at_eof
            return closed or kind is None or not Oracle(played, authority).may_send(kind, self._awaited)

        return await self.until(has_come, cannot_come)

    async def until(self, met: Callable[[], bool], hopeless: Callable[[], bool]) -> bool:
        """False if the agent ends first, or is silent for too long, or for a while when it is `hopeless`."""
        kernel, process = self._kernel, self._process
        heard, since_ns, starved_ns = len(self.player.replies), kernel.now_ns, None
        while True:
            self._exit = process.poll()  # before the replies, so that none is missed
            self.player.read()
            silent_ns = kernel.now_ns - since_ns
            if self._exit or len(self.player.replies) > heard:
                self.silences_s.append(silent_ns / NS_PER_S)
                heard, since_ns, silent_ns, starved_ns = len(self.player.replies), kernel.now_ns, 0, None
            if met():
                return True
            if self._exit:
                return False
            due_ns = self._quiet_ns
            if silent_ns >= self._quiet_ns:
                if starved_ns is None:
                    if hopeless():
                        return False
                    starved_ns = process.starved_ns()
                due_ns = self._patience_ns
                if silent_ns >= due_ns:
                    due_ns = process.stretched_ns(due_ns, starved_ns)
                if silent_ns >= due_ns:
                    self.timed_out = True
                    return False
            process.watch()
            process.control.watch()
            await kernel.park(since_ns + due_ns)
