"""strace logs, however they were taken, as records."""

import heapq
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import BinaryIO

from flyology_scapy.capture.records import Record
from flyology_scapy.capture.strace.lines import CallReader, Log
from flyology_scapy.capture.strace.per_thread import Interleaver, ThreadLog
from flyology_scapy.capture.strace.syntax import ANY_LINE, CALLS, PREFIX
from flyology_scapy.capture.strace.tracker import Tracker
from flyology_scapy.errors import DamagedCapture

ADVISED_FLAGS = "-f -ttt -xx -yy -s 4096"
_HEAD_BYTES = 64 << 10

# strace pads a call to column 39 before its result, which tells `brk(NULL) = 0` from `sin(0) = 0`.
_SIGN_OF_STRACE = re.compile(
    rb"^(?:strace: Process \d+ attached|(?=(?P<wide>.{39,} = [-?\d])?)%s(?:"
    rb"(?:<\.\.\. )?[a-z_][a-z_0-9]+(?:\(| resumed>)"
    rb"(?:.*<(?:unfinished|detached) \.\.\.>|(?(wide).*\) += [-?\d]|(?!)))"
    rb'|(?:%s)\((?:.*\) += [-?\d]|.*", \["|\d+(?:<.*>)?, "(?:FLYU|\\x46))'
    rb'|execve\("|\+\+\+ (?:exited with \d|killed by SIG)|--- SIG\w+ \{))'
    % (PREFIX, b"|".join(sorted(CALLS))),
    re.MULTILINE,
)
_THREAD_FILE = re.compile(r"(.*)\.([0-9]{1,7})(?:\.gz)?", re.DOTALL)


def is_strace(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a log, or one of the files of -ff."""
    return bool(_SIGN_OF_STRACE.search(head.removeprefix(BOM_UTF8)))


def read_logs(logs: Sequence[tuple[str, Callable[[], BinaryIO]]]) -> Iterator[Record]:
    """The records of all the logs, each given by its name and a function that opens it, merged by time.

    Raises DamagedCapture after the last record if a log is cut, or if strace cut a frame short.
    """
    inputs = [Log(index, name, opener) for index, (name, opener) in enumerate(logs)]
    origins: set[int] = set()
    trackers, streams = [], []
    for run in _runs(inputs):
        tracker = Tracker(origins)
        if isinstance(run, Log):
            calls = CallReader(run, tracker.shown).calls(run.chunks())
        else:
            calls = Interleaver(run, tracker).calls()
        trackers.append(tracker)
        streams.append(tracker.records(calls))
    yield from streams[0] if len(streams) == 1 else heapq.merge(*streams, key=attrgetter("time_ns"))
    for tracker in trackers:
        if cut := tracker.channels.first_cut:
            raise DamagedCapture(
                f"{inputs[cut.file].name}: line {cut.line}: strace cut this string short; "
                f"record again with strace {ADVISED_FLAGS}"
            )
    for log in inputs:
        if log.damage:
            raise log.damage


def _runs(logs: list[Log]) -> list[Log | list[ThreadLog]]:
    """Files named NAME.PID whose lines have no process id are the threads of one run."""
    names = [_THREAD_FILE.fullmatch(log.name) for log in logs]
    sizes = Counter(name[1] for name in names if name)
    runs: list[Log | list[ThreadLog]] = []
    threads: dict[str, dict[int, ThreadLog]] = {}
    for log, name in zip(logs, names, strict=True):
        if name and sizes[name[1]] > 1:
            head = next((chunk for _, chunk in log.chunks(_HEAD_BYTES)), b"")
            first, pid, run = ANY_LINE.search(head), int(name[2]), threads.setdefault(name[1], {})
            if not (first and first[1]) and b"\n[pid " not in head and pid not in run:
                run[pid] = ThreadLog(pid, log, (first and first[2]) or b"")
                continue
        runs.append(log)
    return runs + [list(run.values()) for run in threads.values() if run]
