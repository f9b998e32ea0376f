"""Which kinds answer which command, read from the conversation table."""

from collections.abc import Iterator

from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.wire import AGENT_KINDS, Kind, Sender

_ORDINARY_REPLIES = AGENT_KINDS - {Kind.Failure_Message}


def _said_next(state: State, crossing: State | None = None) -> Iterator[Kind]:
    """All that the agent says from `state` on, without another command.

    What it could already say in `crossing`, the state before the command, is no answer to that command.
    """
    for kind in _ORDINARY_REPLIES:
        row = TABLE.get((state, Sender.Agent, kind))
        if row and (crossing, Sender.Agent, kind) not in TABLE:
            yield kind
            yield from _said_next(row.next_state)


def _exchanges() -> Iterator[tuple[Kind, Kind]]:
    for row in TABLE.values():
        if row.sender is Sender.Coordinator:
            for reply in _said_next(row.next_state, crossing=row.state):
                yield row.kind, reply
                if row.kind is Kind.Drain_Message:
                    yield Kind.Shutdown_Message, reply  # never sent, so not in the table; taken as Drain
    yield Kind.Provision, Kind.Prepared_Message  # the proof of the provision comes one command later


_EXCHANGES = frozenset(_exchanges())

# The commands that a dissector links each reply to. A Failure_Message answers any, unless the coordinator is
# idle.
ANSWERS = {
    reply: {command for command, to in _EXCHANGES if to is reply} for reply in sorted(_ORDINARY_REPLIES)
}
ANSWERS |= {Kind.Prepared_Message: {Kind.Provision}, Kind.Failure_Message: set(Kind)}


def is_reply(reply: int, command: int) -> bool:
    if reply == Kind.Failure_Message:
        return command not in AGENT_KINDS
    return (command, reply) in _EXCHANGES
