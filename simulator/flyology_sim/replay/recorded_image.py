"""One image and its lanes, as a capture shows them to the model coordinator."""

from errno import EPIPE
from typing import TYPE_CHECKING, NoReturn

from flyology_scapy.capture.events import (
    Carried,
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Killer,
    Unread,
)
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender
from flyology_sim.hosts.interface import SIGKILL, Listener
from flyology_sim.images import DescriptorFault
from flyology_sim.replay.damage import damages, frames_from, may_repeat, occurrence_of
from flyology_sim.replay.findings import Cause
from flyology_sim.replay.tracks import Packet, Track

if TYPE_CHECKING:
    from flyology_sim.replay.recorded_host import RecordedHost

LOOSENESS = 8  # over TCP, by how many packets one connection may overtake another

_SEE_EVERY_END = (Recorder.Tap, Recorder.Tcp)  # of an image that they see at all
_KILLED = Exit(0, SIGKILL, Killer.Coordinator)


class RecordedProcess:
    """An image and both its lanes, as the capture shows them to the coordinator."""

    STATE = ("frames_read", "frames_sent", "offset", "is_killed", "is_closed")
    stderr = b""

    def __init__(self, host: "RecordedHost", track: Track) -> None:
        self._host, self.track, self.number = host, track, track.number
        self._said: list[Packet] = []
        self._data: list[bytes] = []
        self._late: set[int] = set()  # frames that the recorder saw lie unread, and until when
        self._unread_until = 0
        self._eof: Packet | None = None
        self._exit: Packet | None = None
        self._close: Packet | None = None
        self._commands: list[Packet] = []
        for packet in track.packets:
            self._learn(packet)
        self.frames_read = self.frames_sent = self.offset = 0
        self.is_killed = self.is_closed = self._at_eof = False

    def _learn(self, packet: Packet) -> None:
        item = packet.item
        if type(item) is bytes:
            if packet.sender is Sender.Agent:
                self._said.append(packet)
                self._data.append(item)
            else:
                self._commands.append(packet)
        elif type(item) is Exit:
            self._exit, self._eof = packet, self._eof or packet
        elif type(item) is Close and packet.sender is Sender.Agent:
            self._eof = self._eof or packet
        elif type(item) is Close and item.how is Closing.Closed:
            self._close = self._close or packet
        elif type(item) is Unread:
            length, index = item.length, len(self._data)
            while length > 0 and index:
                index -= 1
                length -= len(self._data[index])
                self._late.add(index)
            self._unread_until = packet.at

    @property
    def _is_told_all(self) -> bool:
        return self.frames_sent >= len(self._commands)

    @property
    def control(self) -> "RecordedProcess":
        return self

    @property
    def capability(self) -> "_CapabilityLane":
        return _CapabilityLane(self._host, self)

    def watch(self) -> None: ...
    def shutdown_write(self) -> None: ...

    def readable(self) -> bool:
        host = self._host
        host.process = self
        if not (host.is_waiting or host.is_readable):
            self._at_eof = not self._has_frame()
            host.is_readable = self._is_gone(self._eof) if self._at_eof else self._is_frame_read()
            host.is_waiting = not host.is_readable
        return host.is_readable

    def _has_frame(self) -> bool:
        if self.frames_read == len(self._said):
            return False
        at = self._said[self.frames_read].at
        if self._host.is_loose and at < self._host.limit + LOOSENESS:
            own = self._close if self._is_told_all else self._commands[self.frames_sent]
            return own is None or at < own.at
        return at < self._host.limit

    def _is_frame_read(self) -> bool:
        """A frame may have come just too late, and the recorder may have seen it lie unread."""
        host = self._host
        lay_unread = self.frames_read in self._late and host.position <= self._unread_until
        is_late = lay_unread or self._said[self.frames_read].at >= host.limit
        return host.choose(int(is_late or host.is_expired), int(not is_late)) == 0

    def read(self, size: int) -> bytes | None:
        host = self._host
        if not self.offset and not self.readable():
            return None
        if self._at_eof:
            host.happens(None)
            host.is_readable = False
            return b""
        data = self._data[self.frames_read]
        part, self.offset = data[self.offset : self.offset + size], self.offset + size
        if self.offset >= len(data):
            host.passes(self._said[self.frames_read])
            self.frames_read, self.offset = self.frames_read + 1, 0
            host.is_readable = False
        return part

    def write(self, data: bytes) -> None:
        host = self._host
        if self.track in host.damageable and self._write_damaged(data):
            return
        own = None if self._is_told_all else self._commands[self.frames_sent]
        if own is None and self._exit and self.track.recorder is Recorder.Tap and host.choose(0, 1):
            return  # it was sent, and the tap ended before reading it
        if own is None or own.item != data or not host.takes(own):
            self.refuse(data, Kind(data[KIND_OFFSET]))
        self.frames_sent += 1

    def next_item(self) -> bytes | Event | None:
        """The coordinator's next action, if it concerns this image."""
        action = self._host.action
        return action.item if action and action.track is self.track else None

    def _write_damaged(self, data: bytes) -> bool:
        host, kind, recorded = self._host, Kind(data[KIND_OFFSET]), self.next_item()
        sent = frames_from(self.track, Sender.Coordinator)
        earlier, fault = sent[: self.frames_sent], None
        if recorded == data:
            if sent[self.frames_sent + 1 :][:1] == [data] and may_repeat(self.track):
                fault = WireFault("repeat", kind, occurrence_of(kind, earlier))
        elif type(recorded) is bytes:
            fault = next(damages(data, [], recorded))._replace(occurrence=occurrence_of(kind, earlier))
        elif recorded == Close(Closing.Half_Closed):
            fault = WireFault("cut", kind, occurrence_of(kind, earlier))
        elif host.choose(0, 1):
            fault = WireFault("drop", kind, occurrence_of(kind, earlier))
        if fault is None:
            return False
        host.process = self
        host.happens(None, fault=fault)
        for piece in fault.apply(data):
            if piece.data and type(self.next_item()) is bytes:
                self.frames_sent += 1
                host.take()
            if piece.closes and self.next_item() == Close(Closing.Half_Closed):
                host.take()
        return True

    def refuse(self, sent: bytes | Descriptor, kind: Kind | None) -> NoReturn:
        """The capture lacks what is being sent. A send that fails is not recorded."""
        host = self._host
        host.process = self
        if self._is_told_all and self._is_gone(self._eof):
            host.happens(Cause.Failed_Send, kind)
            raise BrokenPipeError(EPIPE, "Broken pipe")
        host.fail(sent, self)

    def close(self) -> None:
        host, close = self._host, self._close
        if self.is_closed:
            return
        self.is_closed, host.is_waiting, host.is_readable = True, False, False
        if not self.track.has_frames and (close or not host.life.is_fully_seen):
            return
        if close is host.action and close:
            host.take()
        elif (host.life.is_fully_seen and host.action) or not self._is_told_all:
            host.fail(Close(), self)
        elif close:
            host.excuse(close)

    def kill(self, killer: Killer) -> None:
        host, end = self._host, self._exit
        if not self._is_told_all:
            host.fail(_KILLED, self)
        self.is_killed = True
        if end and end.is_action:
            host.excuse(end)

    def poll(self) -> Exit | None:
        host, end = self._host, self._exit
        if self.is_killed:
            return _KILLED
        if host.is_peeking or host.is_waiting:
            return None
        how = end.item if end and type(end.item) is Exit else None
        if host.is_reconciling:
            if not self._is_told_all or not self._is_gone(end if how else self._eof):
                return None
            host.process = self
            host.happens(Cause.Death_Noticed)
            return how or Exit(1)
        host.process = self
        if how is None and self.track.may_end_unseen:
            return Exit(0)  # as the checker does, take the last reply for a clean exit
        if end and self._is_gone(end, is_awaited=True):
            host.passes(end)
            if how and how.signal:
                host.happens(None)
            return how
        host.is_waiting = True
        return None

    def _is_gone(self, end: Packet | None, is_awaited: bool = False) -> bool:
        """Has the coordinator learnt of this end? A recorder may log it after the coordinator's reaction."""
        host = self._host
        if end is None:
            shows_no_end = self.track.may_end_unseen and self.track.recorder not in _SEE_EVERY_END
            return shows_no_end and host.action is not None and host.choose(0, 2) == 1
        if end.at < host.limit:
            is_own_doing = type(end.item) is Exit and end.item.killer is Killer.Unknown  # or may be
            return host.choose(0, 0 if is_own_doing else 1) == 0
        if host.action is not self._close and host.action is not end:
            return False
        if type(end.item) is Exit and (end.item.signal or is_awaited) and end.item.killer is Killer.Other:
            return host.choose(1, 0) == 1
        return host.choose(0, 2 if end.is_action else 1) == 1


class _CapabilityLane:
    def __init__(self, host: "RecordedHost", process: RecordedProcess) -> None:
        self._host, self._process = host, process

    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        host, process = self._host, self._process
        recorded, sent = process.next_item(), Descriptor(len(carried), carried[0], marker)
        if recorded not in (sent, sent._replace(carried=Carried.Unknown)):
            if type(recorded) is not Descriptor or process.track not in host.damageable:
                process.refuse(sent, None)
            host.happens(
                None, fault=DescriptorFault((recorded.carried,) * recorded.descriptors, recorded.marker)
            )
        host.take()

    def receive(self) -> None: ...
    def watch(self) -> None: ...
    def shutdown_write(self) -> None: ...
    def close(self) -> None: ...
