"""One image's records, and the watcher that writes the last of them even if the tap is killed."""

import marshal
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from flyology_scapy.capture.events import Event, Exit, Hole, Killer, encode_event
from flyology_scapy.capture.exported_pdu import packet_block
from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import Sender
from flyology_scapy.record.appending import Appender
from flyology_scapy.text import printable

Entry = tuple[int, bool, bytes]  # a record without its time and channel: sender, is_event, data

_STDERR = 2
_SENDERS = tuple(Sender)
_KILLED = Exit(signal=signal.SIGKILL, killer=Killer.Unknown)


def report(message: str) -> None:
    with suppress(OSError):
        os.write(_STDERR, f"flyshark tap: {printable(message)}\n".encode())


def close_all_but(kept: Iterable[int]) -> None:
    start = 0
    for fd in [*sorted(kept), max(os.sysconf("SC_OPEN_MAX"), 1024)]:
        if start < fd:
            os.closerange(start, fd)
        start = fd + 1


def _entry(sender: Sender, event: Event) -> Entry:
    return int(sender), True, encode_event(event)


class Recording:
    """Never raises: trouble with the file is reported once, and marked by a Hole if writing works again.

    SIGKILL of the process group is how images normally end, and no process can record its own. So a watcher
    outside the group always holds what is still to be written, and writes it when its pipe closes.
    """

    def __init__(self, path: str, channel: int, spawn: Event | None) -> None:
        self._path = path
        self._channel = channel
        self._decoders = (StreamDecoder(), StreamDecoder())
        self._holes: dict[int, Entry] = {}
        self._spawn = [_entry(Sender.Coordinator, spawn)] if spawn else []
        self._ending = [_entry(Sender.Agent, _KILLED)]
        self._reported = False
        self._appender: Appender | None = None
        try:
            self._appender = Appender.open(path)
        except OSError as error:
            self._report(error)
        self._bequeathed = self._unwritten()
        news, self._watcher_pipe = os.pipe()
        self._watcher = os.fork()
        if self._watcher == 0:
            self._watch(news)
        os.close(news)
        with suppress(OSError):
            os.setpgid(self._watcher, self._watcher)

    @property
    def descriptors(self) -> list[int]:
        return [self._watcher_pipe, *([self._appender.fd] if self._appender else [])]

    def agent_is(self, pid: int) -> None:
        """The process to kill if the tap vanishes; 0 for none."""
        self._tell(pid)

    def spawned(self) -> None:
        spawn, self._spawn = self._spawn, []
        self._write(spawn)

    def spawn_failed(self, event: Event | None) -> None:
        self._spawn, self._ending = [], [_entry(Sender.Coordinator, event)] if event else []
        self.agent_is(0)

    def control(self, sender: Sender, data: bytes) -> bytes:
        """Gives the frame that `data` ends with; nothing if it ends inside one."""
        frames = self._decoders[sender].feed(data)
        self._write([(sender, False, frame) for frame in frames])
        return frames[-1] if frames and not self._decoders[sender].pending else b""

    def event(self, sender: Sender, event: Event) -> None:
        self._write([_entry(sender, event)])

    def end_of_control(self, sender: Sender, event: Event) -> None:
        rest = self._decoders[sender].finish()
        self._write([(sender, False, rest)] * bool(rest) + [_entry(sender, event)])

    def agent_ended(self, ending: Exit) -> None:
        self._ending = [_entry(Sender.Agent, ending)]
        self.agent_is(0)
        self._bequeath()

    def finish(self) -> None:
        self._bequeath()
        os.close(self._watcher_pipe)
        if os.waitpid(self._watcher, 0)[1]:
            self._append(self._bequeathed)

    def _unwritten(self) -> list[Entry]:
        parts = [(side, False, each.pending) for side, each in enumerate(self._decoders) if each.pending]
        return [*self._spawn, *self._holes.values(), *parts, *self._ending]

    def _bequeath(self) -> None:
        if (unwritten := self._unwritten()) != self._bequeathed:
            self._bequeathed = unwritten
            self._tell(unwritten)

    def _tell(self, news: int | list[Entry]) -> None:
        with suppress(OSError):
            os.write(self._watcher_pipe, marshal.dumps(news))

    def _write(self, entries: list[Entry]) -> None:
        self._bequeath()  # first, so that nothing is written twice
        if entries and self._append([*self._holes.values(), *entries]):
            if not self._holes:
                return
            self._holes.clear()
        else:
            for sender, _, _ in entries:
                self._holes[sender] = _entry(Sender(sender), Hole(0, b"the tap could not write"))
        self._bequeath()

    def _append(self, entries: list[Entry]) -> bool:
        now_ns = time.time_ns()
        records = (Record(now_ns, self._channel, _SENDERS[each[0]], each[1], each[2]) for each in entries)
        try:
            if self._appender:
                self._appender.append(b"".join(map(packet_block, records)))
        except OSError as error:
            self._report(error)
            return False
        return True

    def _report(self, error: OSError) -> None:
        if not self._reported:
            self._reported = True
            report(f"{self._path}: cannot record: {error.strerror}; the agent runs on")

    def _watch(self, pipe: int) -> NoReturn:
        written = False
        try:
            os.setpgid(0, 0)
            close_all_but([pipe, *self.descriptors[1:]])
            self._reported = True  # it has no stderr
            agent = 0
            with open(pipe, "rb") as stream, suppress(EOFError):
                while True:
                    news = marshal.load(stream)
                    if isinstance(news, int):
                        agent = news
                    else:
                        self._bequeathed = news
            if agent:
                with suppress(OSError):
                    os.kill(agent, signal.SIGKILL)
            written = self._append(self._bequeathed)
        finally:
            os._exit(0 if written else 1)
