"""How strace spells things: line prefixes, strings, descriptors, process ids and exit statuses."""

import re
from codecs import unicode_escape_decode
from functools import lru_cache
from typing import NamedTuple

from flyology_scapy.capture.events import Exit

SENDS = frozenset(b"write writev send sendto sendmsg sendmmsg".split())
RECEIVES = frozenset(b"read readv recv recvfrom recvmsg recvmmsg".split())
FILE_OR_SOCKET = frozenset(b"write writev read readv".split())
_VECTORED = frozenset(name for name in SENDS | RECEIVES if name.endswith((b"v", b"msg")))
_OF_MANY_MESSAGES = frozenset({b"sendmmsg", b"recvmmsg"})
FORKS = frozenset(b"clone clone3 fork vfork".split())
EXECS = frozenset(b"execve execveat".split())
WAITS = frozenset(b"wait4 waitid waitpid".split())
KILLS = frozenset(b"kill tkill tgkill".split())
DUPS = frozenset(b"dup dup2 dup3 fcntl fcntl64".split())
OTHERS = frozenset(b"socket socketpair listen close close_range shutdown exit exit_group".split())
CALLS = SENDS | RECEIVES | FORKS | EXECS | WAITS | KILLS | DUPS | OTHERS

# Two lines that are no calls, under names of their own.
ENDED = b"+++"
CHILD_SIGNAL = b"SIGCHLD"

SIGKILL = 9
# Linux's numbers, whatever system reads the log.
_SIGNAL_NAMES = (
    b"HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN "
    b"TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS RTMIN"
).split() + [b"RT_%d" % number for number in range(1, 33)]
_SIGNALS = {name: number for number, name in enumerate(_SIGNAL_NAMES, 1)}

# The process id (-f, -Y), the time (-t, -r, both), then the call's number and address (-n, -i).
PREFIX = (
    rb"(?:(?:\[pid +)?+(\d{1,7}+)(?:<[^>\n]{0,64}>)?+\]?+ )?+ *+"
    rb"(?:((?:\d\d:\d\d:\d\d|\d{1,10}+)(?:\.\d{1,9}+)?+) )?+"
    rb"(?:\(\+ *[\d.]+\) )?+(?:\[[ \w?]++\] )*+"
)
ANY_LINE = re.compile(
    rb"(?:^(?!\r)|(?<=\r))" + PREFIX + rb"(?=[a-z_0-9]+\(|<\.\.\. \w+ resumed>|\+\+\+ [a-z]|--- SIG)",
    re.MULTILINE,
)

_STRING = rb'"([^"]*+(?<!\\)|(?:[^"\\]++|\\.)*+)"(\.\.\.)?'
STRING = re.compile(_STRING)
FIRST_STRING = re.compile(rb'[^"]*+' + _STRING)
_VECTOR_PART = re.compile(rb"iov_base=" + _STRING)
_DUMP_ROW = re.compile(rb"\n \| [0-9a-f]{5,}  ([0-9a-f ]{48})")
# What -y says ends at the first > that is not the head of an arrow.
DESCRIPTOR = re.compile(rb"(\d{1,9}+)(?:<([^<>]++(?:>[\w\[][^<>]*+)*+(?:<[a-z]+ \d+:\d+>)?+)>(?![\w\[]))?+")
_RIGHTS = re.compile(rb"cmsg_type=SCM_RIGHTS, cmsg_data=\[((?:(?!cmsg_type=).)*?)\]\}")
_PID = re.compile(rb"(-?\d{1,9})(?:<[^>]*>)?(?: /\* (-?\d{1,9}) in strace's PID NS)?")
_ENDING = re.compile(
    rb"(?:^exited with |CLD_EXITED, .{0,200}?si_status=|WEXITSTATUS\(s\) == )(\d{1,3})"
    rb"|(?:^killed by |CLD_(?:KILLED|DUMPED), .{0,200}?si_status=|WTERMSIG\(s\) == )SIG(\w+)"
)
_INODE = re.compile(rb"(?:socket|UNIX|UNIX-STREAM):\[(\d{1,20})(?:->(\d{1,20}))?")


class Call:
    """One system call, its two halves joined. `result` is None where the call never returned.

    `note` is what follows the result, dump rows included. `line` is set only if a string was cut short.
    """

    __slots__ = ("args", "file", "line", "name", "note", "open", "pid", "result", "time_ns")

    def __init__(self, time_ns: int, pid: int, name: bytes, args: bytes, file: int) -> None:
        self.time_ns = time_ns
        self.pid = pid
        self.name = name
        self.args = args
        self.file = file
        self.result: int | None = None
        self.note = b""
        self.line = 0
        self.open = False


class Inodes(NamedTuple):
    own: int
    peer: int  # 0 without -yy


def unescape(text: bytes) -> bytes:
    return unicode_escape_decode(text, "replace")[0].encode("latin-1", "replace")


def data_of(call: Call, start: int, length: int) -> bytes:
    """The `length` bytes that a call moved, or as many of the first as the log holds."""
    if call.name in _VECTORED:
        data = b""
        for text, cut in _VECTOR_PART.findall(call.args, start):
            data += unescape(text)
            if cut:
                break
    else:
        found = FIRST_STRING.match(call.args, start)
        data = unescape(found[1]) if found else b""
    if len(data) < length and (rows := _DUMP_ROW.findall(call.note)):
        data = bytes.fromhex("".join(re.findall(r"\w\w", b"".join(rows).decode())))
    return data[:length]


def length_of(call: Call) -> int:
    """How many bytes a successful call moved."""
    if call.name in _OF_MANY_MESSAGES:
        return sum(map(int, re.findall(rb"\}, msg_len=(\d{1,9})", call.args)))
    return call.result or 0


def rights_of(call: Call) -> list[tuple[bytes, bytes]]:
    """The descriptors in a message, each with what -y says of it."""
    return [found for listed in _RIGHTS.findall(call.args) for found in DESCRIPTOR.findall(listed)]


@lru_cache(maxsize=1024)
def inodes_of(description: bytes) -> Inodes | None:
    """None if -y describes something that cannot be a lane."""
    found = _INODE.match(unescape(description))
    return Inodes(int(found[1]), int(found[2] or 0)) if found else None


def pid_in(text: bytes) -> int:
    """The process id that `text` starts with, as the lines' prefixes spell it; else 0."""
    found = _PID.match(text)
    return int(found[2] or found[1]) if found else 0


def returned_pid(call: Call) -> int:
    return pid_in(b"%d%s" % (call.result, call.note)) if call.result and call.result > 0 else 0


def waited_pid(call: Call) -> int:
    """The child that a wait or a SIGCHLD reports on."""
    return pid_in(call.args.partition(b"si_pid=")[2]) or returned_pid(call)


def ending_of(call: Call) -> Exit | None:
    """How a `+++` line, a wait or a SIGCHLD says that a process ended, if it does."""
    found = _ENDING.search(call.args)
    if found is None:
        return None
    return Exit(int(found[1]) & 0xFF) if found[1] else Exit(signal=_SIGNALS.get(found[2], 0xFF))
