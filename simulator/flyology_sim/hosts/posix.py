"""The posix host: the coordinator's world on a real clock, with real processes and sockets."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from errno import ENOENT
from typing import BinaryIO, NamedTuple, Self

from flyology_scapy.capture.events import Spawn, SpawnFailed
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import Sender
from flyology_sim.hosts.journal import Fact, Journal
from flyology_sim.hosts.posix_clients import Clients
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_process import PosixProcess, cannot_run
from flyology_sim.hosts.posix_server import PosixListener
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.images import Image, ScriptStep
from flyology_sim.peers.script import PATIENCE_S, Reaction, drive_agent


class PosixHost:
    """Every image is the command `argv`, whose first word is an exact path (see `resolve_command`).

    Use it in a `with`: leaving that, by Ctrl-C or SIGTERM too, leaves no child and no descriptor. Run work
    with `host.clock.run`. Hosts that are given one `clock` share a kernel, and so work side by side.
    """

    def __init__(self, argv: Sequence[str], clock: RealClock | None = None) -> None:
        self.argv = list(argv)
        self.clock = clock or RealClock()
        self.kernel = self.clock.kernel
        self.journal = Journal(self.kernel)
        self.clients = Clients(self.clock, self.journal)
        self.processes: list[PosixProcess] = []
        self._spawned = 0
        self._owned = ExitStack()
        if clock is None:
            self._owned.callback(self.kernel.close)

    def listen(self) -> PosixListener:
        """A new listener on a loopback port, to which later clients connect."""
        with interrupts.held():
            listener = self.clients.listen()
            self._owned.callback(listener.close)
        return listener

    async def spawn(self, image: Image, authority: Authority) -> PosixProcess:
        self._spawned = number = self._spawned + 1
        executable = os.fsencode(image.name if image.missing else self.argv[0])
        try:
            if image.missing:
                raise FileNotFoundError(ENOENT, os.strerror(ENOENT))
            with interrupts.held():
                self.processes.append(process := self._start(number, image, authority))
        except OSError as error:
            reason = (error.strerror or "").encode()
            self.journal.add(number, SpawnFailed(*authority, executable, reason), Sender.Coordinator)
            if image.missing:
                raise
            raise cannot_run(self.argv[0], error) from error
        self.clock.tick()
        self.journal.add(number, Spawn(*authority, process.pid, executable), Sender.Coordinator)
        self.journal.add(number, Fact.Spawned)
        return process

    def _start(self, number: int, image: Image, authority: Authority) -> PosixProcess:
        return PosixProcess(self.clock, self.journal, number, [*self.argv, *authority.arguments()])

    def connect(self, service_s: float) -> None:
        self.clients.connect(service_s)

    def __enter__(self) -> Self:
        self._unwinding = interrupts.unwinding()
        self._unwinding.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with interrupts.held(), self._owned:
                self.clients.stop()
                for process in self.processes:
                    self._owned.callback(process.release)
        finally:
            self._unwinding.__exit__(None, None, None)


def records_of(journal: Journal) -> Iterator[Record]:
    """A real host's journal as a capture's records, under an origin of their own."""
    identity = b"%d %d" % (os.getpid(), journal.entries[0][0] if journal.entries else 0)
    return journal.records(origin_id(Recorder.Model, identity))


def write_journal(file: BinaryIO, journal: Journal) -> None:
    """As a capture. It needs no NumPy, whose import would outlast a short run."""
    file.write(FILE_HEADER)
    file.writelines(map(packet_block, records_of(journal)))


class Driven(NamedTuple):
    reaction: Reaction
    journal: Journal


def drive_process(
    argv: Sequence[str],
    steps: Iterable[ScriptStep],
    authority: Authority,
    patience_s: float = PATIENCE_S,
    linger_s: float = PATIENCE_S,
) -> Driven:
    """What a real agent does when a coordinator plays these steps: `simulate_agent` for a process."""
    with PosixHost(argv) as host:
        reaction = host.clock.run(drive_agent(host, Image(), authority, steps, patience_s, linger_s))
    return Driven(reaction, host.journal)
