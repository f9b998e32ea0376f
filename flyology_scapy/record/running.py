"""The processes that are there before strace attaches, of whose birth its log can say nothing."""

from collections import defaultdict
from typing import NamedTuple

from flyology_scapy.capture.strace.model import Process, Socket
from flyology_scapy.capture.strace.syntax import Inodes
from flyology_scapy.capture.strace.tracker import Tracker
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD
from flyology_scapy.record import procfs
from flyology_scapy.record.socket_peers import peer_inode


class Found(NamedTuple):
    pid: int
    parent: int = 0
    authority: Authority | None = None
    is_traced: bool = True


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


def missed_images(running: list[Found]) -> list[Found]:
    """Those started after `running` was listed and before strace attached. It follows any later ones."""
    listed = {each.pid for each in running}
    return [
        each._replace(is_traced=False)
        for each in running_images(running[0].pid)
        if each.pid not in listed and b"\nTracerPid:\t0\n" in procfs.read(each.pid, "status")
    ]


def introduce(running: list[Found], tracker: Tracker, time_ns: int) -> None:
    """Call this once strace has attached. `time_ns` is no later than its first line."""
    tracker.channels.call.time_ns = time_ns
    known: dict[int, Process] = {}
    lanes: dict[int, Socket] = {}
    for pid, parent, authority, is_traced in running:
        if authority and not (parent in known and _authority_of(pid)):
            continue  # it has ended meanwhile, and the log may never say so
        threads = {pid, *procfs.numbered(f"{pid}/task")}
        process = known[pid] = Process(pid, time_ns, True, is_traced, known.get(parent), threads=threads)
        for fd in (CONTROL_FD, CAPABILITY_FD) if authority else ():
            if not (inode := procfs.socket_inode(pid, fd)):
                continue
            if inode not in lanes:
                # An agent behind a tap has lanes of its own, which only repeat the image's.
                lanes[inode] = Socket(foreign=parent != running[0].pid)
                # Once the image is dead, -yy no longer shows whose peer the coordinator's end was.
                tracker.descriptors.identify(lanes[inode], Inodes(inode, peer_inode(inode)))
            process.sockets[fd] = lanes[inode]
        tracker.processes.found_running(process, authority)
