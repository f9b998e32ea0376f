"""What a replay says about a capture, besides its packets."""

from enum import Enum
from typing import NamedTuple

from flyology_scapy.capture.events import Event, Hole, Spawn
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.hosts.journal import Item
from flyology_sim.images import Fault
from flyology_sim.replay.tracks import Packet, Track


class Cause(Enum):
    """What the coordinator must have met, to act as it did."""

    Deadline = "the operation's deadline passes"
    Token = "cancellation is requested"
    Deadline_Or_Token = "the deadline passes, or cancellation is requested"
    Failed_Send = "a send fails, because the image has gone"
    Death_Noticed = "the coordinator finds the image dead"
    Initialized = "a coordinator is initialized"
    Finalized = "the coordinator is finalized with no Shutdown"
    Unseen_Upgrades = "upgrade ids are skipped: the recorder missed those attempts"


class Incident(NamedTuple):
    """A cause or a fault that an operation met, and how far its image had been read and written by then.

    With neither, the coordinator met the image's end. `kind` is that of a frame that could not be sent.
    `is_first` says that the operation had not yet done anything.
    """

    cause: Cause | None
    fault: Fault | None
    track: Track
    frames_read: int
    frames_sent: int
    kind: Kind | None
    time_ns: int
    is_first: bool
    is_candidate: bool


class Moment(NamedTuple):
    """One line of a replay, on the capture's clock. `packet` is its number, and 0 for what is inferred.

    `image` counts the capture's images from 1, and is 0 for the coordinator.
    """

    time_ns: int
    image: int
    sender: Sender
    item: Item | Cause
    packet: int
    channel: int


class Note(NamedTuple):
    """What a model did unseen. It belongs just before the packet whose `at` is `before`."""

    before: int
    moment: Moment


class Divergence(NamedTuple):
    """The first packet that no run of the model gives, and what the model's `side` does in its place.

    `expected` is None where the model does nothing.
    """

    packet: Packet
    side: Sender
    expected: bytes | Event | None
    expected_image: int = 0

    @property
    def is_doubtful(self) -> bool:
        """Could what the recorder missed account for it?"""
        track, at = self.packet.track, self.packet.at
        is_assumed = not self.packet.number and type(self.packet.item) is not Spawn
        return is_assumed or any(type(p.item) is Hole and p.at < at for p in track.packets)
