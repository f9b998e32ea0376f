"""Put the files of -ff, one for each thread, into one order: by time, and where that ties, by cause."""

import heapq
from collections.abc import Iterator
from enum import IntEnum
from itertools import chain, islice
from typing import NamedTuple

from flyology_scapy.capture.events import Killer
from flyology_scapy.capture.strace.clock import Clock, is_relative
from flyology_scapy.capture.strace.lines import CallReader, Log
from flyology_scapy.capture.strace.model import Image, Process
from flyology_scapy.capture.strace.syntax import (
    CHILD_SIGNAL,
    ENDED,
    FORKS,
    RECEIVES,
    SENDS,
    SIGKILL,
    WAITS,
    Call,
    ending_of,
    length_of,
    returned_pid,
    waited_pid,
)
from flyology_scapy.capture.strace.tracker import Tracker
from flyology_scapy.capture.strace.traffic import peer_is_gone
from flyology_scapy.protocol.wire import Sender

CHUNK_BYTES = 64 << 10
_NEVER_NS = 1 << 80


class ThreadLog(NamedTuple):
    pid: int
    log: Log
    first_time: bytes  # as the first line spells it, if at all


class Hold(IntEnum):
    """Why a call should wait. When every thread waits, the lowest goes ahead."""

    Ready = 0
    Discards_Image = 1  # the image's own calls come first
    Awaited_Exit = 2
    Exit = 3  # as late as can be: nothing says that it came earlier
    Unknown_Lane = 4
    Cause_Unseen = 5


class _Thread:
    def __init__(self, calls: Iterator[Call], call: Call) -> None:
        self.calls = calls
        self.call = call
        self.next = next(calls, None)

    @property
    def deadline_ns(self) -> int:
        """A line has the time of the call's entry. A read or a wait may have lasted until the next line."""
        if self.call.name in RECEIVES or self.call.name in WAITS:
            return self.next.time_ns if self.next else _NEVER_NS
        return self.call.time_ns


