"""A small coordinator and agent, as real processes. They share no code with the product.

    mock_peers.py coordinator STYLE AGENT...    reads operations from stdin, and answers each with a line
    mock_peers.py agent STYLE

STYLE says which calls move the bytes: send, write, vector, message, or bytewise.
"""

import os
import signal
import socket
import struct
import sys
import threading

HELLO, PROVISION, EXPECT, CAPABILITY_READY, ADOPTED, PREPARED = 1, 2, 3, 4, 5, 6
READY, START_CANARY, DRAINED, PROMOTE, DRAIN, ACKNOWLEDGMENT = 8, 9, 12, 14, 15, 19
DIGEST = b'"\\ ) = 5\n<unfinished ...>\xff\x000\r'.ljust(32, b"\\")  # all that could confuse a parser
PROOF = struct.pack(">Q", 1) + DIGEST
PROVISIONED = struct.pack(">QQ", 1, 1) + PROOF + b"\x01" + bytes(7)


def frame(kind, upgrade, sequence, payload=b""):
    return (
        struct.pack(">4sHBxQQQQH6x", b"FLYU", 1, kind, 17, upgrade, upgrade, sequence, len(payload)) + payload
    )


class Channel:
    def __init__(self, control, upgrade, style):
        self.control, self.upgrade, self.style, self.sequence = control, upgrade, style, 0

    def send(self, kind, payload=b""):
        self.sequence += 1
        data = frame(kind, self.upgrade, self.sequence, payload)
        if self.style == "write":
            os.write(self.control.fileno(), data)
        elif self.style == "vector":
            os.writev(self.control.fileno(), [data[:40], data[40:]])
        elif self.style == "message":
            self.control.sendmsg([data[:48], data[48:]])
        else:
            size = 7 if self.style == "bytewise" else len(data)
            for at in range(0, len(data), size):
                self.control.send(data[at : at + size])

    def _read(self, size):
        data = b""
        while len(data) < size:
            plain = self.style in ("write", "vector")
            part = (
                os.read(self.control.fileno(), size - len(data))
                if plain
                else self.control.recv(size - len(data))
            )
            if not part:
                raise EOFError
            data += part
        return data

    def receive(self):
        header = self._read(48)
        self._read(int.from_bytes(header[40:42]))
        return header[6]


def agent(style, *arguments):
    channel = Channel(socket.socket(fileno=3), int(arguments[-1].partition("=")[2]), style)
    try:
        while (kind := channel.receive()) != DRAIN:
            if kind in (HELLO, PROMOTE):
                channel.send(ACKNOWLEDGMENT)
            elif kind == START_CANARY:
                worker = threading.Thread(target=channel.send, args=(READY, PROOF))
                worker.start()
                worker.join()
            elif kind == EXPECT:
                channel.send(CAPABILITY_READY)
                socket.recv_fds(socket.socket(fileno=4), 1, 1)
                channel.send(ADOPTED)
                channel.send(PREPARED, PROOF)
    except (EOFError, OSError):
        os._exit(1)
    channel.send(DRAINED)
    os._exit(0)


def spawn(argv, upgrade, environment=None, **options):
    """Start an image as Flyology does. Gives its pid and the coordinator's ends of the lanes."""
    import fcntl

    ours, theirs = [], []
    for _ in range(2):
        for end, ends in zip(socket.socketpair(), (ours, theirs), strict=True):
            with end:
                ends.append(socket.socket(fileno=fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10)))
    flags = [f"--flyology-{name}={upgrade}" for name in ("upgrade", "candidate")]
    actions = [(os.POSIX_SPAWN_DUP2, end.fileno(), fd) for end, fd in zip(theirs, (3, 4), strict=True)]
    actions += options.pop("file_actions", [])
    argv = [*map(str, argv), "--flyology-coordinator=17", *flags]
    with theirs[0], theirs[1]:
        return os.posix_spawn(
            argv[0], argv, environment or {}, file_actions=actions, setpgroup=0, **options
        ), *ours


class Image(Channel):
    def __init__(self, argv, upgrade, style, listener):
        self.pid, control, self.capability = spawn(argv, upgrade)
        super().__init__(control, upgrade, style)
        self.ask(HELLO)
        self.send(PROVISION, PROVISIONED)
        self.ask(EXPECT)
        socket.send_fds(self.capability, [b"F"], [listener.fileno()])
        self.receive()
        self.receive()

    def ask(self, kind):
        self.send(kind)
        self.receive()

    def drain(self):
        self.ask(DRAIN)
        os.waitpid(self.pid, 0)
        self.control.close()

    def discard(self):
        os.kill(-self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.control.close()


def coordinator(style, *argv):
    listener = socket.create_server(("127.0.0.1", 0))
    active = None
    for upgrade, operation in enumerate(map(str.strip, sys.stdin), 1):
        if operation in ("upgrade", "prepare"):
            candidate = Image(argv, upgrade, style, listener)
        if operation in ("upgrade", "promote"):
            candidate.ask(START_CANARY)
            candidate.ask(PROMOTE)
            if active:
                active.drain()
            active = candidate
        elif operation == "abandon":
            candidate.discard()
        elif operation == "discard":
            Image(argv, upgrade, style, listener).discard()
        elif operation == "shutdown":
            active.drain()
        elif operation == "save":  # not traffic, though it looks like it
            with open("frames.bin", "w+b", buffering=0) as file:
                file.write(frame(HELLO, 1, 1) + b"a secret")
                file.write(frame(ACKNOWLEDGMENT, 1, 1))
                file.seek(0)
                file.read()
        elif operation.startswith("exit"):
            os._exit(int(operation.split()[1]))
        os.write(2, b'{"op": "no newline"}')
        os.write(1, b"%s done\n" % operation.encode())


if __name__ == "__main__":
    {"agent": agent, "coordinator": coordinator}[sys.argv[1]](*sys.argv[2:])
