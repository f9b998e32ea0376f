"""A running strace, as a stream of records.

strace only ever attaches, even to a program that we start. As a parent it would pass fatal signals on, and
with --seccomp-bpf the program's calls would fail once strace was gone. Attached, it just lets go: when it is
told to, and when its output breaks because we were killed.
"""

import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from io import BufferedReader, RawIOBase
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from flyology_scapy.capture.records import Record
from flyology_scapy.capture.strace.lines import CallReader, Log
from flyology_scapy.capture.strace.syntax import CALLS
from flyology_scapy.capture.strace.tracker import Tracker
from flyology_scapy.errors import FlysharkError
from flyology_scapy.record import procfs
from flyology_scapy.record.running import Found, introduce, missed_images

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

STRING_BYTES = 16_384
ATTACH_WAIT_S = 20.0
LINGER_S = 2.0  # how long images are followed after their coordinator has ended
_POLL_S = 0.1
_USE_TAP = "`flyshark tap` records without it"


def find_strace() -> str:
    if sys.platform != "linux" or not (path := shutil.which("strace")):
        raise FlysharkError(f"strace is not installed; {_USE_TAP}")
    return path


class Strace(RawIOBase):
    """strace, attached to the first of `running` at least, as a stream of its output. Closing detaches it."""

    def __init__(self, path: str, running: list[Found]) -> None:
        self._pid = running[0].pid
        self.stopped_by = 0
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
        introduce(running + missed_images(running), self._tracker, began_ns)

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
        self.stopped_by = self.stopped_by or stopped_by
        self._detaching = True
        self._process.terminate()

    def records(self) -> Iterator[Record]:
        log = Log(0, "strace's output", lambda: BufferedReader(self))
        return self._tracker.records(CallReader(log, self._tracker.shown).calls(log.chunks()))

    @property
    def early_status(self) -> int:
        """Once closed: strace's status if it ended unasked, else 0."""
        return 0 if self._detaching else self._process.returncode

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
