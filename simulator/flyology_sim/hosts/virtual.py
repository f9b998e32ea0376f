"""The virtual host: every image is a few contexts of the one kernel."""

from errno import ENOENT
from typing import NoReturn

from flyology_scapy.capture.events import Exit, Killer, Spawn, SpawnFailed
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import Sender
from flyology_sim.hosts.interface import SIGKILL
from flyology_sim.hosts.journal import Client, Fact, Journal
from flyology_sim.hosts.virtual_sockets import (
    WAKE_UP_NS,
    Backlog,
    VirtualCapabilityLane,
    VirtualControlLane,
    VirtualListener,
    latency_ns,
)
from flyology_sim.images import Image
from flyology_sim.kernel.core import NEVER, Context, Kernel, Stopped
from flyology_sim.kernel.waiting import Signal
from flyology_sim.peers.image import run_image

SPAWN_NS = 400_000
START_UP_NS = 600_000
EXIT_NS = 1_000_000  # an agent's run-time finalizes after its last frame
FIRST_PID = 1000


class VirtualImage:
    """The inside of a virtual process."""

    __slots__ = (
        "_contexts", "authority", "capability", "control", "ended", "exit", "journal", "kernel", "number",
        "reaped_ns", "stderr",
    )  # fmt: skip

    def __init__(
        self,
        host: "VirtualHost",
        number: int,
        authority: Authority,
        control: VirtualControlLane,
        capability: VirtualCapabilityLane,
    ) -> None:
        self.kernel, self.journal = host.kernel, host.journal
        self.number, self.authority = number, authority
        self.control, self.capability = control, capability
        self.ended = Signal(host.kernel)
        self.exit: Exit | None = None
        self.reaped_ns = NEVER
        self.stderr = b""
        self._contexts: list[Context] = []

    def context(self, name: str) -> Context:
        context = self.kernel.context(f"image-{self.number}/{name}")
        self._contexts.append(context)
        return context

    def crash(self) -> NoReturn:
        self.end(Exit(signal=SIGKILL))
        raise Stopped

    async def live(self, image: Image) -> None:
        kernel = self.kernel
        await kernel.sleep_until(kernel.now_ns + latency_ns(kernel, START_UP_NS))
        code, self.stderr = await run_image(self, image)
        if image.script is None:
            await kernel.sleep_until(kernel.now_ns + latency_ns(kernel, EXIT_NS))
        self.end(Exit(code))

    def end(self, how: Exit) -> None:
        if self.exit is not None:
            return
        self.exit = how
        for context in self._contexts:
            if context.fibers:
                context.stop()
        for connection in list(self.capability.accepted):
            connection.close()
        self.journal.add(self.number, how)
        self.journal.add(self.number, Fact.Exited)
        self.control.drop()
        self.capability.drop()
        # The parent may see the lanes end before or after its reaper sees the exit, as the real one may.
        reaping_ns = latency_ns(self.kernel, WAKE_UP_NS)
        self.reaped_ns = self.kernel.now_ns + reaping_ns
        self.ended.notify(reaping_ns)


class VirtualProcess:
    """The outside of a virtual process."""

    __slots__ = ("_inside", "capability", "control", "number")

    def __init__(self, host: "VirtualHost", number: int, image: Image, authority: Authority) -> None:
        self.number = number
        self.control, control = VirtualControlLane.pair(host.kernel, host.journal, number)
        self.capability, capability = VirtualCapabilityLane.pair(host.kernel, host.journal, number)
        self._inside = VirtualImage(host, number, authority, control, capability)
        self._inside.context("agent").spawn(self._inside.live(image))

    @property
    def stderr(self) -> bytes:
        return self._inside.stderr

    def poll(self) -> Exit | None:
        inside = self._inside
        return inside.exit if inside.kernel.now_ns >= inside.reaped_ns else None

    def watch(self) -> None:
        inside = self._inside
        if inside.exit is None:
            inside.ended.watch()
        elif fiber := inside.kernel.current:
            inside.kernel.alarm(fiber, inside.reaped_ns)

    def kill(self, killer: Killer) -> None:
        self._inside.end(Exit(0, SIGKILL, killer))


class VirtualHost:
    """Use it in a `with`, which stops whatever is left running."""

    __slots__ = ("_backlog", "_spawned", "journal", "kernel")

    def __init__(self, seed: int = 0) -> None:
        self.kernel = Kernel(seed)
        self.journal = Journal(self.kernel)
        self._backlog = Backlog(self.kernel)
        self._spawned = 0

    def listen(self) -> VirtualListener:
        return VirtualListener(self._backlog, 0, set())

    async def spawn(self, image: Image, authority: Authority) -> VirtualProcess:
        await self.kernel.sleep_until(self.kernel.now_ns + latency_ns(self.kernel, SPAWN_NS))
        self._spawned = number = self._spawned + 1
        executable = image.name.encode()
        if image.missing:
            reason = "No such file or directory"
            self.journal.add(number, SpawnFailed(*authority, executable, reason.encode()), Sender.Coordinator)
            raise FileNotFoundError(ENOENT, reason)
        self.journal.add(number, Spawn(*authority, FIRST_PID + number, executable), Sender.Coordinator)
        self.journal.add(number, Fact.Spawned)
        return VirtualProcess(self, number, image, authority)

    def connect(self, service_s: float) -> None:
        client = Client(self.kernel.now_ns)
        self.journal.clients.append(client)
        self._backlog.waiting.append((client, service_s))
        self._backlog.arrival.notify()

    def __enter__(self) -> "VirtualHost":
        return self

    def __exit__(self, *_: object) -> None:
        self.kernel.close()
