"""An agent that shares no code with ours: `planted_agent.py [TRAIT...] --flyology-...`.

With no trait it behaves as Flyology's does, and serves as Flyology's example: one byte in, one byte out.
"""

import os
import select
import socket
import struct
import sys
import threading
import time

HELLO, PROVISION, EXPECT, CAP_READY, ADOPTED, PREPARED, _, READY, START, CANCEL = range(1, 11)
REVOKED, DRAINED, COMPENSATION, PROMOTE, DRAIN, _, FAILURE, SHUTDOWN, ACK = range(11, 20)
HEAD = struct.Struct(">4sHBBQQQQH6s")

traits = {word for word in sys.argv[1:] if not word.startswith("--")}
flags = dict(word.split("=") for word in sys.argv[1:] if word.startswith("--"))
authority = tuple(int(flags[f"--flyology-{name}"]) for name in ("coordinator", "upgrade", "candidate"))
control, capability = socket.socket(fileno=3), socket.socket(fileno=4)
counts = {"in": 0, "out": 0}


class Refusal(Exception):
    pass


class Poison(Exception):
    pass


def send(kind, payload=b""):
    counts["out"] += 2 if "skips-sequence" in traits and kind == DRAINED else 1
    try:
        control.sendall(
            HEAD.pack(b"FLYU", 1, kind, 0, *authority, counts["out"], len(payload), b"") + payload
        )
    except OSError as error:
        raise Poison from error


def read(size):
    data = b""
    while len(data) < size:
        try:
            part = control.recv(size - len(data))
        except OSError:
            part = b""
        if not part and "spins-at-eof" in traits:
            continue
        data += part
        if not part or (len(data) < size and "needs-whole-frames" in traits):
            raise Poison
    return data


def receive():
    magic, version, kind, reserved, *named, sequence, length, tail = HEAD.unpack(read(HEAD.size))
    if length > 2048 and "crashes-on-oversized" in traits:
        os.kill(os.getpid(), 11)
    if magic != b"FLYU" and "any-magic" not in traits:
        raise Refusal("bad magic") if "reports-poison" in traits else Poison
    if version != 1 and not (version > 1 and "newer-version" in traits):
        raise Poison
    if reserved or (any(tail) and "any-reserved" not in traits):
        raise Poison
    if not 1 <= kind <= 19 or length > 2048 + ("one-byte-over" in traits):
        raise Poison
    payload = read(length)
    counts["in"] += 1
    compared = 2 if "any-candidate" in traits else 3
    if tuple(named[:compared]) != authority[:compared]:
        raise Poison
    if "narrow-sequence" in traits:
        sequence &= 0xFFFFFFFF
    if sequence != counts["in"] and not (sequence > counts["in"] and "allows-gaps" in traits):
        raise Poison
    if "strict" in traits and (kind == SHUTDOWN or (payload and kind != PROVISION)):
        raise Refusal("no coordinator sends that")
    return kind, payload


def expect(wanted):
    kind, payload = receive()
    if kind != wanted:
        raise Refusal(f"wanted kind {wanted}, got {kind}")
    return payload


def hook(seconds=0.3):
    time.sleep(seconds * ("slow" in traits))


def take_provision():
    payload = expect(PROVISION)
    if len(payload) != 64:
        raise Refusal("provision length")
    signature, schema, epoch, digest, role, padding = struct.unpack(">QQQ32sB7s", payload)
    if not (signature and schema and epoch) or any(padding) or not (1 <= role <= 4 or "any-role" in traits):
        raise Refusal("provision value")
    if "picky" in traits and (signature, epoch, role) != (99, 3, 2):
        raise Refusal("incompatible \x1b[31mimage")
    time.sleep(2.2 * ("slow-prepare" in traits))
    return struct.pack(">Q", epoch) + (bytes(32) if "wrong-proof" in traits else digest)


def take_listener():
    while "strict" in traits and capability not in select.select([control, capability], [], [])[0]:
        raise Refusal("the control lane spoke before the listener came")
    marker, fds, _, _ = socket.recv_fds(capability, 1, 8)
    if marker in (b"", b"\0") or len(fds) != 1 or ("strict" in traits and marker != b"F"):
        raise Refusal("bad handoff")
    try:
        listener = socket.socket(fileno=fds[0])
    except OSError as error:
        raise Refusal("not a socket") from error
    listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    if listener.type != socket.SOCK_STREAM or not (listens or "any-socket" in traits):
        raise Refusal("not a listener")
    return listener


