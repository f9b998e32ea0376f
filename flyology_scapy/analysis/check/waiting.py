"""What the coordinator does while no record comes: in a silence, and after the capture's end."""

from collections.abc import Iterator

from flyology_scapy.analysis.check.hidden import Allowance, Way, hidden_steps, walk, without_late_kill
from flyology_scapy.analysis.check.observations import Observation, Sign
from flyology_scapy.model import coordinator
from flyology_scapy.model.sight import Sight
from flyology_scapy.model.state import LATEST, UNSEEN, CoordinatorState, Deadline, Process
from flyology_scapy.model.steps import Deed, Label, ModelStep
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.wire import Sender


def _deed(step: ModelStep) -> Deed | None:
    return step.act.deed if step.act else None


def _forced_steps(state: CoordinatorState) -> list[ModelStep]:
    return [step for step in coordinator.steps(state) if not (step.is_chance or step.surprises)]


def _quiet_ways(start: Way, sight: Sight) -> Iterator[Way]:
    """As far as the coordinator gets with no record: to a wait, to its next record, or to its return."""
    sees_closes = sight.sees(Deed.Close, LATEST)
    silent = [
        None,
        *(deed for deed in (Deed.Read, Deed.Read_End, Deed.Close) if not sight.sees(deed, LATEST)),
    ]

    def quiet(state: CoordinatorState) -> list[ModelStep]:
        return [step for step in _forced_steps(state) if _deed(step) in silent]

    for way in walk(start, start.surprises, quiet):
        steps = () if coordinator.awaited_slots(way.state) else coordinator.steps(way.state)
        # A spawn takes time, and the token is looked at after it. A snapshot would have shown as a close.
        is_spawning = way.state.phase is Phase.Starting
        may_stop = any(step.is_chance and (is_spawning if step.marks else not sees_closes) for step in steps)
        if may_stop or not quiet(way.state):
            yield way


def by_silence(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    """See the assumptions `silence` and `prompt`. With no clock, there may have been a silence or not."""
    sight, is_certain = allowance.sight, seen.sign is Sign.Silence
    yield start.surprising(is_certain)  # the coordinator was held up
    for way in _quiet_ways(without_late_kill(start) if is_certain else start, sight):
        state = way.state
        for number, slot in enumerate(state.slots):
            if slot.has_exited and not slot.is_reaped and not sight.abilities.is_inside_images:
                state = state.with_slot(number, is_reaped=True)
        if not coordinator.is_waiting(state):
            yield way._replace(state=state)
        elif state.deadline is not Deadline.Spent:
            yield (overdue := way._replace(state=state._replace(deadline=Deadline.Overdue)))
            yield from _timed_out(overdue, allowance)
    if allowance.limit:
        for way in walk(
            start, 0, lambda state: [s for s in _forced_steps(state) if _deed(s) in (None, Deed.Read)]
        ):
            yield from _timed_out(way, allowance) if coordinator.is_waiting(way.state) else ()


def _timed_out(way: Way, allowance: Allowance) -> Iterator[Way]:
    """A deadline that ends a promotion leaves no record, so no later record would lead us to try it."""
    for step in coordinator.steps(way.state):
        if step.is_chance and not step.act and step.surprises <= allowance.limit:
            yield from (each for each in _quiet_ways(way.then(step), allowance.sight) if not each.state.plan)


def caught_up(start: Way, sight: Sight, is_cut_off: bool = False) -> Iterator[Way]:
    """The coordinator has dealt with all that has come. A capture that `is_cut_off` lacks what follows."""

    def onward(state: CoordinatorState) -> list[ModelStep]:
        if state.plan is None:
            return []
        hidden = hidden_steps(state, Allowance(sight, 0))
        steps = [step for step in hidden if not step.is_chance]
        if is_cut_off:
            steps = [step for step in steps if _deed(step) in (Deed.Reply, Deed.Finish)]
            steps += (step for step in _forced_steps(state) if _deed(step) is not Deed.Open)
        if not coordinator.awaited_slots(state):
            steps += (step for step in hidden if step.is_chance and not step.marks)
        elif coordinator.is_waiting(state) and _may_be_failing(state):
            steps += (step for step in hidden if step.is_chance and not step.act)
        return steps

    for way in walk(start, start.surprises, onward):
        if all(step.is_chance or _deed(step) is Deed.Reply for step in onward(way.state)):
            yield way


def _may_be_failing(state: CoordinatorState) -> bool:
    """Only then is a deadline or a token supposed that no record shows."""
    slot = state.slot
    is_out_of_sight = slot.image == UNSEEN or slot.holes[Sender.Agent]
    return is_out_of_sight or slot.has_given_up or slot.process is Process.Exited_Badly


def by_end(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    """An undecided transaction has the outcome that a snapshot would now give it, or none."""
    for way in caught_up(without_late_kill(start), allowance.sight, is_cut_off=True):
        state = way.state
        would_decide = state.phase in TERMINAL or any(slot.has_exited for slot in state.slots)
        if state.plan is None and state.is_undecided and would_decide:
            yield from by_end(way._replace(state=coordinator.snapshot(state)), seen, allowance)
        else:
            label = (
                Label.Outcome if state.phase in TERMINAL and not state.is_rolling_back else Label.Unfinished
            )
            # A capture is not taken to stop just before the first record of an image that it never shows.
            acts = (step.act for step in way.steps if step.act and step.act.image == UNSEEN)
            surprises = any(allowance.sight.sees(act.deed, UNSEEN) for act in acts)
            yield way.noting(CoordinatorState(), *coordinator.outcome(state, label), surprises=surprises)


def by_pause(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    return caught_up(start, allowance.sight)
