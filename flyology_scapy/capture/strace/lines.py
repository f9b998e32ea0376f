"""One log as the calls that can matter, in the order in which they took effect."""

import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO

from flyology_scapy.capture.strace.clock import Clock, is_relative
from flyology_scapy.capture.strace.syntax import (
    ANY_LINE,
    CALLS,
    CHILD_SIGNAL,
    DESCRIPTOR,
    ENDED,
    PREFIX,
    RECEIVES,
    SENDS,
    WAITS,
    Call,
)
from flyology_scapy.errors import DamagedCapture

MAXIMUM_LINE_BYTES = 16 << 20
MAXIMUM_HELD_CALLS = 20_000  # behind one unfinished call; after that it takes its place when it returns
CHUNK_BYTES = 1 << 20


def _either(names: frozenset[bytes]) -> bytes:
    return b"|".join(sorted(names, reverse=True))


# Most lines must fail here, before Python sees them. Of I/O, that is what -y calls a file, an anon_inode, a
# pipe, TCP, NETLINK or UDP, and what had to wait. Of fcntl, it is all that copies no descriptor.
_FILE = rb"\d++<(?:[/ap]|\\x(?:2f|61|70))"
_WANTED = (
    rb"(?:%s)(?!\((?:%s|\d++<(?:[TN]|UDP)|\d++[^,\n]*+, 0x.* EAGAIN ))" % (_either(SENDS | RECEIVES), _FILE)
    + rb"|close(?!\(%s)|fcntl(?:64)?+(?!\([^,\n]*+, F_(?!DUPFD))|" % _FILE
    + _either(CALLS - SENDS - RECEIVES - {b"close", b"fcntl", b"fcntl64"})
)
_TAIL = rb"(?:(?>(.*)\) += (?=[-?\d]))(-?\d{1,18}|\?)(.*(?<!\.\.\.>)(?:\n [|*] .*)*+)$|(.*))"
_LINE = re.compile(
    rb"\n\r?+%s(?:(<\.\.\. )?+(%s)(?(3) resumed>|\()|(\+\+\+) |--- (SIGCHLD) )%s" % (PREFIX, _WANTED, _TAIL),
    re.MULTILINE,
)
_REST_OF_LINE = re.compile(rb"\n(?=.*(?:\) += [-?\d]|\.\.\.>$))" + _TAIL, re.MULTILINE)
_BURIED_PREFIX = re.compile(rb"\[pid(?<!\n\[pid) +\d+[\]<]")
_AT_RETURN = RECEIVES | WAITS  # these report what happened while they waited


class Log:
    """One input. Damage ends its calls early, and is kept in `damage` until every record is out."""

    def __init__(self, index: int, name: str, opener: Callable[[], BinaryIO]) -> None:
        self.index = index
        self.name = name
        self.damage: DamagedCapture | None = None
        self._opener = opener

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[tuple[int, bytes]]:
        """Whole lines, each behind a newline, with the number of the line before them."""
        lines = offset = 0
        rest = b"\n"
        try:
            with self._opener() as stream:
                read = getattr(stream, "read1", stream.read)  # a live log yields what has come
                while data := read(size):
                    text = rest + (data if offset else data.removeprefix(BOM_UTF8))
                    offset += len(data)
                    end = _end_of_whole_calls(text)
                    chunk, rest = text[:end], text[end:]
                    if chunk:
                        yield lines, _without_returns(chunk)
                        lines += chunk.count(b"\n")
                    if len(rest) > MAXIMUM_LINE_BYTES:
                        raise DamagedCapture(
                            f"{self.name}: line {lines + 1}: longer than {MAXIMUM_LINE_BYTES >> 20} MiB; "
                            "give strace a smaller -s, such as 4096"
                        )
        except DamagedCapture as damage:
            self.damage = damage
            return
        chunk, _, last = (rest + b"\n" if rest.endswith((b" +++", b"} ---")) else rest).rpartition(b"\n")
        yield lines, _without_returns(chunk)
        if last.strip():
            line = lines + chunk.count(b"\n") + 1
            cause = "the log ends in the middle of a line"
            if line == 1 and b"\r" in last.strip():
                cause = "its lines end in CR alone; save it with LF or CRLF"
            self.damage = DamagedCapture(f"{self.name}: line {line}, offset {offset - len(last)}: {cause}")


def _end_of_whole_calls(text: bytes) -> int:
    """Where the last whole line ends, or starts if its string is cut: the rows of a dump may follow."""
    end = start = text.rfind(b"\n")
    while start > 0 and text.startswith((b"\n | ", b"\n * "), start := text.rfind(b"\n", 0, start)):
        pass
    return start if text.find(b'"...', start, end) >= 0 else end


def _without_returns(chunk: bytes) -> bytes:
    return chunk.replace(b"\r", b"") if b"\r" in chunk else chunk


