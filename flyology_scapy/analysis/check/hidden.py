"""Steps of the model that leave no record, and what it costs to suppose them.

The cost is in *surprises*: broken assumptions, lost records and violations.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from flyology_scapy.model import agent, coordinator
from flyology_scapy.model.sight import Sight
from flyology_scapy.model.state import LATEST, UNSEEN, CoordinatorState, Deadline, SlotState
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Sender

_SENDERS = {Deed.Command: Sender.Coordinator, Deed.Handoff: Sender.Coordinator, Deed.Reply: Sender.Agent}


class Way(NamedTuple):
    """Some steps in a row."""

    state: CoordinatorState
    steps: tuple[ModelStep, ...] = ()
    marks: tuple[Mark, ...] = ()
    surprises: int = 0

    def then(self, step: ModelStep) -> "Way":
        return Way(step.state, (*self.steps, step), self.marks + step.marks, self.surprises + step.surprises)

    def noting(self, state: CoordinatorState, *marks: Mark, surprises: int = 0) -> "Way":
        return self.then(ModelStep(state, None, marks, surprises))

    def surprising(self, surprises: int = 1) -> "Way":
        return self._replace(surprises=self.surprises + surprises)


class Allowance(NamedTuple):
    sight: Sight
    limit: int  # on the surprises of a way
    may_lose: bool = True


def walk(
    start: Way, limit: int, following: Callable[[CoordinatorState], Iterable[ModelStep]]
) -> Iterator[Way]:
    """`start`, and every way on from it."""
    least = {(start.state, start.marks): start.surprises}
    waiting = [start]
    while waiting:
        yield (way := waiting.pop())
        for step in following(way.state):
            longer = way.then(step)
            if longer.surprises < least.get(key := (longer.state, longer.marks), limit + 1):
                least[key] = longer.surprises
                waiting.append(longer)


@lru_cache(maxsize=20_000)
def hidden_steps(state: CoordinatorState, allowance: Allowance) -> tuple[ModelStep, ...]:
    """The coordinator's, and those of an image that its next step depends on."""
    steps = list(coordinator.steps(state))
    for number in coordinator.awaited_slots(state):
        slot = state.slots[number]
        if slot.image is None:
            continue
        may_act_unseen = allowance.limit or not allowance.sight.sees(Deed.Die, slot.image)
        if may_act_unseen:
            endings = agent.endings(state, number)
            steps += (step._replace(state=step.state.with_slot(number, is_reaped=True)) for step in endings)
        if (may_act_unseen or slot.holes[Sender.Agent]) and coordinator.is_waiting(state) and not slot.unread:
            steps += agent.replies(state, number)
    return _unrecorded(state, steps, allowance)


def hidden_replies(state: CoordinatorState, number: int, allowance: Allowance) -> tuple[ModelStep, ...]:
    return _unrecorded(state, agent.replies(state, number), allowance)


def _unrecorded(
    state: CoordinatorState, steps: list[ModelStep], allowance: Allowance
) -> tuple[ModelStep, ...]:
    priced = (_priced(state, step, step.act, allowance) if step.act else step for step in steps)
    return tuple(step for step in priced if step and step.surprises <= allowance.limit)


def _priced(state: CoordinatorState, step: ModelStep, act: Act, allowance: Allowance) -> ModelStep | None:
    """None if the step cannot have gone unrecorded."""
    sight, deed, image = allowance.sight, act.deed, act.image
    number = state.slot_of(image)
    if number is None:
        return None
    supposes_a_death = step.is_chance and deed in (Deed.Read_End, Deed.Send_Failure)
    if supposes_a_death and not (sight.sees(Deed.Close, image) and sight.sees(Deed.Die, image)):
        return None  # no later record could refute it
    if deed is Deed.Command and step.state.deadline is Deadline.Fresh:  # its time is lost with it
        step = step._replace(state=step.state._replace(deadline=Deadline.Overdue))
    if deed in _SENDERS and state.slots[number].holes[_SENDERS[deed]]:
        return step
    if not sight.sees(deed, image):
        return step._replace(
            surprises=step.surprises + _is_traceless_fault(state, state.slots[number], act, sight)
        )
    if deed is Deed.Kill and sight.abilities.is_inside_images and state.unrecorded_kill is None:
        return step._replace(state=step.state._replace(unrecorded_kill=image))
    if not allowance.may_lose or image == UNSEEN or (deed in _SENDERS and sight.abilities.notes_all_holes):
        return None
    return step._replace(marks=(Mark(Label.Lost, image, deed), *step.marks), surprises=step.surprises + 1)


def _is_traceless_fault(state: CoordinatorState, slot: SlotState, act: Act, sight: Sight) -> bool:
    """See the assumption `unseen`."""
    sees_closes = sight.sees(Deed.Close, LATEST)
    is_resting = state.phase in (Phase.Prepared, Phase.Canary) and not coordinator.is_waiting(state)
    if act.deed is Deed.Die:
        # A resting candidate goes with whichever image dies, and then no command to it follows.
        return not (is_resting or (slot.has_given_up and not sees_closes and act.image != UNSEEN))
    has_reason = sees_closes or is_resting or slot.has_given_up or act.image == UNSEEN
    return act.deed is Deed.Kill and not has_reason


def without_late_kill(way: Way) -> Way:
    """A kill that is still unrecorded after a while will not be recorded."""
    if (image := way.state.unrecorded_kill) is None:
        return way
    lost = Mark(Label.Lost, image, Deed.Kill)
    return way.noting(way.state._replace(unrecorded_kill=None), lost, surprises=1)
