"""A channel that the capture joins with a Running event."""

from flyology_scapy.analysis.check.channel import Channel
from flyology_scapy.analysis.check.rules import PAYLOAD_RULES, UNEXPECTED_FRAME, Severity
from flyology_scapy.capture.events import Descriptor, Running
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import START, step
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.wire import Kind, Sender, sender_of

NAME = Authority(17, 2, 2)


def conversations(position=START, frames=()):
    """Every path through the table, with the position at its end."""
    yield frames, position
    for kind in Kind:
        if moved := step(position, sender := sender_of(kind), kind):
            sequence = 1 + sum(sender_of(frame.kind) is sender for frame in frames)
            yield from conversations(moved[0], (*frames, Frame(kind, NAME, sequence)))


def joined(frames):
    channel, breaches = Channel(Recorder.Trace), []
    channel.event(Sender.Agent, Running(*NAME))
    for frame in frames:
        breaches.append(channel.frame(sender_of(frame.kind), encode(frame))[1])
        if frame.kind is Kind.Capability_Ready:
            breaches.append(channel.event(Sender.Coordinator, Descriptor()))
    rules = {breach.rule for breach in breaches if breach and breach.rule.severity is Severity.error}
    return channel, rules - set(PAYLOAD_RULES.values())  # these frames have no payloads


def test_a_running_image_may_be_anywhere_in_any_conversation():
    for frames, position in conversations():
        for first in range(len(frames)):
            channel, errors = joined(frames[first:])
            assert not errors and position in channel.positions, frames[first:]


def test_its_first_frame_places_it():
    _, errors = joined([Frame(Kind.Start_Canary_Message, NAME, 4), Frame(Kind.Capability_Adopted, NAME, 3)])
    assert errors == {UNEXPECTED_FRAME}
