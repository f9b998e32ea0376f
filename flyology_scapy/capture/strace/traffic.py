"""Sends and receives: on lanes that the log showed being made, and on lanes known only by their frames."""

import re
from struct import Struct

from flyology_scapy.capture.events import Carried, Closing, Descriptor, Killer, Running, SendFailed, Spawn
from flyology_scapy.capture.strace.channels import Channels
from flyology_scapy.capture.strace.descriptors import Descriptors
from flyology_scapy.capture.strace.model import Image, Process, Socket, remember
from flyology_scapy.capture.strace.processes import Processes
from flyology_scapy.capture.strace.syntax import (
    DESCRIPTOR,
    FILE_OR_SOCKET,
    SENDS,
    Call,
    data_of,
    inodes_of,
    length_of,
    rights_of,
)
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import (
    CAPABILITY_FD,
    CONTROL_FD,
    KIND_OFFSET,
    MAGIC,
    VERSION,
    Kind,
    Sender,
    sender_of,
)

# As much of a header as strace shows by default: magic, version, kind and authority.
_OPENING = Struct(">4sHBxQQQ")
_STARTS_LIKE_A_FRAME = re.compile(rb'[^"]{0,120}"(?:F|\\x46)')
_KINDS = frozenset(Kind)
_OTHER_SIDE = (Sender.Agent, Sender.Coordinator)
_COORDINATOR, _AGENT = Sender
_MAXIMUM_SUSPECT_CALLS = 8


def _opening(data: bytes) -> tuple[int, Authority] | None:
    if len(data) < _OPENING.size:
        return None
    magic, version, kind, *authority = _OPENING.unpack_from(data)
    valid = magic == MAGIC and version == VERSION and kind in _KINDS and all(authority)
    return (kind, Authority(*authority)) if valid else None


def peer_is_gone(call: Call) -> bool:
    """An end of file, or a call that failed as it does when the other end is closed."""
    if call.result == 0:
        return call.name not in SENDS and b'"", 0' not in call.args
    return call.note.startswith((b" EPIPE", b" ECONNRESET"))


def _is_failed_send(call: Call) -> bool:
    return call.name in SENDS and peer_is_gone(call)


def _ends_with(call: Call, start: int, frame: bytes) -> bool:
    """Whether the bytes that a read got end as this frame does."""
    data = data_of(call, start, length_of(call))
    return data.endswith(frame) or frame.endswith(data)


