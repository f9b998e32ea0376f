"""A record as the tracker takes it: with no ids, times or texts, so that like records are equal."""

from enum import IntEnum, auto
from typing import NamedTuple

from flyology_scapy.model.state import LATEST, Flaw
from flyology_scapy.protocol.wire import Compensation, Kind


class Sign(IntEnum):
    # Of the coordinator.
    Spawn = auto()
    Spawn_Failure = auto()
    Command = auto()
    Handoff = auto()
    Send_Failure = auto()
    All_Read = auto()
    End_Read = auto()
    Close = auto()
    Crash = auto()
    # Of an image.
    Reply = auto()
    Hang_Up = auto()
    Clean_Exit = auto()
    Bad_Exit = auto()
    Signal = auto()  # not the coordinator's
    Kill = auto()  # the coordinator's
    Anyones_Kill = auto()
    # Of the recorder.
    Commands_Missed = auto()
    Replies_Missed = auto()
    Silence = auto()
    No_Clock = auto()
    # How an episode ends.
    Next = auto()  # the next transaction begins
    Gap = auto()  # a later one begins, and the capture lacks those between
    End = auto()  # the capture ends, or has nothing more that continues this
    Pause = auto()  # nothing has happened for a while


ENDINGS = (Sign.Hang_Up, Sign.Clean_Exit, Sign.Bad_Exit, Sign.Signal, Sign.Kill, Sign.Anyones_Kill)


# No deadline that needs a silence can pass just before these frames, the greeting's Acknowledgment or the
# handoff. Ignoring a silence there keeps a busy host's jitter from giving every episode a shape of its own.
UNTIMED_KINDS = frozenset(
    {Kind.Hello, Kind.Provision, Kind.Expect_Capability, Kind.Capability_Ready, Kind.Capability_Adopted}
    | {Kind.Prepared_Message, Kind.Start_Canary_Message, Kind.Promote_Message}
)


class Observation(NamedTuple):
    sign: Sign
    image: int = LATEST
    kind: Kind | None = None
    sequence: int = 0
    flaw: Flaw = Flaw.Sound
    compensation: Compensation | None = None
    had_unread: bool | None = None  # at a Drain_Message or a Close, where the recorder says
    alike: tuple[int, ...] = ()  # at a Provision: the images that had the same one, or may have

    @property
    def is_timed(self) -> bool:
        is_greeting = self.kind is Kind.Acknowledgment and self.sequence == 1
        return not (self.kind in UNTIMED_KINDS or is_greeting or self.sign is Sign.Handoff)
