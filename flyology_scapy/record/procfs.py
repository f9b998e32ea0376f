"""What Linux's /proc says of a process. Elsewhere, or once the process is gone, it says nothing."""

import os

_PARENT, _FLAGS, _START_TIME, _IGNORED_SIGNALS = 1, 6, 19, 30  # counted from the field after the name
_EXITING_FLAG = 0x4


def read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _field(stat: bytes, index: int) -> int:
    fields = stat.rpartition(b") ")[2].split()
    return int(fields[index]) if fields else 0


def parent_of(pid: int) -> int:
    return _field(read(pid, "stat"), _PARENT)


def start_time_of(pid: int) -> int:
    return _field(read(pid, "stat"), _START_TIME)


def is_exiting(pid: int) -> bool:
    """True from before an ending process closes its descriptors, which is before its parent is told."""
    return bool(_field(read(pid, "stat"), _FLAGS) & _EXITING_FLAG)


def is_ignored(stat: bytes, signal: int) -> bool:
    return bool(_field(stat, _IGNORED_SIGNALS) >> (signal - 1) & 1)


def numbered(folder: str = "") -> list[int]:
    """The processes, or with `PID/task` a process's threads."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{folder}") if name.isdigit()]
    except OSError:
        return []


def socket_inode(pid: int, fd: int) -> int:
    """0 if the descriptor is no socket."""
    try:
        kind, _, inode = os.readlink(f"/proc/{pid}/fd/{fd}").partition(":")
    except OSError:
        return 0
    return int(inode.strip("[]")) if kind == "socket" else 0


def starved_ns(pid: int) -> int:
    """The longest that a thread of the process, or of a descendant, has waited for a processor in all."""
    waits = [0]
    for thread in numbered(f"{pid}/task"):
        waits += map(int, read(pid, f"task/{thread}/schedstat").split()[1:2])
        waits += (starved_ns(int(child)) for child in read(pid, f"task/{thread}/children").split())
    return max(waits)


def parse_environment(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def initial_environment() -> dict[bytes, bytes]:
    """As this process was given it: in the C locale, Python adds LC_CTYPE."""
    known = os.path.exists("/proc/self/environ")
    return parse_environment(read("self", "environ")) if known else dict(os.environb)
