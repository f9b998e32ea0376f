"""Record a whole coordinator through strace.

strace only ever attaches, even to a program that we start. As a parent it would pass fatal signals on, and
with --seccomp-bpf the program's calls would fail once strace was gone. Attached, it just lets go: when it is
told to, and when its output breaks because we were killed.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, RawIOBase
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, NamedTuple

from flyology_scapy.capture import procfs
from flyology_scapy.capture.appending import Appender
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_scapy.capture.launching import Child, Program
from flyology_scapy.capture.strace.lines import CallReader, Log
from flyology_scapy.capture.strace.running import Found, introduce, running_images
from flyology_scapy.capture.strace.syntax import CALLS
from flyology_scapy.capture.strace.tracker import Tracker
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, replacing

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

STRING_BYTES = 16_384
ATTACH_WAIT_S = 20.0
LINGER_S = 2.0  # how long images are followed after their coordinator has ended
_POLL_S = 0.1
_PR_SET_PTRACER = 0x59616D61
_USE_TAP = "`flyshark tap` records without it"

Notify = Callable[[str], None]


class Traced(NamedTuple):
    """`status` is the program's, negative for a signal; None if it was attached to, or left running."""

    records: int
    status: int | None = None
    failure: str | None = None  # why the recording ended early
    stopped_by: int = 0  # the signal that ended the recording


def trace_command(
    argv: Sequence[str],
    capture: StrPath,
    notify: Notify = lambda _: None,
    environment: Mapping[bytes, bytes] | None = None,
) -> Traced:
    """Run a coordinator and record it until it ends. It runs on whatever becomes of the recording."""
    strace_path = _find_strace()
    if capture == "-":
        raise FlysharkError("the capture cannot go to stdout, which stays the program's")
    if not (program := shutil.which(argv[0])):
        raise FlysharkError(f"{argv[0]}: no such executable")
    gate, opener = os.pipe()

    def wait_to_be_traced() -> None:
        os.close(opener)
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)  # for Yama
        if not os.read(gate, 1):
            os._exit(0)

    child = Child(Program(argv, environment), wait_to_be_traced)
    os.close(gate)
    with ExitStack() as stack, ExitStack() as signals:
        with ExitStack() as unstarted:
            unstarted.callback(child.abandon)
            with open(opener, "wb", buffering=0) as go:
                strace = unstarted.enter_context(_Strace(strace_path, [Found(child.pid)]))
                signals.enter_context(_detaching_on_signals(strace, shares_terminal=True))
                inputs = [program, *(word for word in argv[1:] if os.path.isfile(word))]
                with _new_capture(capture, inputs, stack) as appender:
                    go.write(b".")
                    if error := child.start_error():
                        raise FlysharkError(f"{argv[0]}: cannot run: {os.strerror(error)}")
            unstarted.pop_all()
        with strace, signals:
            traced = strace.record(appender, capture)
        if traced.failure:
            notify(f"{traced.failure}; the program runs on unrecorded")
        pid, status = os.waitpid(child.pid, os.WNOHANG if traced.stopped_by else 0)
    if not pid:
        notify(f"detached; process {child.pid} runs on")
    return traced._replace(status=os.waitstatus_to_exitcode(status) if pid else None)


def trace_process(pid: int, capture: StrPath, notify: Notify = lambda _: None) -> Traced:
    """Record a running coordinator and its images, until it ends or SIGINT, SIGTERM or SIGHUP comes."""
    strace_path = _find_strace()
    if not procfs.start_time_of(pid):
        raise FlysharkError(f"process {pid}: no such process")
    running = [Found(pid), *running_images(pid)]
    with ExitStack() as stack:
        strace = stack.enter_context(_Strace(strace_path, running))
        stack.enter_context(_detaching_on_signals(strace, shares_terminal=False))
        with _new_capture(capture, (), stack) as appender:
            pass
        notify(f"attached to process {pid}; Ctrl-C detaches")
        traced = strace.record(appender, capture)
    if traced.failure:
        notify(f"{traced.failure}; process {pid} runs on unrecorded")
    return traced


def _find_strace() -> str:
    if sys.platform != "linux" or not (path := shutil.which("strace")):
        raise FlysharkError(f"strace is not installed; {_USE_TAP}")
    return path


