"""When each step of the model's route happened, among the records.

The tracker puts off the coordinator's hidden steps until its next record. Here a step that is forced goes
back to just after what forced it, such as the frame that it reads. One that nothing forces, such as a call or
a deadline, stays just before the record that shows it.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from flyology_scapy.analysis.check.observations import Sign
from flyology_scapy.analysis.check.path import Route, Stretch
from flyology_scapy.model.coordinator import crash, is_waiting
from flyology_scapy.model.state import CoordinatorState
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.policy import TERMINAL, TRANSITIONS, Phase
from flyology_sim.hosts.journal import Transition

_PACKETS = (Deed.Command, Deed.Handoff, Deed.Reply)  # what a conversation needs, recorded or not
_ENDINGS = (Deed.Hang_Up, Deed.Finish, Deed.Die)
_NO_RECORD = (Sign.Crash, Sign.Silence, Sign.No_Clock, Sign.Next, Sign.Gap, Sign.End, Sign.Pause)
_COMMANDS = {(before, after): command for (before, command), after in TRANSITIONS.items()}
# The model leaves out phases in which nothing can happen.
_PASSED_THROUGH = {
    (Phase.Starting, Phase.Cancelled): (Phase.Cancelling,),
    (Phase.Provisioning, Phase.Cancelled): (Phase.Cancelling,),
    (Phase.Canary, Phase.Draining_Candidate): (Phase.Revoking_Admission,),
    (Phase.Promoting, Phase.Completed): (Phase.Draining_Previous, Phase.Committing),
    (Phase.Draining_Previous, Phase.Completed): (Phase.Committing,),
    **{(phase, Phase.Starting): (Phase.Stable,) for phase in TERMINAL},
}


class Anchor(NamedTuple):
    """Just before, or just after, the record of an observation."""

    observation: int = 0
    is_after: bool = False


class Cue(NamedTuple):
    """An act here is one that the recorder missed. None is the return of an operation."""

    anchor: Anchor
    what: Mark | Act | Transition | None
    state: CoordinatorState


def record_in(stretch: Stretch) -> ModelStep | None:
    """The step that is the observation's own record."""
    acting = (step for step in reversed(stretch.steps) if step.act)
    return None if stretch.observation.sign in _NO_RECORD else next(acting, None)


def _transitions(before: Phase, after: Phase) -> Iterator[Transition]:
    for hop in pairwise((before, *_PASSED_THROUGH.get((before, after), ()), after)):
        yield Transition(hop[0], _COMMANDS.get(hop), hop[1])


@lru_cache(maxsize=1_000)
def cues_of(route: Route) -> list[Cue]:
    cues: list[Cue] = []
    now, before = Anchor(), route.entry
    replies: dict[int, list[Anchor]] = defaultdict(list)
    ends: dict[int | None, Anchor] = {}
    for index, stretch in enumerate(route.stretches):
        record, is_past_the_end = record_in(stretch), stretch.observation.sign is Sign.End
        for step in stretch.steps:
            state, act, marks = step[:3]
            at, returned = Anchor(index, step is record), now
            is_missed = act and act.deed in _PACKETS and step is not record and not is_past_the_end
            if act and act.deed in _ENDINGS:
                ends.setdefault(act.image, at)
            elif act and act.deed is Deed.Reply:
                replies[act.image].append(at)
            elif act and act.deed is Deed.Read:
                at = now = max([now, *replies[act.image][-len(before.slot.unread) :][:1]])
            elif step is record or is_missed or _is_unforced(step):
                at = now = max(now, at)
            else:
                at = now = max(now, ends.get(before.slot.image, now)) if is_waiting(before) else now
            if before.plan and not before.plan.rest and state.plan:  # a snapshot or a call follows at once
                cues.append(Cue(returned, None, before))
            # A token that fires as a frame is read has come before that frame.
            met_in = before if act and act.deed is Deed.Read else state
            cues += (Cue(at, what, met_in) for what in (*marks, *[act] * bool(is_missed)))
            if step is stretch.steps[-1] and (is_past_the_end or step == crash(before)):
                before = state  # a blank one, which the coordinator never had
                break
            if state.phase is not before.phase:
                cues += (Cue(at, each, state) for each in _transitions(before.phase, state.phase))
            if before.plan and not state.plan:
                cues.append(Cue(at, None, state))
            before = state
    return cues


def _is_unforced(step: ModelStep) -> bool:
    is_opening = step.act is not None and step.act.deed is Deed.Open
    return step.is_chance or is_opening or any(mark.label is Label.Found_Dead for mark in step.marks)
