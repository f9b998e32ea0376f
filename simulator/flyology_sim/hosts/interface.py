"""All that the peers ask of the world. The virtual host and the posix host each supply it.

Nothing here blocks. `watch()` asks to wake the running fiber once, when the thing may have changed; the
caller then parks, and looks again. Failures are OSError.
"""

from typing import NamedTuple, NoReturn, Protocol

from flyology_scapy.capture.events import Carried, Exit, Killer
from flyology_scapy.protocol.frame import Authority
from flyology_sim.hosts.journal import Journal
from flyology_sim.images import Image
from flyology_sim.kernel.core import Context, Kernel

SIGKILL = 9


class Connection(Protocol):
    async def serve(self) -> None:
        """Answer the client's request, and close."""

    def close(self) -> None:
        """Drop the client, unless it was served."""


class Listener(Protocol):
    """One process's handle on the shared listening socket."""

    def accept(self) -> Connection | None: ...
    def watch(self) -> None: ...
    def close(self) -> None: ...


class Lane(Protocol):
    def watch(self) -> None: ...
    def shutdown_write(self) -> None: ...
    def close(self) -> None: ...


class ControlLane(Lane, Protocol):
    def write(self, data: bytes) -> None: ...

    def read(self, size: int) -> bytes | None:
        """At most `size` bytes; empty at EOF; None if nothing has come."""

    def readable(self) -> bool:
        """Would `read` give anything but None?"""


class Handoff(NamedTuple):
    """One byte of the capability lane (none at EOF), and the descriptors that came with it."""

    marker: bytes
    carried: tuple[Carried, ...] = ()
    listener: Listener | None = None


class CapabilityLane(Lane, Protocol):
    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        """Pass `listener` for Carried.Listener, and a descriptor made for the purpose for other kinds."""

    def receive(self) -> Handoff | None: ...


class Process(Protocol):
    """An image, as its parent holds it. `watch` is for its exit."""

    @property
    def number(self) -> int: ...
    @property
    def control(self) -> ControlLane: ...
    @property
    def capability(self) -> CapabilityLane: ...
    @property
    def stderr(self) -> bytes: ...

    def poll(self) -> Exit | None:
        """How it ended, once it has been reaped."""

    def watch(self) -> None: ...

    def kill(self, killer: Killer) -> None:
        """SIGKILL to its process group. Harmless once it has ended."""


class Host(Protocol):
    """The coordinator's world. It writes spawns, bytes, descriptors, closes and exits in the journal."""

    @property
    def kernel(self) -> Kernel: ...
    @property
    def journal(self) -> Journal: ...

    def listen(self) -> Listener: ...

    async def spawn(self, image: Image, authority: Authority) -> Process: ...

    def connect(self, service_s: float) -> None:
        """Start a client of the listener, and keep its fate in `journal.clients`."""


class ImageHost(Protocol):
    """The world inside one image."""

    @property
    def kernel(self) -> Kernel: ...
    @property
    def journal(self) -> Journal: ...
    @property
    def number(self) -> int: ...
    @property
    def authority(self) -> Authority: ...
    @property
    def control(self) -> ControlLane: ...
    @property
    def capability(self) -> CapabilityLane: ...

    def context(self, name: str) -> Context:
        """A context that ends with the image."""

    def crash(self) -> NoReturn:
        """Die by SIGKILL."""
