"""What happened, in order: what a recorder would see, and the ground truth that none can."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Literal, NamedTuple

from flyology_scapy.capture.events import Close, Closing, Event, Exit, Unread, encode_event
from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.policy import Command, Phase
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender
from flyology_sim.images import Fault
from flyology_sim.kernel.core import Kernel


class Fact(IntEnum):
    Spawned = 1
    Admitted = 2  # Run_Server began
    Accepting = 3
    Stopped_Accepting = 4
    Quiesced = 5  # Run_Server ended, and every task with it
    Promoted = 6
    Compensating = 7  # Compensate was called
    Compensated = 8  # and returned
    Exited = 9


class Transition(NamedTuple):
    """`command` is None where the coordinator assigns the phase, bypassing the policy."""

    before: Phase
    command: Command | None
    after: Phase


class Fired(NamedTuple):
    """The proof that a fault happened."""

    fault: Fault


class Client:
    """A client is `waiting` in the backlog, `accepted` by `image`, and in the end `served` or `lost`."""

    __slots__ = ("connected_ns", "image", "outcome")

    def __init__(self, connected_ns: int) -> None:
        self.connected_ns = connected_ns
        self.image: int | None = None
        self.outcome: Literal["waiting", "accepted", "served", "lost"] = "waiting"


Item = bytes | Event | Fact | Transition | Fired
Entry = tuple[int, int, Sender, Item]  # time in ns, image (0 for the coordinator), sender, item


class Journal:
    """Entries stay as they are until `records` is asked for, so an unread journal costs little."""

    __slots__ = ("_kernel", "clients", "entries")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.entries: list[Entry] = []
        self.clients: list[Client] = []

    def add(self, image: int, item: Item, sender: Sender = Sender.Agent) -> None:
        self.entries.append((self._kernel.now_ns, image, sender, item))

    def sent(self, image: int, sender: Sender, data: bytes, unread: int = 0) -> None:
        """Bytes written on a control lane. `unread` counts those that wait for their sender to read them."""
        if unread and sender is Sender.Coordinator and Kind.Drain_Message in data[KIND_OFFSET:][:1]:
            self.add(image, Unread(unread), sender)
        self.entries.append((self._kernel.now_ns, image, sender, data))

    def closed(self, image: int, sender: Sender, how: Closing, unread: int = 0) -> None:
        if unread and sender is Sender.Coordinator:
            self.add(image, Unread(unread), sender)
        self.add(image, Close(how), sender)

    def framed(self) -> Iterator[Entry]:
        """The entries with bytes cut into frames. What is left of one comes when its lane ends."""
        streams: dict[tuple[int, Sender], StreamDecoder] = {}
        time_ns = 0
        for entry in self.entries:
            time_ns, image, sender, item = entry
            if type(item) is bytes:
                stream = streams.get((image, sender)) or streams.setdefault((image, sender), StreamDecoder())
                for frame in stream.feed(item):
                    yield time_ns, image, sender, frame
                continue
            if type(item) is Exit or type(item) is Close:
                half = type(item) is Close and item.how is Closing.Half_Closed
                for side in [sender] if half else Sender:
                    if (ended := streams.get((image, side))) and ended.pending:
                        yield time_ns, image, side, ended.finish()
            yield entry
        for (image, sender), stream in streams.items():
            if stream.pending:
                yield time_ns, image, sender, stream.finish()

    def records(self, origin: int) -> Iterator[Record]:
        for time_ns, image, sender, item in self.framed():
            if isinstance(item, bytes):
                yield Record(time_ns, origin | image, sender, False, item)
            elif not isinstance(item, Fact | Transition | Fired):
                yield Record(time_ns, origin | image, sender, True, encode_event(item))