class CallReader:
    """Joins unfinished calls. A call keeps the place of its entry, but a read or a wait that of its return.

    So a send comes before the read that gets its bytes, and a fork before the child's first call.
    `shown` collects the names of the calls that the log has, a chunk ahead: it may have been filtered.
    """

    def __init__(self, log: Log, shown: set[bytes], pid: int = 0, clock: Clock | None = None) -> None:
        self._file = log.index
        self._shown = shown
        self._pid = pid
        self._clock = clock or Clock()
        self._relative: bool | None = None
        self._unfinished: dict[int, Call] = {}
        self._queue: deque[Call] = deque()
        self._unqueued: set[Call] = set()
        self._torn: Call | None = None  # the program's own output, or strace's, broke its line

    def calls(self, chunks: Iterator[tuple[int, bytes]]) -> Iterator[Call]:
        queue = self._queue
        for lines, chunk in chunks:
            self._scan(lines, self._tidy(chunk))
            while queue and (not queue[0].open or len(queue) > MAXIMUM_HELD_CALLS):
                call = queue.popleft()
                if call.open:
                    self._unqueued.add(call)
                else:
                    yield call
        yield from queue

    def _tidy(self, chunk: bytes) -> bytes:
        if self._relative is None and (first := ANY_LINE.search(chunk)):
            self._relative = is_relative(first[2])
        if b"fcntl" not in self._shown and b"fcntl(" in chunk:
            self._shown.add(b"fcntl")
        # The program's output may lack its newline. The \r marks one that the line numbers must not count.
        chunk = _BURIED_PREFIX.sub(b"\n\r\\g<0>", chunk) if b"[pid " in chunk else chunk
        return self._clock.accumulate(chunk) if self._relative else chunk

    def _scan(self, lines: int, chunk: bytes) -> None:
        append, read_time, shown = self._queue.append, self._clock.read, self._shown
        unfinished, default_pid, file = self._unfinished, self._pid, self._file
        torn_at = counted_to = 0
        for match in _LINE.finditer(chunk):
            if self._torn:
                self._mend(self._torn, chunk, torn_at, match.start())
                self._torn = None
            pid_text, time, resumed, name, ended, signal, args, result, note, partial = match.groups()
            pid = int(pid_text) if pid_text else default_pid
            call: Call | None
            if resumed:
                if not (call := self._resumed(pid, name)):
                    continue
                if name in _AT_RETURN and time:
                    call.time_ns = read_time(time)
                self._extend(call, args, result, note, partial)
            else:
                if unfinished and (abandoned := unfinished.pop(pid, None)):
                    self._finish(abandoned)
                name = name or (ENDED if ended else CHILD_SIGNAL)
                shown.add(name)
                call = Call(read_time(time) if time else 0, pid, name, args or partial or b"", file)
                if result:
                    call.result, call.note = None if result == b"?" else int(result), note
                elif not (ended or signal):
                    call.open, call.args = True, b""
                    self._extend(call, args, result, note, partial)
                if call.open and name in _AT_RETURN:
                    self._unqueued.add(call)
                else:
                    append(call)
            if self._torn:
                torn_at = match.end()
            if call.args.find(b"...") >= 0 and not call.line:  # several times as quick as `in`
                start = match.start() + 1
                lines += chunk.count(b"\n", counted_to, start) - chunk.count(b"\r", counted_to, start + 1)
                call.line, counted_to = lines, start + 1
        if self._torn:
            self._mend(self._torn, chunk, torn_at, len(chunk))

    def _resumed(self, pid: int, name: bytes) -> Call | None:
        # On stderr a line has its pid only while several threads are traced, so the halves may differ.
        keys = (pid, 0) if pid else (0, *self._unfinished)
        for key in keys:
            if (call := self._unfinished.get(key)) and call.name == name:
                return self._unfinished.pop(key)
        return None

    def _mend(self, call: Call, chunk: bytes, start: int, end: int) -> None:
        if rest := _REST_OF_LINE.search(chunk, start, end):
            self._torn = None
            self._unfinished.pop(call.pid, None)
            self._extend(call, *rest.groups())

    def _extend(self, call: Call, args: bytes, result: bytes | None, note: bytes, partial: bytes) -> None:
        if call.args and call.name in RECEIVES and (descriptor := DESCRIPTOR.match(call.args)):
            call.args = descriptor[0] + b", "  # drops any of the program's output, which may have quotes
        if result:
            call.args += args
            call.result, call.note = None if result == b"?" else int(result), note
            self._finish(call)
            return
        call.args += partial.removesuffix(b" <unfinished ...>")
        self._unfinished[call.pid] = call
        if not partial.endswith(b"...>"):
            self._torn = call

    def _finish(self, call: Call) -> None:
        call.open = False
        if call in self._unqueued:
            self._unqueued.remove(call)
            self._queue.append(call)
