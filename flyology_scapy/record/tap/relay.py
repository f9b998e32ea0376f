"""Carry a lane between the coordinator's socket and the agent's, as if they were one pair."""

import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from flyology_scapy.capture.events import Carried, Close, Closing, Descriptor
from flyology_scapy.protocol.faults import FaultyWire, Piece
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import MAXIMUM_DESCRIPTORS, Sender
from flyology_scapy.record.sockets import carried_by, is_hung_up
from flyology_scapy.record.tap.read_watch import ReadWatch
from flyology_scapy.record.tap.recording import Recording, report

READ_BYTES = 16 << 10
_RIGHTS = (socket.SOL_SOCKET, socket.SCM_RIGHTS)
_DONT_WAIT = int(socket.MSG_DONTWAIT)  # not O_NONBLOCK, which the coordinator's other copies would share


class Pump:
    """One direction. It reads only when all that it has read is written, which passes backpressure on.

    What is recorded is what the receiver gets, with any faults.
    """

    def __init__(
        self,
        lane: "Lane",
        sender: Sender,
        source: socket.socket,
        sink: socket.socket,
        wire: FaultyWire | None,
    ) -> None:
        self.source = source
        self.sink = sink
        self.at_end = False  # of what the source sends
        self.due: float | None = None  # when a delayed piece may go
        self.unsent = b""
        self._lane = lane
        self._sender = sender
        self._wire = wire
        self._frames = StreamDecoder()
        self._pieces: deque[Piece] = deque()
        self._fds: list[int] = []
        self._cut = False

    @property
    def busy(self) -> bool:
        return bool(self.unsent or self._pieces)

    def read(self) -> bool:
        """Take one message. False if there is none now."""
        try:
            data, ancillary, _, _ = self.source.recvmsg(
                READ_BYTES, socket.CMSG_SPACE(4 * MAXIMUM_DESCRIPTORS), _DONT_WAIT
            )
        except BlockingIOError:
            return False
        except OSError:
            data, ancillary = b"", []
        for level, kind, rights in ancillary:
            if (level, kind) == _RIGHTS:
                self._fds += memoryview(rights).cast("i")
        self.at_end = not data
        if self._wire is None:
            self._pieces.append(Piece(0.0, data))
        elif self.at_end:
            self._pieces.append(Piece(0.0, self._frames.finish()))
        else:
            for frame in self._frames.feed(data):
                self._pieces += self._wire.carry(frame)
            while self._wire.fired:
                fault = self._wire.fired.pop(0)
                report(f"fault applied: {fault.action} {fault.kind.name}")
        self.write()
        return True

    def write(self) -> None:
        """Send all that can go without waiting."""
        while self._send() and self._pieces:
            piece = self._pieces[0]
            if piece.delay_s:
                self.due = self.due or time.monotonic() + piece.delay_s
                if time.monotonic() < self.due:
                    return
                self.due = None
            self._pieces.popleft()
            if self._cut:
                continue
            if piece.data:
                self._record(piece.data)
            self.unsent = piece.data
            if piece.closes:
                self._send()
                self._cut = True
                self.pass_on(Closing.Half_Closed)

    def _record(self, data: bytes) -> None:
        if self._lane.is_control:
            last_frame = self._lane.recording.control(self._sender, data)
            self._lane.reads.relaying(self._sender, last_frame)
        else:
            carried = carried_by(self._fds[0]) if self._fds else Carried.Unknown
            self._lane.recording.event(self._sender, Descriptor(len(self._fds), carried, data))

    def _send(self) -> bool:
        while self.unsent:
            rights = [(*_RIGHTS, struct.pack(f"{len(self._fds)}i", *self._fds))] if self._fds else []
            try:
                self.unsent = self.unsent[self.sink.sendmsg([self.unsent], rights, _DONT_WAIT) :]
            except BlockingIOError:
                return False
            except OSError:  # the receiver is gone, so the sender's next write must fail too
                self.unsent = b""
                with suppress(OSError):
                    self.source.shutdown(socket.SHUT_RD)
                self._lane.refused.add(self._sender)
            while self._fds:
                os.close(self._fds.pop())
        return True

    def pass_on(self, how: Closing) -> None:
        self._lane.record_close(self._sender, how)
        with suppress(OSError):
            self.sink.shutdown(socket.SHUT_WR)


