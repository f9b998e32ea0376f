"""Follow the calls of one strace run."""

from collections.abc import Callable, Iterable, Iterator

from flyology_scapy.capture.records import Record
from flyology_scapy.capture.strace import syntax
from flyology_scapy.capture.strace.channels import Channels
from flyology_scapy.capture.strace.descriptors import Descriptors
from flyology_scapy.capture.strace.model import Process
from flyology_scapy.capture.strace.processes import Processes
from flyology_scapy.capture.strace.syntax import Call
from flyology_scapy.capture.strace.traffic import Traffic


class Tracker:
    def __init__(self, origins: set[int]) -> None:
        self.shown: set[bytes] = set()
        self.channels = Channels(origins)
        self.processes = processes = Processes(self.channels, self.shown)
        self.descriptors = descriptors = Descriptors(self.channels, self.shown)
        traffic = Traffic(self.channels, processes, descriptors, self.shown)
        self._handlers: dict[bytes, Callable[[Process, Call], None]] = {
            **dict.fromkeys(syntax.SENDS | syntax.RECEIVES, traffic.moved),
            **dict.fromkeys(syntax.FORKS, processes.forked),
            **dict.fromkeys(syntax.EXECS, processes.executed),
            **dict.fromkeys(syntax.KILLS, processes.killed),
            **dict.fromkeys(syntax.WAITS | {syntax.CHILD_SIGNAL}, processes.waited),
            **dict.fromkeys(syntax.DUPS, descriptors.duplicated),
            syntax.ENDED: processes.thread_ended,
            b"exit": processes.thread_exiting,
            b"exit_group": processes.exiting,
            b"socket": descriptors.created,
            b"socketpair": descriptors.paired,
            b"listen": descriptors.listening,
            b"close": descriptors.closed,
            b"close_range": descriptors.closed_range,
            b"shutdown": descriptors.shut_down,
        }

    def records(self, calls: Iterable[Call]) -> Iterator[Record]:
        channels, handlers, by_thread = self.channels, self._handlers, self.processes.by_thread
        records = channels.records
        yield from records  # of the images that were found running
        records.clear()
        for call in calls:
            process = by_thread.get(call.pid)
            if process is None:
                if call.name == syntax.ENDED and call.pid and 0 not in by_thread:
                    continue  # a thread that is known to have ended, or that never mattered
                process = self.processes.meet(call)
            process.traced = True
            channels.call = call
            handlers[call.name](process, call)
            if records:
                yield from records
                records.clear()
        self.processes.finish()
        channels.finish()
        yield from records