@contextmanager
def _new_capture(path: StrPath, inputs: Sequence[str], stack: ExitStack) -> Iterator[Appender]:
    """An empty capture, which takes the place of an earlier file only if the body succeeds."""
    with replacing(path, inputs) as file:
        file.write(FILE_HEADER)
        file.flush()
        stack.callback(os.close, fd := os.dup(file.fileno()))
        yield Appender(fd, len(FILE_HEADER))


@contextmanager
def _detaching_on_signals(strace: "_Strace", shares_terminal: bool) -> Iterator[None]:
    spared = False

    def detach(number: int, _: object) -> None:
        nonlocal spared
        if number == signal.SIGINT and shares_terminal and not spared and _in_foreground():
            spared = True  # the program got this Ctrl-C too, and how it ends is worth recording
        else:
            strace.detach(number)

    handlers: dict[int, Callable[[int, object], None] | int] = dict.fromkeys(
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP), detach
    )
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # nohup
        del handlers[signal.SIGHUP]
    if not shares_terminal:
        handlers[signal.SIGTSTP] = signal.SIG_IGN  # a reader that is suspended would hold up the coordinator
    with ExitStack() as restore:
        with suppress(ValueError):  # only the main thread may handle signals
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class _Strace(RawIOBase):
    """strace, attached to the first of `running` at least, as a stream of its output. Closing detaches it."""

    def __init__(self, path: str, running: list[Found]) -> None:
        self._pid = running[0].pid
        self._stopped_by = 0
        self._detaching = False
        self._linger_until: float | None = None
        self._tracker = Tracker(set())
        self._errors = TemporaryFile()  # noqa: SIM115
        calls = ",".join(sorted(f"?{name.decode()}" for name in CALLS))
        flags = [
            "-f",
            "-q",
            "-I2",
            "-ttt",
            "-yy",
            f"-s{STRING_BYTES}",
            f"-etrace={calls}",
            "-o/proc/self/fd/1",
        ]
        began_ns = time.time_ns()
        self._process = subprocess.Popen(
            [path, *flags, *(f"-p{each.pid}" for each in running)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self._process.stdout
        self._output = self._process.stdout
        try:
            self._await_attach()
        except BaseException:
            self.close()
            raise
        introduce(running, self._tracker, began_ns)

    def _await_attach(self) -> None:
        deadline = time.monotonic() + ATTACH_WAIT_S
        attached = b"\nTracerPid:\t%d\n" % self._process.pid
        while attached not in procfs.read(self._pid, "status"):
            refused = f"{self._pid}): " in self._complaints()  # it goes on if it can attach to an image
            if refused or self._process.poll() is not None or time.monotonic() > deadline:
                cause = self._complaints().partition("\n")[0] or "it gave no reason"
                raise FlysharkError(f"strace cannot trace process {self._pid} ({cause}); {_USE_TAP}")
            time.sleep(0.002)

    def _complaints(self) -> str:
        return os.pread(self._errors.fileno(), 4096, 0).decode(errors="replace").strip()

    def detach(self, stopped_by: int = 0) -> None:
        self._stopped_by = self._stopped_by or stopped_by
        self._detaching = True
        self._process.terminate()

    def record(self, appender: Appender, capture: StrPath) -> Traced:
        log = Log(0, "strace's output", lambda: BufferedReader(self))
        count = 0
        try:
            for record in self._tracker.records(CallReader(log, self._tracker.shown).calls(log.chunks())):
                appender.append(packet_block(record))
                count += 1
        except OSError as error:
            return Traced(count, failure=f"{os.fspath(capture)}: cannot write: {error.strerror}")
        finally:
            self.close()
        if not self._detaching and (status := self._process.returncode):
            return Traced(count, failure=f"strace ended early, with status {status}")
        return Traced(count, stopped_by=self._stopped_by)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while True:
            self._detach_if_left_alone()
            if select.select([self._output], [], [], _POLL_S)[0]:
                return os.readv(self._output.fileno(), [buffer])

    def _detach_if_left_alone(self) -> None:
        if self._pid in self._tracker.processes.by_thread or not self._tracker.channels.coordinators_ended:
            self._linger_until = None
        elif self._linger_until is None:
            self._linger_until = time.monotonic() + LINGER_S
        elif time.monotonic() > self._linger_until and not self._detaching:
            self.detach()

    def close(self) -> None:
        if not self.closed and hasattr(self, "_output"):  # finalizing calls this, even after a failed start
            super().close()
            finished = select.select([self._output], [], [], 0)[0] and not os.read(self._output.fileno(), 1)
            self._output.close()
            if not finished:
                self.detach()
            self._process.wait()
            self._errors.close()
