"""All that the coordinator's next step depends on, as one small hashable value."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation, Kind

if TYPE_CHECKING:
    from flyology_scapy.model.plans import Plan

# A state names images by small numbers, which whoever follows a capture gives out.
LATEST = 0  # the image of the latest transaction
UNSEEN = -1  # an image of which the capture has no record
PERHAPS = -3  # as what is retained: an unseen image, or none
NEXT = -2  # the image of a transaction that has just been opened


class Process(IntEnum):
    Running = 0
    Hung_Up = 1  # it has closed its lane
    Dying = 2  # the coordinator has met the end of its lane, and its exit is still to come
    Exited_Cleanly = 3
    Exited_Badly = 4


class Flaw(IntEnum):
    Sound = 0
    Payload = 1  # the coordinator refuses it, and the lane stays open
    Header = 2  # it poisons the lane
    Copy = 3  # a repeated frame, which poisons the lane too


class Reply(NamedTuple):
    """A frame from the agent. `kind` is None if it does not decode."""

    kind: Kind | None
    flaw: Flaw = Flaw.Sound
    compensation: Compensation | None = None


class Deadline(IntEnum):
    Fresh = 0
    Overdue = 1  # there has been a silence since the last command
    Spent = 2  # it expired earlier in this operation


class SlotState(NamedTuple):
    """One of the coordinator's two places for an image."""

    is_poisoned: bool = False  # as far as is known: poison survives Shutdown, so it may predate any capture
    image: int | None = None
    process: Process = Process.Running
    is_reaped: bool = False  # the coordinator cannot overlook its exit any more
    is_open: bool = False  # the coordinator's end of the control lane
    conversation: State | None = State.Spawned  # None once a peer has left the table
    commands: int = 0
    replies: int = 0
    unread: tuple[Reply, ...] = ()
    has_listener: bool = False
    has_given_up: bool = False
    holes: tuple[bool, bool] = (False, False)  # by sender: the recorder is missing its frames

    @property
    def has_exited(self) -> bool:
        return self.process >= Process.Exited_Cleanly


class CoordinatorState(NamedTuple):
    """`active`, `candidate` and `focus` are slot numbers. `retained` and `replaced` are images."""

    plan: "Plan | None" = None  # what is left of the operation in progress
    focus: int = 0  # the slot that the operation is working on
    deadline: Deadline = Deadline.Fresh
    slots: tuple[SlotState, SlotState] = (SlotState(), SlotState())
    active: int | None = None
    candidate: int | None = None
    phase: Phase = Phase.Stable
    compensation: Compensation | None = Compensation.Not_Required  # None if its frame was missed
    retained: int | None = None  # what a rollback starts
    replaced: int | None = None  # what the rollback in progress will retain
    is_rolling_back: bool = False
    is_undecided: bool = False  # the latest transaction has no outcome yet
    is_closed: bool = False
    unrecorded_kill: int | None = None  # the image of a kill that a slow recorder has yet to write

    @property
    def slot(self) -> SlotState:
        return self.slots[self.focus]

    @property
    def images(self) -> set[int]:
        named = {self.slots[0].image, self.slots[1].image, self.retained, self.replaced}
        return {image for image in named if image is not None}

    def slot_of(self, image: int) -> int | None:
        return 0 if self.slots[0].image == image else 1 if self.slots[1].image == image else None

    def with_slot(self, number: int, **changes: Any) -> "CoordinatorState":
        return self.holding(number, self.slots[number]._replace(**changes))

    def holding(self, number: int, slot: SlotState) -> "CoordinatorState":
        return self._replace(slots=(self.slots[0], slot) if number else (slot, self.slots[1]))

    def renamed(self, names: dict[int | None, int]) -> "CoordinatorState":
        first, second = (
            slot._replace(image=names[slot.image]) if slot.image in names else slot for slot in self.slots
        )
        retained, replaced = (names.get(image, image) for image in (self.retained, self.replaced))
        return self._replace(slots=(first, second), retained=retained, replaced=replaced)
