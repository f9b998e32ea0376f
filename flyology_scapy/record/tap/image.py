"""The tap's life as an image: start the agent, relay until it ends, and end as it did."""

import errno
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from flyology_scapy.capture.events import Exit, Killer, Spawn, SpawnFailed
from flyology_scapy.capture.records import Recorder, origin_id
from flyology_scapy.protocol.faults import FaultyWire, WireFault
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.record import procfs
from flyology_scapy.record.launching import EXIT_CANNOT_RUN, IGNORED_BY_PYTHON, Child, Program
from flyology_scapy.record.sockets import LANE_FDS, has_lanes
from flyology_scapy.record.tap.recording import Recording, close_all_but, report
from flyology_scapy.record.tap.relay import Lane

_STDERR = 2
# Left alone: those that cannot be caught, and those that the tap's own doings would raise.
_NOT_FORWARDED = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU, *IGNORED_BY_PYTHON),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}


def run_tap(capture: str, agent: Program, faults: Sequence[WireFault] = ()) -> NoReturn:
    """Take over this process, which a coordinator started as an image, and append to `capture`."""
    if not has_lanes():
        report("descriptors 3 and 4 are not a coordinator's lanes; running the agent unrecorded")
        try:
            agent.execute()
        except OSError as error:
            _cannot_run(agent, error.errno or 0)
    _Tap(os.path.abspath(capture), agent, faults).run()


def _cannot_run(agent: Program, error: int) -> NoReturn:
    report(f"{agent.argv[0]}: cannot run: {os.strerror(error)}")
    os._exit(EXIT_CANNOT_RUN)


def _channel(control: socket.socket) -> int:
    # The maker of the lane is the coordinator even where a script stands between it and the tap.
    pid = os.getppid()
    if sys.platform == "linux":
        pid = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    return origin_id(Recorder.Tap, b"%d %d" % (pid, procfs.start_time_of(pid))) | os.getpid()


class _Tap:
    def __init__(self, capture: str, agent: Program, faults: Sequence[WireFault]) -> None:
        # Signals wait until there is an agent to forward them to. The watcher keeps them blocked.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._status: int | None = None
        outer = [socket.socket(fileno=fd) for fd in LANE_FDS]
        executable = os.fsencode(agent.argv[0])
        try:
            authority = Authority.from_arguments(agent.argv[1:])
        except ValueError:
            authority = None  # for the agent to refuse
        spawn = Spawn(*authority, os.getpid(), executable) if authority else None
        self._recording = recording = Recording(capture, _channel(outer[0]), spawn)
        inner, self._agent_ends = zip(socket.socketpair(), socket.socketpair(), strict=True)
        child = Child(agent, self._prepare_agent)
        self._pid = child.pid
        if error := child.start_error():
            reason = errno.errorcode.get(error, "").encode()
            recording.spawn_failed(SpawnFailed(*authority, executable, reason) if authority else None)
            recording.finish()
            _cannot_run(agent, error)
        recording.spawned()
        for end in self._agent_ends:
            end.close()
        close_all_but([_STDERR, *recording.descriptors, *(end.fileno() for end in (*outer, *inner))])
        self._lanes = (
            Lane(
                outer[0], inner[0], recording, self._is_ending, True, FaultyWire(faults) if faults else None
            ),
            Lane(outer[1], inner[1], recording, self._is_ending, False),
        )

    def _prepare_agent(self) -> None:
        self._recording.agent_is(os.getpid())
        for end, fd in zip(self._agent_ends, LANE_FDS, strict=True):
            os.set_blocking(end.fileno(), os.get_blocking(fd))
            os.dup2(end.fileno(), fd)
        signal.signal(signal.SIGCHLD, self._on_child)
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _is_ending(self) -> bool:
        return self._status is not None or procfs.is_exiting(self._pid) or self._reap()

    def _reap(self) -> bool:
        if self._status is None and (waited := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = status = os.waitstatus_to_exitcode(waited[1])
            # The coordinator's SIGKILL takes the whole group, so one that the tap outlives is another's.
            self._recording.agent_ended(Exit(status) if status >= 0 else Exit(0, -status, Killer.Other))
        return self._status is not None

    def run(self) -> NoReturn:
        signals = _catch_signals()
        while not (self._status is not None and all([lane.drain_agent() for lane in self._lanes])):  # noqa: C419
            ready = self._wait(signals)
            for lane in self._lanes:
                lane.step(ready)
            self._lanes[0].look_for_read()
            if signals in ready and not self._forward(os.read(signals, 256)):
                break
        self._lanes[0].look_for_read()
        self._recording.finish()
        _end_with(self._status or 0)

    def _wait(self, signals: int) -> dict[int, int]:
        events = {signals: select.POLLIN}
        for lane in self._lanes:
            lane.watch(events)
        poller = select.poll()
        for fd, wanted in events.items():
            poller.register(fd, wanted)
        due = self._lanes[0].due
        return dict(poller.poll(max(due - time.monotonic(), 0) * 1000 if due else None))

    def _forward(self, signals: bytes) -> bool:
        """False if a signal came for an agent that has ended: nothing else should keep the tap then."""
        for number in signals:
            if number == signal.SIGCHLD:
                self._reap()
            elif self._status is None:
                with suppress(OSError):
                    os.kill(self._pid, number)
            elif number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                return False
        return True


def _catch_signals() -> int:
    """A descriptor from which the number of each signal can be read."""
    numbers, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in signal.valid_signals() - _NOT_FORWARDED:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return numbers


def _end_with(status: int) -> NoReturn:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the tap's core would replace the agent's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)
