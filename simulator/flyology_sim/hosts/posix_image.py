"""The world inside a real image: this process, which a coordinator started with its lanes."""

import os
import socket
from typing import NoReturn

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD, Sender
from flyology_scapy.record.sockets import has_lanes
from flyology_sim.hosts.interface import SIGKILL
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_sockets import PosixCapabilityLane, PosixControlLane
from flyology_sim.kernel.core import Context


class PosixImageHost:
    """Takes over descriptors 3 and 4. Its journal has both directions."""

    def __init__(self, authority: Authority) -> None:
        if not has_lanes():
            raise FlysharkError(
                "descriptors 3 and 4 are not a coordinator's lanes: have a coordinator start this command"
            )
        self.clock = clock = RealClock()
        self.kernel, self.authority, self.number = clock.kernel, authority, authority.candidate
        self.journal = Journal(clock.kernel)
        place = self.journal, self.number, Sender.Agent
        self.control = PosixControlLane(clock, socket.socket(fileno=CONTROL_FD), *place)
        self.capability = PosixCapabilityLane(clock, socket.socket(fileno=CAPABILITY_FD), *place)

    def context(self, name: str) -> Context:
        return self.kernel.context(name)

    def crash(self) -> NoReturn:
        os.kill(os.getpid(), SIGKILL)
        raise SystemExit(1)
