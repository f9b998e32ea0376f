"""The states that a capture can begin in."""

from functools import cache

from flyology_scapy.model import agent, coordinator
from flyology_scapy.model.state import LATEST, NEXT, PERHAPS, UNSEEN, CoordinatorState, SlotState
from flyology_scapy.model.steps import Deed, Label, ModelStep
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind

States = frozenset[CoordinatorState]

# It takes one earlier transaction to leave an image serving, and two to leave one retained.
LONG_PAST = 2

_SERVING = SlotState(
    False, UNSEEN, is_open=True, conversation=State.Active, commands=5, replies=6, has_listener=True
)
_NO_DEATHS = (Deed.Read_End, Deed.Send_Failure, Deed.Spawn_Failure, Deed.Open)


@cache
def before_spawn(earlier: int) -> States:
    """A transaction has just been opened, after this many that the capture lacks."""
    idle = [CoordinatorState(retained=PERHAPS if earlier >= LONG_PAST else None)]
    if earlier:
        idle += [idle[0].holding(number, _SERVING)._replace(active=number) for number in range(earlier)]
    begun = list(map(coordinator.starting, idle))
    if earlier >= LONG_PAST:
        begun.append(
            coordinator.rolling_back(
                idle[0]._replace(phase=Phase.Completed, retained=UNSEEN, replaced=PERHAPS)
            )
        )
    return frozenset(_opened(state).renamed({NEXT: LATEST}) for state in begun)


def _opened(state: CoordinatorState) -> CoordinatorState:
    while True:
        (step,) = coordinator.steps(state)
        state = step.state
        if step.act:
            return state


@cache
def anywhere(earlier: int) -> States:
    """Every state that the latest transaction can have reached, with its images still alive.

    Replies are made up only as they are read, which leaves out no behaviour of the coordinator.
    """
    reached = set(before_spawn(earlier))
    waiting = list(reached)
    while waiting:
        for step in _past_steps(waiting.pop()):
            if step.state not in reached:
                reached.add(step.state)
                waiting.append(step.state)
    return frozenset(
        coordinator.recalling_outcome(state)
        for state in reached
        if state.slot_of(LATEST) is not None and (state.plan is None or _may_pause_in(state))
    )


@cache
def as_previous_image(earlier: int) -> States:
    """The one image that the capture shows is being drained, and it lacks the candidate."""
    return frozenset(
        state.renamed({LATEST: UNSEEN, UNSEEN: LATEST})._replace(is_undecided=False, retained=UNSEEN)
        for state in anywhere(earlier)
        if state.is_undecided is (state.phase is Phase.Draining_Previous)
        and any(slot.image == UNSEEN and slot.commands > _SERVING.commands for slot in state.slots)
    )


@cache
def just_drained(image: int) -> list[CoordinatorState]:
    """A promotion that the capture lacks has just sent this image its first Drain_Message."""
    return [
        state.renamed({LATEST: image})
        for state in as_previous_image(LONG_PAST)
        if state.phase is Phase.Draining_Previous
        and state.plan
        and (state.slot.image, state.slot.conversation) == (LATEST, State.Draining)
    ]


def _may_pause_in(state: CoordinatorState) -> bool:
    """Any other state leads to one of these with no record."""
    return bool(coordinator.awaited_slots(state)) or any(step.act for step in coordinator.steps(state))


def _past_steps(state: CoordinatorState) -> list[ModelStep]:
    if state.slot_of(LATEST) is None:
        return []
    steps = list(coordinator.steps(state))
    if coordinator.is_waiting(state) and not state.slot.unread and not state.slot.has_exited:
        steps += (step for step in agent.replies(state, state.focus) if not _gives_up(state, step))
        steps += (step for step in agent.endings(state, state.focus) if not step.is_chance)
    return [step for step in steps if _is_ordinary(step)]


def _is_ordinary(step: ModelStep) -> bool:
    is_faulty = any(mark.label in (Label.Previous_Not_Drained, Label.Died) for mark in step.marks)
    return not (is_faulty or (step.act and (step.act.deed in _NO_DEATHS or _repeats_drain(step))))


def _repeats_drain(step: ModelStep) -> bool:
    assert step.act
    return step.act.kind == Kind.Drain_Message and step.act.sequence > _SERVING.commands + 2


def _gives_up(state: CoordinatorState, step: ModelStep) -> bool:
    """That leaves the coordinator where a deadline would, unless it ends the agent's own recovery."""
    return step.state.slot.has_given_up and state.slot.conversation is not State.Recovery_Compensated
