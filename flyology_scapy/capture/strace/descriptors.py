"""Which socket each descriptor is, and when a lane's holder closes it."""

import re

from flyology_scapy.capture.events import Carried, Closing
from flyology_scapy.capture.strace.channels import Channels
from flyology_scapy.capture.strace.model import Process, Socket, remember
from flyology_scapy.capture.strace.syntax import DESCRIPTOR, Call, Inodes, inodes_of, unescape
from flyology_scapy.protocol.wire import Sender

_PAIR = re.compile(rb"\[%s, %s\]" % (DESCRIPTOR.pattern, DESCRIPTOR.pattern))
_RANGE = re.compile(rb"(\d{1,10})\D.*?(\d{1,10}|~0)")
_CARRIED = (
    (re.compile(rb"(?:TCP|TCPv6|UNIX-STREAM):\[[^,]*->"), Carried.Not_Listening),
    (re.compile(rb"UDP|NETLINK"), Carried.Not_A_Stream),
    (re.compile(rb"/|pipe:|anon_inode:"), Carried.Not_A_Socket),
)


class Descriptors:
    def __init__(self, channels: Channels, shown: set[bytes]) -> None:
        self._channels = channels
        self._shown = shown
        self._by_inode: dict[int, Socket] = {}

    def find(self, process: Process, fd: int, description: bytes | None) -> Socket | None:
        """What -y says of a descriptor outranks the table, which misses the calls that were filtered out."""
        socket = process.sockets.get(fd)
        if not description:
            return socket
        if not (inodes := inodes_of(description)):
            return socket if socket and socket.foreign else None
        if socket and socket.inode == inodes.own:
            return socket
        if known := self._by_inode.get(inodes.own):
            if socket and socket.image and not (socket.inode or known.image):  # a lane that had no name yet
                known.bind(socket.image, socket.side, socket.is_control)
            socket = known
        else:
            if not socket or socket.inode:
                socket = Socket()
            self.identify(socket, inodes)
        process.sockets[fd] = socket
        return socket

    def identify(self, socket: Socket, inodes: Inodes) -> None:
        """From now on either end is known by its inode, and is a lane if the other is."""
        self._name(socket, inodes.own)
        if inodes.peer and not socket.peer:
            peer = socket.peer = self._by_inode.get(inodes.peer) or Socket()
            peer.peer = socket
            self._name(peer, inodes.peer)
            if bound := socket if socket.image else peer if peer.image else None:
                assert bound.image
                bound.bind(bound.image, bound.side, bound.is_control)

    def _name(self, socket: Socket, inode: int) -> None:
        socket.inode = inode
        remember(self._by_inode, inode, socket)

    def first_argument(self, process: Process, call: Call) -> Socket | None:
        found = DESCRIPTOR.match(call.args)
        return self.find(process, int(found[1]), found[2]) if found else None

    def carried(self, process: Process, fd: int, description: bytes) -> Carried:
        """What a descriptor that is handed over is, where the log proves it."""
        text = unescape(description)
        for pattern, carried in _CARRIED:
            if pattern.match(text):
                return carried
        socket = self.find(process, fd, description)
        return socket.carried if socket else Carried.Unknown

    def created(self, process: Process, call: Call) -> None:
        if call.result is not None and call.result >= 0:
            stream = b"SOCK_STREAM" in call.args
            foreign = not (stream and call.args.startswith((b"AF_UNIX", b"AF_LOCAL")))
            carried = Carried.Unknown if stream else Carried.Not_A_Stream
            process.sockets[call.result] = Socket(foreign=foreign, carried=carried)

    def listening(self, process: Process, call: Call) -> None:
        socket = self.first_argument(process, call)
        if call.result == 0 and socket and socket.carried is Carried.Unknown and b"socket" in self._shown:
            socket.carried, socket.foreign = Carried.Listener, True

    def paired(self, process: Process, call: Call) -> None:
        if call.result != 0 or not (found := _PAIR.search(call.args)):
            return
        stream = b"SOCK_STREAM" in call.args
        carried = Carried.Not_Listening if stream else Carried.Not_A_Stream
        first, second = Socket(not stream, carried), Socket(not stream, carried)
        first.peer, second.peer = second, first
        for socket, fd, description in ((first, found[1], found[2]), (second, found[3], found[4])):
            process.sockets[int(fd)] = socket
            if description and (inodes := inodes_of(description)):
                self._name(socket, inodes.own)

    def duplicated(self, process: Process, call: Call) -> None:
        if (
            call.result is None
            or call.result < 0
            or (call.name[0] == ord("f") and b"F_DUPFD" not in call.args)
        ):
            return
        socket = self.first_argument(process, call)
        replaced = process.sockets.pop(call.result, None)
        if socket:
            process.sockets[call.result] = socket
        if replaced and call.name in (b"dup2", b"dup3"):
            self._released(process, replaced)

    def closed(self, process: Process, call: Call) -> None:
        if found := DESCRIPTOR.match(call.args):
            socket = self.find(process, fd := int(found[1]), found[2])
            process.sockets.pop(fd, None)
            if socket and socket.image and b"EBADF" not in call.note:
                self._released(process, socket)

    def closed_range(self, process: Process, call: Call) -> None:
        if call.result == 0 and b"CLOEXEC" not in call.args and (found := _RANGE.match(call.args)):
            first, last = int(found[1]), 2**32 if found[2] == b"~0" else int(found[2])
            for fd in [fd for fd in process.sockets if first <= fd <= last]:
                self._released(process, process.sockets.pop(fd))

    def shut_down(self, process: Process, call: Call) -> None:
        socket = self.first_argument(process, call)
        if call.result == 0 and socket and socket.image and socket.is_control:
            if b"SHUT_WR" in call.args:
                self._channels.close(socket.image, socket.side, Closing.Half_Closed)
            elif b"SHUT_RDWR" in call.args:
                self._channels.close(socket.image, socket.side, Closing.Closed)

    def _released(self, process: Process, socket: Socket) -> None:
        image = socket.image
        if not (image and socket.is_control) or process.holds(socket):
            return
        if socket.side is Sender.Coordinator:
            if process.coordinator is image.coordinator:
                self._channels.close(image, Sender.Coordinator, Closing.Closed)
        elif process.image is image and not image.ended:
            # The children of the process that uses the lane may have lost their copies to an exec.
            others = (
                other for other in image.processes if socket.user is not process or other is process.parent
            )
            if any(other.holds(socket) for other in others):
                return
            if socket.user or b"fcntl" in self._shown:
                self._channels.close(image, Sender.Agent, Closing.Closed)
            else:
                image.control[Sender.Agent].maybe_closed = True
