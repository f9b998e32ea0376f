"""The processes that are there before strace attaches, of whose birth its log can say nothing."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from flyology_scapy.capture import procfs
from flyology_scapy.capture.strace.model import Process, Socket
from flyology_scapy.capture.strace.processes import Processes
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD


class Found(NamedTuple):
    pid: int
    parent: int = 0
    authority: Authority | None = None


def _authority_of(pid: int) -> Authority | None:
    try:
        return Authority.from_arguments(procfs.read(pid, "cmdline").decode("latin-1").split("\0"))
    except ValueError:
        return None


def running_images(coordinator: int) -> list[Found]:
    """The coordinator's images, oldest first, then their descendants that were given the authority too."""
    children = defaultdict(list)
    for pid in procfs.numbered():
        children[procfs.parent_of(pid)].append(pid)
    found = [Found(coordinator)]
    for parent in found:
        for pid in sorted(children[parent.pid], key=procfs.start_time_of):
            if authority := _authority_of(pid):
                found.append(Found(pid, parent.pid, authority))
    return found[1:]


def introduce(running: list[Found], processes: Processes) -> None:
    known: dict[int, Process] = {}
    lanes: dict[str, Socket] = {}
    for pid, parent, authority in running:
        threads = {pid, *procfs.numbered(f"{pid}/task")}
        process = known[pid] = Process(pid, time.time_ns(), True, True, known.get(parent), threads=threads)
        for fd in (CONTROL_FD, CAPABILITY_FD) if authority else ():
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:"):
                    # An agent behind a tap has lanes of its own, which only repeat the image's.
                    inner = parent != running[0].pid
                    process.sockets[fd] = lanes.setdefault(target, Socket(foreign=inner))
        processes.found_running(process, authority)
