"""The independent agent with bugs that need a fuzzer: `buggy_agent.py [BUG...] --flyology-...`.

Each says on stderr when it fires, so that a benchmark can tell a bug that was met from one that was noticed.
"""

import os
import struct
import sys
import time

sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "real"))
import planted_agent as agent
from planted_agent import ACK, CANCEL, COMPENSATION, DRAIN, DRAINED, FAILURE, PROMOTE, PROVISION, READY, START

kinds, sent = [], []
provision = {"epoch": 0, "role": 0, "digest": b"", "split": False}
faithful_read, faithful_receive, faithful_send = agent.read, agent.receive, agent.send
faithful_listener = agent.take_listener


def fires(bug, condition=True):
    if condition and bug in agent.traits:
        os.write(2, f"fired: {bug}\n".encode())
        return True
    return False


def hang():
    time.sleep(60)


def crash():
    os.kill(os.getpid(), 11)


def read(size):
    if size != agent.HEAD.size:
        return faithful_read(size)
    waiting = agent.control.recv(4096, agent.socket.MSG_PEEK) if agent.traits & PEEKING else b""
    if fires("split-inside-length", len(waiting) == 41 and START in kinds):
        crash()
    if fires("refuses-split-provision", len(waiting) == 60):
        provision["split"] = True
    header = faithful_read(size)
    fields = list(agent.HEAD.unpack(header))
    due, kind, sequence, length = agent.counts["in"] + 1, fields[2], fields[7], fields[8]
    if fires("drops-second-frame", kind == PROMOTE and len(waiting) > size + length):
        agent.control.recv(len(waiting) - size - length)
    if fires("sequence-16-bits", sequence != due and sequence & 0xFFFF == due and READY in sent):
        fields[7] = due
    if fires("obeys-repeated-promote", sequence == due - 1 and kind == PROMOTE == kinds[-1]):
        agent.counts["in"] -= 1
    upgrade = agent.authority[1]
    if fires("upgrade-as-float", fields[5] != upgrade and float(fields[5]) == float(upgrade)):
        fields[5] = upgrade
    if fires("last-reserved-byte", kind == CANCEL and fields[9][-1] and not any(fields[9][:-1])):
        fields[9] = b""
    return agent.HEAD.pack(*fields)


def receive():
    try:
        kind, payload = faithful_receive()
    except agent.Poison:
        if fires("poison-exits-0-when-active", PROMOTE in kinds):
            os._exit(0)
        raise
    kinds.append(kind)
    if provision["split"]:
        raise agent.Refusal("short provision")
    if kind == PROVISION and len(payload) == 64:
        provision["epoch"], provision["digest"], provision["role"] = struct.unpack(">16xQ32sB7x", payload)
    if fires("long-hello", kind == agent.HELLO and len(payload) > 1000):
        crash()
    if fires("full-cancel", kind == CANCEL and len(payload) == 2048 and READY in sent):
        crash()
    if fires("drain-of-255", kind == DRAIN and len(payload) == 255 and PROMOTE in kinds):
        hang()
    if fires("promote-200", kinds.count(PROMOTE) == 200):
        raise agent.Refusal("too many promotions")
    if fires("fenced-commit", kind == 16 and provision["role"] == 2 and READY in sent):
        kind = PROMOTE
    return kind, payload


def send(kind, payload=b""):
    if kind == READY and fires("epoch-32-bits", provision["epoch"] >> 32):
        payload = bytes(4) + payload[4:]
    if kind == READY and fires(
        "digest-as-text", b"\0" in payload[9:] and any(payload[9:].partition(b"\0")[2])
    ):
        payload = (payload[:9] + payload[9:].partition(b"\0")[0]).ljust(40, b"\0")
    if kind == COMPENSATION and fires("shadow-uncompensated", provision["role"] == 4):
        return
    if kind == DRAINED and fires("signed-candidate", agent.authority[2] >> 63 and PROMOTE in kinds):
        crash()
    if kind == ACK and fires("reply-sequence-8-bits", agent.counts["out"] == 255):
        agent.counts["out"] = -1
    faithful_send(kind, payload)
    sent.append(kind)
    if kind == COMPENSATION and fires("cancel-active-exit", provision["role"] == 3 and PROMOTE in kinds):
        os._exit(3)
    if kind == FAILURE and fires("lingers-after-second-start", kinds.count(START) == 2):
        hang()


def take_listener():
    try:
        return faithful_listener()
    except agent.Refusal as refusal:
        if fires("pipe-crashes", "not a socket" in str(refusal)):
            crash()
        raise


PEEKING = {"split-inside-length", "drops-second-frame", "refuses-split-provision"}
agent.read, agent.receive, agent.send, agent.take_listener = read, receive, send, take_listener
agent.run()