class Traffic:
    def __init__(
        self, channels: Channels, processes: Processes, descriptors: Descriptors, shown: set[bytes]
    ) -> None:
        self._channels = channels
        self._processes = processes
        self._descriptors = descriptors
        self._shown = shown
        self._suspects: dict[tuple[int, int], list[Call]] = {}

    def moved(self, process: Process, call: Call) -> None:
        if not (found := DESCRIPTOR.match(call.args)):
            return
        fd, description = int(found[1]), found[2]
        socket = self._descriptors.find(process, fd, description)
        if not description and socket and socket.image and b"close" not in self._shown:
            socket = self._unless_reused(process, fd, socket, call)
        if not (socket and socket.image):
            if (socket and socket.foreign) or not ((call.result or 0) > 0 or _is_failed_send(call)):
                return
            if description and not inodes_of(description):
                return
            if not (socket := self._recognise(process, fd, socket, call, found.end())):
                return
        self._on_lane(process, socket, call, found.end())

    def _on_lane(self, process: Process, socket: Socket, call: Call, start: int) -> None:
        image, side, result = socket.image, socket.side, call.result
        assert image
        if socket.user is not process:
            self._note_user(process, socket, image)
        flows = image.control if socket.is_control else image.capability
        sending = call.name in SENDS
        if not sending and side is _COORDINATOR:
            image.coordinator.reads_shown = True
        if result is None or result <= 0:
            if result is None and sending and b"ERESTART" not in call.note:
                flows[side].sends_shown, flows[side].cut_off = False, True
            elif peer_is_gone(call):
                self._met_closed_lane(image, socket, call, start)
            return
        length = length_of(call)
        if sending:
            flow = flows[side]
            flow.sends_shown, flow.emptied = True, False
            flow.unread += length
            known = 0
        else:
            if call.args.find(b"MSG_PEEK", -60) >= 0:
                return
            side = _OTHER_SIDE[side]
            flow = flows[side]
            known = flow.unread
            flow.unread = known - length if known > length else 0
            if flow.sends_shown or known >= length:
                if known == length and side is _AGENT and socket.is_control:
                    self._took_all_that_was_sent(image, call, start)
                return
        data = data_of(call, start, length)[known:]
        if socket.is_control:
            self._channels.data(image, side, data, length - known)
            if side is _AGENT and not sending:
                self._channels.emptied(image)
        else:
            rights = rights_of(call)
            carried = Carried.Unknown
            if rights and (sending or rights[0][1]):
                carried = self._descriptors.carried(process, int(rights[0][0]), rights[0][1])
            self._channels.descriptor(image, side, Descriptor(min(len(rights), 0xFFFF), carried, data))

    def _took_all_that_was_sent(self, image: Image, call: Call, start: int) -> None:
        # The count proves nothing where the read may have got an earlier frame of the same length.
        if not image.joined_late or _ends_with(call, start, image.unconfirmed_reply):
            self._channels.emptied(image)

    def _met_closed_lane(self, image: Image, socket: Socket, call: Call, start: int) -> None:
        if socket.is_control:
            self._peer_gone(image, _OTHER_SIDE[socket.side])
        if socket.side is _AGENT:
            return
        if call.name not in SENDS:
            if socket.is_control:
                self._channels.end_of_file(image)
        elif not socket.is_control:
            self._channels.event(image, _COORDINATOR, SendFailed(0))
        else:
            frame = image.control[_COORDINATOR].decoder.pending + data_of(call, start, _OPENING.size)
            if len(frame) > KIND_OFFSET and frame[KIND_OFFSET] in _KINDS:
                self._channels.event(image, _COORDINATOR, SendFailed(frame[KIND_OFFSET]))

    def _note_user(self, process: Process, socket: Socket, image: Image) -> None:
        socket.user = process
        if socket.side is _AGENT:
            socket.flows[_AGENT].maybe_closed = False
            if not process.image:
                self._processes.place(process, image)
        elif not process.image:
            image.greeted |= socket.is_control
            self._processes.join(process, image.coordinator)

    def _peer_gone(self, image: Image, peer: Sender) -> None:
        flow = image.control[peer]
        if flow.maybe_closed:
            self._channels.close(image, peer, Closing.Closed)
        elif peer is _AGENT and not flow.closed and image.killer is None:
            # It is dying already, so a kill that follows is not the cause; unless it closed the lane unseen.
            image.killer = Killer.Other if image.processes and b"close" in self._shown else Killer.Unknown

    def _unless_reused(self, process: Process, fd: int, socket: Socket, call: Call) -> Socket | None:
        """In a log without `close`, a descriptor is a lane until its use says otherwise."""
        image = socket.image
        assert image
        reused = socket.side is _AGENT and process.coordinator is image.coordinator
        if not reused and call.name in SENDS and (call.result or 0) > 0:
            opening = _opening(data_of(call, 0, _OPENING.size))
            greets = opening and opening[0] == Kind.Hello and opening[1] != image.authority and image.greeted
            reused = bool(image.ended or greets or not (socket.is_control or b"SCM_RIGHTS" in call.args))
        if reused:
            del process.sockets[fd]
        return None if reused else socket

    def _recognise(
        self, process: Process, fd: int, socket: Socket | None, call: Call, start: int
    ) -> Socket | None:
        """Bind a descriptor to a lane by what crosses it."""
        if process.image and process.certain and socket and socket.carried is Carried.Not_Listening:
            return None  # a pair that the image made for itself, as a tap does
        has_failed = _is_failed_send(call)
        if call.name.endswith(b"msg") and (call.result == 1 or has_failed) and b"SCM_RIGHTS" in call.args:
            return self._recognise_capability(process, fd, socket, call.name in SENDS)
        if not _STARTS_LIKE_A_FRAME.match(call.args, start):
            return None
        is_socket = socket is not None or call.name not in FILE_OR_SOCKET
        data = data_of(call, start, _OPENING.size if has_failed else length_of(call))
        if not (lane := self._control_lane_of(process, fd, call, data, is_socket)):
            return None
        socket = process.sockets[fd] = socket or Socket()
        socket.bind(*lane)
        for earlier in self._suspects.pop((call.pid, fd), ()):
            self._channels.call = earlier
            self._on_lane(process, socket, earlier, 0)
        self._channels.call = call
        return socket

    def _control_lane_of(
        self, process: Process, fd: int, call: Call, data: bytes, is_socket: bool
    ) -> tuple[Image, Sender] | None:
        sending = call.name in SENDS
        ungreeted = self._ungreeted(process) if sending else None
        if not (opening := _opening(data)):
            if not (is_socket and MAGIC.startswith(data[: len(MAGIC)])):
                return None
            if len(data) < min(length_of(call), _OPENING.size):
                self._channels.note_cut()
            return (ungreeted, _COORDINATOR) if ungreeted else None
        kind, authority = opening
        side = sender_of(kind) if sending else _OTHER_SIDE[sender_of(kind)]
        image = self._channels.by_authority.get(authority)
        if process.image and (side is _COORDINATOR or image is not process.image):
            process.image.relayed |= image is process.image
            return None
        if side is _AGENT:
            if _is_failed_send(call) and not image:
                return None  # it gives no record that would name the channel
            if image and (image.relayed or process.coordinator is image.coordinator):
                return None
            stranger = image and image.processes and process.certain and not process.image
            image = None if stranger else image
            expected = image and fd == CONTROL_FD and not (process.certain and sending)
        else:
            stranger = image and process.certain and image.coordinator.process not in (None, process)
            image = None if stranger else image
            expected = image and not image.greeted
        if not (is_socket or expected or self._is_two_way(fd, call)):
            return None
        return image or (side is _COORDINATOR and ungreeted) or self._discover(process, side, opening), side

    def _recognise_capability(
        self, process: Process, fd: int, socket: Socket | None, sending: bool
    ) -> Socket | None:
        if sending:
            image = process.coordinator.awaiting_listener if process.coordinator else None
        else:
            image = (
                process.image if fd == CAPABILITY_FD and process.image and not process.image.relayed else None
            )
        if image is None:
            return None
        socket = process.sockets[fd] = socket or Socket()
        socket.bind(image, _COORDINATOR if sending else _AGENT, is_control=False)
        return socket

    def _is_two_way(self, fd: int, call: Call) -> bool:
        """`read` and `write` work on files too. Only a lane has both peers' frames, one each way."""
        suspects = self._suspects.get((call.pid, fd), [])
        if suspects and (suspects[-1].name in SENDS) != (call.name in SENDS):
            first, second = (_opening(data_of(each, 0, _OPENING.size)) for each in (suspects[-1], call))
            if first and second and first[1] == second[1] and sender_of(first[0]) != sender_of(second[0]):
                return True
            suspects = []
        remember(self._suspects, (call.pid, fd), [*suspects[-_MAXIMUM_SUSPECT_CALLS:], call])
        return False

    def _ungreeted(self, process: Process) -> Image | None:
        """The image just started, if the coordinator's end of its lane was moved unseen."""
        latest = next(reversed(process.coordinator.images), None) if process.coordinator else None
        if not latest or latest.greeted or latest.joined_late:
            return None
        return latest if latest.killer is None and latest.processes else None

    def _discover(self, process: Process, side: Sender, opening: tuple[int, Authority]) -> Image:
        kind, authority = opening
        coordinator = self._channels.coordinator_of(
            process if side is _COORDINATOR else None, authority, process
        )
        image = self._channels.new_image(coordinator, authority)
        image.joined_late = kind != Kind.Hello
        child = process.last_child
        if side is _COORDINATOR and kind == Kind.Hello and child and not child.image:
            self._processes.place(child, image)  # the log shows its fork, but not its exec
        if _is_failed_send(self._channels.call):  # so no frame will name the channel
            if image.joined_late:
                self._channels.event(image, _AGENT, Running(*authority))
            else:
                pid = child.pid if child and child.image is image else 0
                self._channels.event(image, _COORDINATOR, Spawn(*authority, pid, b""))
        return image
