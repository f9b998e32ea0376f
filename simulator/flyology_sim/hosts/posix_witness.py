"""How our own agent tells `run` what no wire shows: a line for each fact, task event and fault that fired."""

import os
from contextlib import suppress

from flyology_scapy.capture.events import Task, decode_event, encode_event
from flyology_scapy.protocol.wire import Sender
from flyology_sim.hosts.journal import Fact, Fired, Item, Journal
from flyology_sim.images import Image
from flyology_sim.kernel.core import Kernel


class Witness(Journal):
    """The journal inside the image. It keeps nothing."""

    def __init__(self, kernel: Kernel, image: Image, fd: int) -> None:
        super().__init__(kernel)
        self._faults, self._fd = image.faults, fd
        self._tell("started", "")

    def add(self, image: int, item: Item, sender: Sender = Sender.Agent) -> None:
        if isinstance(item, Fact):
            self._tell("fact", item.name)
        elif isinstance(item, Fired):
            self._tell("fired", self._faults.index(item.fault))
        elif isinstance(item, Task):
            self._tell("task", encode_event(item).hex())

    def _tell(self, what: str, value: object) -> None:
        with suppress(OSError):
            os.write(self._fd, f"{what} {value}\n".encode())


def testimony(line: bytes, image: Image) -> Item | None:
    """The journal item that a witness's line stands for."""
    with suppress(LookupError, ValueError):
        what, value = line.decode().split()
        match what:
            case "fact":
                return Fact[value]
            case "fired":
                return Fired(image.faults[int(value)])
            case "task":
                return decode_event(bytes.fromhex(value))
    return None
