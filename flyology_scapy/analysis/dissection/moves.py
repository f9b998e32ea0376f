"""Remember what `Channel` answers. Channels come in few states, so each step is judged once."""

from collections.abc import Hashable
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple

from flyology_scapy.analysis.check.channel import Breach, Channel
from flyology_scapy.analysis.dissection.lanes import NAME, Lane
from flyology_scapy.capture.events import Close, Exit, decode_event
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.conversation import IDLE
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.replies import ANSWERS
from flyology_scapy.protocol.wire import Kind, Sender

MAXIMUM_MOVES = 20_000  # remembered at once

# All of a channel but the values that differ from one transaction to the next, and its one list.
_SHARED = tuple(slot for slot in Channel.__slots__ if slot not in ("authority", "proof", "expected"))
_shared_of = attrgetter(*_SHARED)


class Link(IntEnum):
    """A frame's part in the pairing of requests and replies."""

    Nothing = 0
    Command = 1
    Answers_Latest = 2
    Answers_Earlier = 3


class Node:
    """A state that channels share. `commands` has the kinds of the last two, latest first."""

    __slots__ = ("commands", "expected", "moves", "phase", "shared", "state")

    def __init__(self, channel: Channel, commands: tuple[int, int]) -> None:
        self.shared, self.expected, self.commands = _shared_of(channel), tuple(channel.expected), commands
        self.state, self.phase = channel.positions[0].state, channel.phase
        self.moves: dict[Hashable, Move] = {}


class Move(NamedTuple):
    node: Node
    phase: Phase
    link: int
    is_plain: bool  # nothing below applies, and the phase needs no other channel
    breach: Breach | None  # only if it is news
    ending: Close | Exit | None


class Moves:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._judged = 0

    def start(self, recorder: Recorder, is_named: bool) -> Node:
        return self._nodes.get((recorder, is_named)) or self._nodes.setdefault(
            (recorder, is_named), Node(Channel(recorder), (0, 0))
        )

    def judge(self, lane: Lane, sender: Sender, is_event: bool, data: bytes) -> Move:
        """Ask `Channel`. The lane learns its name and its proof; the caller moves it."""
        self._judged += 1
        if self._judged % MAXIMUM_MOVES == 0:
            for node in self._nodes.values():
                node.moves.clear()
            self._nodes.clear()
        before, channel = lane.node, _channel_of(lane)
        commands, link, ending = before.commands, Link.Nothing, None
        if is_event:
            event = decode_event(data)
            breach = channel.event(sender, event)
            ending = event if isinstance(event, Close | Exit) else None
        else:
            frame, breach = channel.frame(sender, data)
            if frame and sender is Sender.Coordinator:
                commands, link = (frame.kind, commands[0]), Link.Command
            elif frame:
                link = _link_of_reply(frame.kind, before)
        news = breach if breach and channel.is_news(breach) else None
        lane.proof = channel.proof
        if channel.authority and not lane.name:
            lane.name = NAME.pack(*channel.authority)
            lane.label = lane.label[: -NAME.size] + lane.name
        key = (_shared_of(channel), *channel.expected, commands, bool(lane.name))
        node = self._nodes.get(key) or self._nodes.setdefault(key, Node(channel, commands))
        is_plain = not (news or ending or node.phase is Phase.Draining_Previous)
        return Move(node, node.phase, int(link), is_plain, news, ending)


def _channel_of(lane: Lane) -> Channel:
    channel = Channel.__new__(Channel)
    for slot, value in zip(_SHARED, lane.node.shared, strict=True):
        setattr(channel, slot, value)
    channel.expected, channel.proof = list(lane.node.expected), lane.proof
    channel.authority = Authority._make(NAME.unpack(lane.name)) if lane.name else None
    return channel


def _link_of_reply(kind: Kind, before: Node) -> Link:
    if kind is Kind.Failure_Message and before.state in IDLE:
        return Link.Nothing
    latest, earlier = (command in ANSWERS.get(kind, ()) for command in before.commands)
    return Link.Answers_Latest if latest else Link.Answers_Earlier if earlier else Link.Nothing