class Server:
    def __init__(self, listener):
        self.listener, self.thread = listener, None
        self.stopping, self.stopper = os.pipe()

    def start(self):
        if not self.thread:
            self.listener.setblocking(False)
            self.thread = threading.Thread(target=self.serve, daemon=True)
            self.thread.start()

    def serve(self):
        served = 0
        while self.stopping not in select.select([self.listener, self.stopping], [], [])[0]:
            try:
                with self.listener.accept()[0] as client:
                    client.settimeout(1)
                    served += 1
                    if (
                        client.recv(1)
                        and "mute" not in traits
                        and not ("drops" in traits and served % 3 == 0)
                    ):
                        client.send(b"1")
            except OSError:
                pass

    def stop(self):
        if self.thread:
            os.write(self.stopper, b".")
            self.thread.join()
            hook()


def withdraw(server):
    send(DRAINED if "swaps-withdrawal" in traits else REVOKED)
    server.stop()
    send(REVOKED if "swaps-withdrawal" in traits else DRAINED)
    hook()
    if "no-compensation" not in traits:
        send(
            COMPENSATION,
            b"\7" if "bad-compensation" in traits else b"\5" if {"slow", "irreversible"} & traits else b"\3",
        )


def becomes_ready(server):
    """False if Cancel comes first."""
    server.start()
    wait = None if "never-ready" in traits else 0.3 * ("slow" in traits)
    if "ready-at-once" not in traits and select.select([control], [], [], wait)[0]:
        if receive()[0] != CANCEL:
            raise Refusal("command during readiness")
        return False
    return True


def obey(server, proof):
    started = False
    while True:
        kind, _ = receive()
        if kind == START:
            try:
                if started and "starts-twice" not in traits:
                    raise Refusal("started already")
                started = True
                if not becomes_ready(server):
                    return withdraw(server)
            except Refusal as refusal:
                withdraw(server)
                return send(FAILURE, str(refusal).encode())
            if "omits-ready" not in traits:
                send(READY, proof)
        elif kind == PROMOTE and (started or "promotes-unready" in traits):
            hook()
            while "hangs-on-promote" in traits:
                time.sleep(60)
            send(ACK)
        elif kind == CANCEL and not started and "refuses-cancel" not in traits:
            return send(ACK)
        elif kind == CANCEL and started:
            return withdraw(server)
        elif kind in (DRAIN, SHUTDOWN):
            server.stop()
            send(DRAINED)
            while "lingers" in traits:
                time.sleep(60)
            return os._exit(1 if "fails-after-drain" in traits else 0)
        elif "ignores-unexpected" not in traits:
            raise Refusal("")


def misbehave_at_start():
    if "forks" in traits and os.fork() == 0:
        time.sleep(60)
        os._exit(0)
    if path := os.environ.get("PLANTED_PIDS"):
        with open(path, "a") as file:
            print(os.getpid(), file=file)
    while "floods-output" in traits:
        os.write(1, b"x" * 65536)
    while "floods-lane" in traits:
        control.sendall(b"x" * 65536)
    for _ in range(64 * ("chatty" in traits)):
        os.write(2, b"chat\n" * 4096)


def main():
    misbehave_at_start()
    try:
        expect(HELLO)
        send(ACK)
        proof = take_provision()
        if expect(EXPECT) and "any-expect-payload" not in traits:
            raise Refusal("payload")
        send(CAP_READY)
        if "adopts-early" in traits:
            send(ADOPTED)
        server = Server(take_listener())
        if "serves-early" in traits:
            server.start()
        if "adopts-early" not in traits:
            send(ADOPTED)
        send(PREPARED, proof)
        obey(server, proof)
    except Refusal as refusal:
        if "refuses-silently" not in traits:
            send(FAILURE, str(refusal).encode())
        return 0 if "exits-0-on-refusal" in traits else 1
    return 0


def run():
    try:
        os._exit(main())
    except Poison:
        os._exit(1)


if __name__ == "__main__":
    run()