class Interleaver:
    """Files are opened as their threads start, and small ones closed at once, so there may be thousands."""

    def __init__(self, logs: list[ThreadLog], tracker: Tracker) -> None:
        self._tracker = tracker
        self._unopened = {each.pid: each for each in logs}
        self._running: set[int] = set()
        self._heap: list[tuple[int, int, _Thread | None]] = []
        self._held: list[_Thread] = []
        self._awaited: dict[Image, Hold] = {}
        times = [each.first_time for each in logs if each.first_time]
        self._timed = bool(times) and not any(map(is_relative, times))  # -r counts across the files
        exact = self._timed and all(b"." in time and b":" not in time for time in times)
        # Without exact times a thread starts at its fork, and only the others at their first lines.
        calls = () if exact else chain.from_iterable(map(self._read, logs))
        self._children = {returned_pid(call) for call in calls if call.name in FORKS}
        self._roots: list[int] = []  # with no time, each starts only when the others can go no further
        for pid, _, time in sorted(logs, reverse=True):
            if pid in self._children:
                continue
            if self._timed:
                heapq.heappush(self._heap, (Clock().read(time) if time else 0, -pid, None))
            else:
                self._roots.append(pid)

    def _read(self, each: ThreadLog, now_ns: int = 0) -> Iterator[Call]:
        chunks = each.log.chunks(CHUNK_BYTES)
        ahead = list(islice(chunks, 3))
        for call in CallReader(each.log, self._tracker.shown, each.pid, Clock(now_ns)).calls(
            chain(ahead, chunks)
        ):
            if not self._timed:
                call.time_ns = 0
            yield call

    def _start(self, pid: int, now_ns: int) -> None:
        if each := self._unopened.pop(pid, None):
            calls = self._read(each, now_ns)
            if call := next(calls, None):
                self._running.add(pid)
                heapq.heappush(self._heap, (call.time_ns, -pid, _Thread(calls, call)))

    def calls(self) -> Iterator[Call]:
        while self._heap or self._held or self._roots:
            if not (thread := self._take_held() or self._take_earliest()):
                continue
            call = thread.call
            yield call
            if call.name in FORKS and (child := returned_pid(call)) in self._children:
                self._start(child, call.time_ns)
            if thread.next:
                thread.call, thread.next = thread.next, next(thread.calls, None)
                heapq.heappush(self._heap, (thread.call.time_ns, -call.pid, thread))
            else:
                self._running.discard(call.pid)

    def _take_held(self) -> _Thread | None:
        """A waiting thread whose cause has come, or whose time is up."""
        if not (held := self._held):
            return None
        holds = self._holds(held)
        if Hold.Ready in holds:
            return held.pop(holds.index(Hold.Ready))
        deadline_ns, hold, index = min((each.deadline_ns, holds[i], i) for i, each in enumerate(held))
        if (self._heap and self._heap[0][0] <= deadline_ns) or (self._roots and hold >= Hold.Unknown_Lane):
            return None
        return held.pop(index)

    def _take_earliest(self) -> _Thread | None:
        time_ns, negated_pid, thread = (
            heapq.heappop(self._heap) if self._heap else (0, -self._roots.pop(), None)
        )
        if thread is None:
            self._start(-negated_pid, time_ns)
        elif self._hold(thread.call):
            self._held.append(thread)
            return None
        return thread

    def _holds(self, held: list[_Thread]) -> list[Hold]:
        self._awaited.clear()
        holds = [Hold.Ready if each.call.name == ENDED else self._hold(each.call) for each in held]
        # Exits are judged last, when it is known who waits for them.
        return [hold or self._hold(each.call) for hold, each in zip(holds, held, strict=True)]

    def _hold(self, call: Call) -> Hold:
        process = self._tracker.processes.by_thread.get(call.pid)
        if call.name in WAITS or call.name == CHILD_SIGNAL:
            return self._hold_wait(call)
        if call.name == ENDED:
            return self._hold_exit(process, call) if process else Hold.Ready
        if call.name == b"kill":
            return Hold.Discards_Image
        if call.name not in RECEIVES and call.name not in SENDS and call.name != b"close":
            return Hold.Ready
        socket = self._tracker.descriptors.first_argument(process, call) if process else None
        if not (socket and (image := socket.image)):
            unknown = call.name in RECEIVES and (b'"FLYU' in call.args or b'"\\x46\\x4c' in call.args)
            return Hold.Unknown_Lane if unknown else Hold.Ready
        incoming = socket.flows[1 - socket.side]
        if call.name in RECEIVES and (call.result or 0) > 0:
            return Hold.Ready if incoming.unread >= length_of(call) else Hold.Cause_Unseen
        if image.ended or incoming.closed or not socket.is_control:
            return Hold.Ready
        if call.name == b"close":
            discards = (
                socket.side is Sender.Coordinator and process and process.coordinator is image.coordinator
            )
            return self._await(image, Hold.Discards_Image) if discards and image.greeted else Hold.Ready
        if not peer_is_gone(call):
            return Hold.Ready
        return (
            self._await(image, Hold.Cause_Unseen) if socket.side is Sender.Coordinator else Hold.Cause_Unseen
        )

    def _await(self, image: Image, hold: Hold) -> Hold:
        self._awaited[image] = max(hold, self._awaited.get(image, hold))
        return hold

    def _hold_wait(self, call: Call) -> Hold:
        pid = waited_pid(call)
        if pid not in self._running or not ending_of(call):
            return Hold.Ready
        if (child := self._tracker.processes.by_thread.get(pid)) and child.image:
            # A thread may sit in a wait from the start, but a signal comes when the child has just ended.
            self._await(child.image, Hold.Cause_Unseen if call.name == CHILD_SIGNAL else Hold.Ready)
        return Hold.Cause_Unseen

    def _hold_exit(self, process: Process, call: Call) -> Hold:
        ending, image = ending_of(call), process.image
        if not ending or (call.pid != process.pid and not ending.signal):
            return Hold.Ready
        if call.pid == process.pid and len(process.threads & self._running) > 1 and not ending.signal:
            return Hold.Cause_Unseen
        if not (image and process.is_image) or image.killer is Killer.Coordinator:
            return Hold.Ready
        awaited = self._awaited.get(image)
        if awaited is Hold.Cause_Unseen or (awaited is Hold.Discards_Image and ending.signal != SIGKILL):
            return Hold.Ready
        return Hold.Exit if awaited is None else Hold.Awaited_Exit
