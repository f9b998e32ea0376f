"""A coordinator that shares no code with ours: `planted_coordinator.py [BUG...] IMAGE`.

It upgrades once, starts a second image, cancels that as a canary, and drains the first. A failure exits 1.
"""

import os
import signal
import socket
import struct
import sys
import time

HELLO, PROVISION, EXPECT, CAP_READY, ADOPTED, PREPARED, _, READY, START, CANCEL = range(1, 11)
REVOKED, DRAINED, COMPENSATION, PROMOTE, DRAIN, _, FAILURE, _, ACK = range(11, 20)
HEAD = struct.Struct(">4sHBBQQQQH6s")
PROOF = struct.pack(">Q", 7) + bytes(range(32))

*bugs, path = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", 0))
children = set()


class Failed(Exception):
    pass


class Image:
    def __init__(self, number):
        self.authority, self.sent, self.received = (17, number, number), 0, 0
        (self.control, control), (self.capability, capability) = socket.socketpair(), socket.socketpair()
        names = zip(("coordinator", "upgrade", "candidate"), self.authority, strict=True)
        argv = [path, *(f"--flyology-{name}={value}" for name, value in names)]
        places = [(os.POSIX_SPAWN_DUP2, control.fileno(), 3), (os.POSIX_SPAWN_DUP2, capability.fileno(), 4)]
        with control, capability:
            self.pid = os.posix_spawn(path, argv, {}, file_actions=places, setpgroup=0)
        children.add(self.pid)

    def send(self, kind, payload=b""):
        self.sent += 2 if kind == CANCEL and "skips-sequence" in bugs else 1
        self.control.sendall(
            HEAD.pack(b"FLYU", 1, kind, 0, *self.authority, self.sent, len(payload), b"") + payload
        )

    def read(self, size):
        data = b""
        while len(data) < size:
            data += (part := self.control.recv(size - len(data)))
            while not part and "hangs-at-eof" in bugs:
                time.sleep(60)
            if not part or (len(data) < size and "needs-whole-frames" in bugs):
                raise Failed("the lane ended")
        return data

    def expect(self, wanted):
        magic, version, kind, reserved, *authority, sequence, length, tail = HEAD.unpack(self.read(HEAD.size))
        if (magic, version, reserved) != (b"FLYU", 1, 0) or any(tail) or length > 2048:
            raise Failed("bad header")
        payload = self.read(length)
        self.received += 1
        if tuple(authority) != self.authority or (sequence != self.received and "any-sequence" not in bugs):
            raise Failed("bad authority or sequence")
        if kind == FAILURE:
            raise Failed(payload.decode(errors="strict" if "strict-utf-8" in bugs else "replace"))
        if kind != wanted:
            raise Failed(f"wanted {wanted}, got {kind}")
        if kind in (PREPARED, READY) and payload != PROOF and not (kind == READY and "any-proof" in bugs):
            raise Failed("wrong proof")
        return payload

    def start_canary(self):
        self.send(HELLO)
        self.expect(ACK)
        self.send(PROVISION, struct.pack(">QQ40sB7x", 0xF1, 1, PROOF, 1))
        self.send(EXPECT)
        self.expect(CAP_READY)
        socket.send_fds(self.capability, [b"F"], [listener.fileno()])
        self.expect(ADOPTED)
        self.expect(PREPARED)
        self.send(START)
        self.expect(READY)

    def wait(self):
        children.remove(self.pid)
        if os.waitpid(self.pid, 0)[1]:
            raise Failed("the image exited badly")


def deploy():
    first = Image(1)
    first.start_canary()
    first.send(PROMOTE)
    first.expect(ACK)
    second = Image(2)
    second.start_canary()
    second.send(CANCEL)
    second.expect(REVOKED)
    second.expect(DRAINED)
    result = second.expect(COMPENSATION)
    if not (len(result) == 1 and 1 <= result[0] <= 6) and "any-compensation" not in bugs:
        raise Failed("bad compensation")
    second.wait()
    first.send(DRAIN)
    first.expect(DRAINED)
    first.wait()


try:
    deploy()
except (Failed, OSError) as error:
    sys.exit(f"failed: {error!r}")
finally:
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
