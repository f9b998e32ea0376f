"""One step of the model: where it leads, what a recorder could see of it, and what it means."""

from enum import IntEnum, auto
from typing import NamedTuple

from flyology_scapy.model.state import LATEST, CoordinatorState
from flyology_scapy.protocol.policy import Phase


class Deed(IntEnum):
    """What can leave a record."""

    # The coordinator's.
    Open = auto()  # a transaction gets its ids
    Spawn = auto()
    Spawn_Failure = auto()
    Command = auto()
    Handoff = auto()
    Send_Failure = auto()
    Read = auto()
    Read_End = auto()
    Close = auto()
    Kill = auto()
    Crash = auto()
    # An image's.
    Reply = auto()
    Hang_Up = auto()
    Finish = auto()  # it exits with 0, having done all that was asked
    Die = auto()  # it ends in any other way


class Act(NamedTuple):
    deed: Deed
    image: int
    kind: int = 0  # of a frame
    sequence: int = 0


class Label(IntEnum):
    """What a step means. The comments say what a mark's `detail` is."""

    # What an image does unasked. The detail is its conversation's state.
    Gave_Up = auto()  # it sent Failure_Message
    Died = auto()
    Misspoke = auto()  # it sent a frame that no real agent sends
    Withdrew = auto()  # it failed readiness, and revoked its own admission
    # What ends an operation. The detail is the kind that was awaited or sent, or 0 for an exit.
    Refused_Reply = auto()
    Lane_Ended = auto()
    Send_Failed = auto()
    Deadline_Passed = auto()
    Token_Fired = auto()
    Bad_Exit = auto()
    Spawn_Failed = auto()
    Lane_Gone = auto()  # a command is due to an image whose lane was closed earlier
    Found_Dead = auto()  # the detail is 1 for the active image
    Drain_Failed = auto()
    Drain_Skipped = auto()
    # The operator's calls. The detail of Called is the operation.
    Called = auto()
    Cancelled = auto()
    Shut_Down = auto()
    Finalized = auto()
    Initialized = auto()
    # How the latest transaction ends. The detail is its compensation, or 0 if that is not known.
    Outcome = auto()
    Unfinished = auto()
    Rolled_Back = auto()
    # The hazards of the real coordinator.
    Slot_Poisoned = auto()
    Started_In_Poison = auto()
    Poison_Survives = auto()
    Rollback_Starved = auto()
    Promoted_Killed = auto()
    Canary_Uncompensated = auto()
    Cancel_Without_Time = auto()
    Wedged = auto()
    Failure_Unnoticed = auto()  # an active image gave up, as at a Control_Timeout; no snapshot shows it
    Failure_Erased = auto()
    Rollback_Lost = auto()
    Orphaned = auto()
    # What a capture needs if it is to fit. The detail of Lost is the deed.
    Lost = auto()
    Violation = auto()
    Second_Candidate = auto()
    Previous_Not_Drained = auto()
    Replaced_Unseen = auto()


class Mark(NamedTuple):
    """A labelled step. `phase` is the one that it was taken in."""

    label: Label
    image: int = LATEST
    detail: int = 0
    phase: Phase = Phase.Stable


class ModelStep(NamedTuple):
    """`surprises` counts the assumptions that it breaks. `is_chance` is set where nothing forces it."""

    state: CoordinatorState
    act: Act | None = None
    marks: tuple[Mark, ...] = ()
    surprises: int = 0
    is_chance: bool = False
