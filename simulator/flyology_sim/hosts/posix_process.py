"""An image as a child process, started as the real coordinator starts it."""

import fcntl
import os
import shutil
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from flyology_scapy.capture.events import Exit, Killer
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD, Sender
from flyology_scapy.record import procfs
from flyology_scapy.record.launching import IGNORED_BY_PYTHON
from flyology_sim.hosts.journal import Fact, Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.hosts.posix_sockets import PosixCapabilityLane, PosixControlLane
from flyology_sim.kernel.waiting import Signal

MOST_STRETCH = 15  # how many times its patience a starved image may be given

OUTPUT_BYTES = 16 << 10  # the end of an image's stdout and stderr is kept
EXIT_POLL_S = 0.002  # where the system, or this build of Python, has no descriptor for a process
EXTRA_FD = CAPABILITY_FD + 1
_PIPE_BYTES = 1 << 16


def resolve_command(argv: Sequence[str | os.PathLike[str]]) -> list[str]:
    """A user's command with the exact path that a coordinator needs. A bare name is looked up on PATH."""
    if isinstance(argv, str) or not argv:
        raise FlysharkError("give the agent's command as a list of arguments")
    name, *arguments = (os.fspath(word) for word in argv)
    if path := shutil.which(name):
        return [os.path.join(os.getcwd(), path), *arguments]
    if os.sep not in name:
        hint = f"; for the file here, write ./{name}" if os.path.isfile(name) else ""
        raise FlysharkError(f"{name}: cannot run: not found on PATH{hint}")
    cause = "not an executable file" if os.path.exists(name) else "no such file"
    raise FlysharkError(f"{name}: cannot run: {cause}")


def cannot_run(path: str, error: OSError) -> FlysharkError:
    missing = isinstance(error, FileNotFoundError) and os.path.exists(path)
    return FlysharkError(f"{path}: cannot run: {'its interpreter is missing' if missing else error.strerror}")


class PosixProcess:
    """`stderr` has the end of both stdout and stderr. An `extra` descriptor becomes the image's EXTRA_FD."""

    def __init__(
        self, clock: RealClock, journal: Journal, number: int, argv: Sequence[str], extra: int | None = None
    ) -> None:
        self._clock, self._journal, self.number = clock, journal, number
        self._ended = Signal(clock.kernel)
        self._exit: Exit | None = None
        self._killer = Killer.Other
        self._pidfd = -1
        self.stderr = b""
        self.before_exit: Callable[[], None] = lambda: None  # its last chance to write in the journal
        with ExitStack() as theirs, ExitStack() as ours:
            control, far_control = _lane(ours, theirs)
            capability, far_capability = _lane(ours, theirs)
            self._output, sink = os.pipe()
            ours.callback(os.close, self._output)
            theirs.callback(os.close, sink)
            places = {1: sink, 2: sink, CONTROL_FD: far_control, CAPABILITY_FD: far_capability}
            self.pid = _spawn(argv, places if extra is None else places | {EXTRA_FD: extra}, theirs)
            ours.pop_all()
        self.control = PosixControlLane(clock, control, journal, number, Sender.Coordinator)
        self.capability = PosixCapabilityLane(clock, capability, journal, number, Sender.Coordinator)
        os.set_blocking(self._output, False)
        clock.attend(self._output, self._read_output)
        try:
            self._pidfd = os.pidfd_open(self.pid)
            clock.attend(self._pidfd, self.poll)
        except (AttributeError, OSError):
            clock.kernel.context("reaper").spawn(self._poll_until_exit())

    async def _poll_until_exit(self) -> None:
        while not self.poll():
            await self._clock.kernel.sleep(EXIT_POLL_S)

    def poll(self) -> Exit | None:
        return self._exit or self._reap(os.WNOHANG)

    def watch(self) -> None:
        self._ended.watch()

    def kill(self, killer: Killer) -> None:
        if not (self._exit or self._reap(os.WNOHANG)):
            self._killer = killer
            self._kill_group()
            os.kill(self.pid, signal.SIGKILL)  # it may have left its group

    def release(self) -> None:
        """End it, and free all that it held."""
        self.kill(Killer.Coordinator)
        if self._exit is None:
            self._reap(0)
        self.control.drop()
        self.capability.close()

    def starved_ns(self) -> int:
        """How long the image has been kept waiting for a processor. Only Linux tells."""
        return 0 if self._exit else procfs.starved_ns(self.pid)

    def stretched_ns(self, patience_ns: int, starved_before_ns: int) -> int:
        """A wait, made longer by the time for which the image has been starved since it began."""
        return min(patience_ns + max(0, self.starved_ns() - starved_before_ns), patience_ns * MOST_STRETCH)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _reap(self, options: int) -> Exit | None:
        with interrupts.held():
            pid, status = os.waitpid(self.pid, options)
            if not pid:
                return None
            self._kill_group()  # as the real coordinator does, even after a clean exit
            code = os.waitstatus_to_exitcode(status)
            killer = self._killer if code == -signal.SIGKILL else Killer.Other
            self._exit = how = Exit(code) if code >= 0 else Exit(0, -code, killer)
            self._read_output()
            for fd in (self._output, self._pidfd):
                self._clock.forget(fd)
                if fd >= 0:
                    os.close(fd)
            self.before_exit()
            self.control.pull()
            self._journal.add(self.number, how)
            self._journal.add(self.number, Fact.Exited)
            self._ended.notify()
            return how

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, _PIPE_BYTES)
            self.stderr = (self.stderr + data)[-OUTPUT_BYTES:]
            if not data:
                self._clock.forget(self._output)


def _lane(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, int]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far).fileno()


def _spawn(argv: Sequence[str], places: dict[int, int], theirs: ExitStack) -> int:
    actions: list[tuple[int | str, ...]] = []
    for place, fd in places.items():
        if fd <= EXTRA_FD:  # an earlier action could overwrite it
            fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, EXTRA_FD + 1)
            theirs.callback(os.close, fd)
        actions.append((os.POSIX_SPAWN_DUP2, fd, place))
    actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    return os.posix_spawn(
        argv[0], list(argv), os.environb, file_actions=actions, setpgroup=0, setsigdef=IGNORED_BY_PYTHON
    )