class Lane:
    """`agent_is_ending` tells the close that comes with an exit, which the tap's own exit passes on."""

    def __init__(
        self,
        outer: socket.socket,
        inner: socket.socket,
        recording: Recording,
        agent_is_ending: Callable[[], bool],
        is_control: bool,
        wire: FaultyWire | None = None,
    ) -> None:
        self.recording = recording
        self.is_control = is_control
        self.refused: set[Sender] = set()  # their ends of file are our doing
        self.reads = ReadWatch(outer, recording)
        self.pumps = (
            Pump(self, Sender.Coordinator, outer, inner, wire),
            Pump(self, Sender.Agent, inner, outer, wire),
        )
        self._agent_is_ending = agent_is_ending
        self._passed_on: set[Sender] = set()
        self._recorded: set[Sender] = set()
        self.is_open = True

    @property
    def due(self) -> float | None:
        """When it next has something to do unasked, on the monotonic clock."""
        dues = [each.due for each in self.pumps] + [self.reads.due]
        return min(filter(None, dues), default=None) if self.is_open else None

    def look_for_read(self) -> None:
        if self.is_open:
            self.reads.look(not self.pumps[Sender.Agent].unsent and Sender.Agent not in self.refused)

    def record_close(self, sender: Sender, how: Closing) -> None:
        if self.is_control and sender not in self._recorded:
            self._recorded.add(sender)
            self.recording.end_of_control(sender, Close(how))

    def watch(self, events: dict[int, int]) -> None:
        """Add what to poll for. No flag still reports a hang-up."""
        for sender, pump in zip(Sender, self.pumps, strict=True) if self.is_open else ():
            if pump.unsent:
                events[pump.sink.fileno()] = events.get(pump.sink.fileno(), 0) | select.POLLOUT
            elif not pump.busy and (not pump.at_end or sender in self._passed_on):
                wanted = 0 if pump.at_end else select.POLLIN
                events[pump.source.fileno()] = events.get(pump.source.fileno(), 0) | wanted

    def step(self, ready: dict[int, int]) -> None:
        for sender, pump in zip(Sender, self.pumps, strict=True):
            if not self.is_open:
                return
            if pump.busy:
                pump.write()
            elif not pump.at_end and pump.source.fileno() in ready:
                pump.read()
            if pump.at_end and not pump.busy:
                self._end(sender, pump)

    def _end(self, sender: Sender, pump: Pump) -> None:
        if sender is Sender.Agent and self._agent_is_ending():
            self._passed_on.discard(sender)
        elif is_hung_up(pump.source):
            self._close(sender)
        elif sender not in self._passed_on:
            self._passed_on.add(sender)
            if sender not in self.refused:
                pump.pass_on(Closing.Half_Closed)

    def _close(self, sender: Sender) -> None:
        self.look_for_read()
        back = self.pumps[1 - sender]
        with suppress(OSError):
            back.source.shutdown(socket.SHUT_RD)
        while not back.at_end and back.read():  # sent, though it will never be read
            pass
        if sender not in self.refused:
            self.record_close(sender, Closing.Closed)
        self.is_open = False
        back.source.close()
        back.sink.close()

    def drain_agent(self) -> bool:
        """After the agent's end, relay what it left. True once that is done."""
        pump = self.pumps[Sender.Agent]
        if not self.is_open:
            return True
        with suppress(OSError):
            pump.source.shutdown(socket.SHUT_RD)  # its children may hold the lane, but the image has ended
            pump.sink.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)  # room for a second buffer
        pump.write()
        while not (pump.busy or pump.at_end) and pump.read():
            pass
        return not pump.busy
