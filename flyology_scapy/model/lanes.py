"""What the coordinator does with the image in one slot: spawn, send, wait, and clean up."""

from flyology_scapy.model.plans import Action, Effect, action, doing, raising, waiting_action
from flyology_scapy.model.state import UNSEEN, CoordinatorState, Deadline, Flaw, Process, Reply, SlotState
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.conversation import TABLE
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind, Sender

_STARTING = (Phase.Starting, Phase.Provisioning)
_HIGHEST_SEQUENCE = 12  # only repeated drains count further, and a state must stay small


def counted(sequence: int) -> int:
    return min(sequence, _HIGHEST_SEQUENCE)


def mark(state: CoordinatorState, label: Label, detail: int = 0) -> Mark:
    return Mark(label, _image(state), detail, state.phase)


def _image(state: CoordinatorState) -> int:
    image = state.slot.image
    return UNSEEN if image is None else image


def _error(state: CoordinatorState, label: Label, detail: int = 0, act: Act | None = None) -> ModelStep:
    return ModelStep(raising(state), act, (mark(state, label, detail),))


def _poisoning(state: CoordinatorState, label: Label, detail: int, act: Act | None) -> ModelStep:
    """The lane is closed at once, and nothing ever resets the slot."""
    poisoned = doing(raising(state.with_slot(state.focus, is_poisoned=True)), close())
    return ModelStep(poisoned, act, (mark(state, label, detail), mark(state, Label.Slot_Poisoned)))


def _meeting_the_end(state: CoordinatorState, label: Label, detail: int, act: Act) -> ModelStep:
    """A lane ends a moment before the record of its image's exit, so a running image may be dying."""
    if state.slot.process is not Process.Running:
        return _poisoning(state, label, detail, act)
    step = _poisoning(state.with_slot(state.focus, process=Process.Dying), label, detail, act)
    died = mark(state, Label.Died, state.slot.conversation or 0)
    return step._replace(marks=(died, *step.marks), is_chance=True)


def _token(state: CoordinatorState, awaited: int) -> list[ModelStep]:
    if state.is_rolling_back:  # Rollback_To_Previous takes no token
        return []
    cancelled = state._replace(phase=Phase.Cancelled) if state.phase in _STARTING else state
    # With a dead canary the phase is Failed either way, and so a token is not supposed without need.
    is_needless = state.phase is Phase.Canary and state.slot.has_exited and not state.slot.unread
    fired = mark(state, Label.Token_Fired, awaited)
    return [ModelStep(raising(cancelled), None, (fired,), int(is_needless), is_chance=True)]


def _deadline(state: CoordinatorState, awaited: int) -> ModelStep:
    """See the assumptions `silence` and `prompt`."""
    slot, is_spent = state.slot, state.deadline is Deadline.Spent
    is_overdue = state.deadline is Deadline.Overdue and not slot.has_exited
    is_likely = (
        (is_spent and slot.process is not Process.Exited_Cleanly)
        or is_overdue
        or state.phase in _STARTING
        or slot.image == UNSEEN
    )
    marks = [mark(state, Label.Deadline_Passed, awaited)]
    if is_spent and state.is_rolling_back and state.phase in _STARTING:
        marks.append(mark(state, Label.Rollback_Starved))
    elif is_spent and Phase.Revoking_Admission <= state.phase <= Phase.Compensating:
        marks.append(mark(state, Label.Cancel_Without_Time))
    spent = raising(state._replace(deadline=Deadline.Spent))
    return ModelStep(spent, None, tuple(marks), int(not is_likely), is_chance=True)


@action
def spawn(state: CoordinatorState) -> Effect:
    """The token is looked at before the lane is adopted, so it can hide a poisoned slot."""
    image, is_poisoned = _image(state), state.slot.is_poisoned
    failed = raising(state.holding(state.focus, SlotState(is_poisoned)))
    doomed = (mark(state, Label.Started_In_Poison),) * is_poisoned
    steps = [
        ModelStep(doing(state, check_token(), _adopt()), Act(Deed.Spawn, image), doomed),
        ModelStep(failed, Act(Deed.Spawn_Failure, image), (mark(state, Label.Spawn_Failed),)),
    ]
    if is_poisoned:  # unless an earlier episode took it for that on too little evidence
        cleared = doing(state.with_slot(state.focus, is_poisoned=False), check_token(), _adopt())
        steps.append(ModelStep(cleared, Act(Deed.Spawn, image), surprises=1))
    return steps


@action
def _adopt(state: CoordinatorState) -> Effect:
    if state.slot.is_poisoned:
        return raising(state)
    poisoned = _error(state.with_slot(state.focus, is_poisoned=True), Label.Started_In_Poison)
    return [ModelStep(state.with_slot(state.focus, is_open=True)), poisoned._replace(is_chance=True)]


@action
def reraise(state: CoordinatorState) -> Effect:
    return raising(state)


@action
def check_token(state: CoordinatorState) -> Effect:
    return [ModelStep(state), *_token(state, 0)]


def _after_sending(state: CoordinatorState) -> CoordinatorState:
    return state._replace(deadline=Deadline.Fresh) if state.deadline is Deadline.Overdue else state


@action
def send(state: CoordinatorState, kind: Kind) -> Effect:
    slot, image = state.slot, _image(state)
    if not slot.is_open:
        return [_error(state, Label.Lane_Gone, kind)]
    row = None if slot.conversation is None else TABLE.get((slot.conversation, Sender.Coordinator, kind))
    sequence = counted(slot.commands + 1)
    sent = state.with_slot(
        state.focus, commands=sequence, conversation=row.next_state if row else slot.conversation
    )
    return [
        ModelStep(_after_sending(sent), Act(Deed.Command, image, kind, sequence)),
        _meeting_the_end(state, Label.Send_Failed, kind, Act(Deed.Send_Failure, image, kind)),
    ]


@action
def hand_over_listener(state: CoordinatorState) -> Effect:
    image, sent = _image(state), _after_sending(state.with_slot(state.focus, has_listener=True))
    return [
        ModelStep(sent, Act(Deed.Handoff, image)),
        _meeting_the_end(state, Label.Send_Failed, 0, Act(Deed.Send_Failure, image)),
    ]


@waiting_action
def expect(
    state: CoordinatorState,
    kind: Kind,
    token: bool = False,
    otherwise: tuple[Kind, tuple[Action, ...]] | None = None,
) -> Effect:
    """Wait for a frame. `otherwise` is another kind that may come, and what to do then."""
    slot, deadline = state.slot, _deadline(state, kind)
    if kind is Kind.Failure_Message:  # this one wait is inside the read, where a timeout poisons
        timeout = _poisoning(state._replace(deadline=Deadline.Spent), Label.Deadline_Passed, kind, None)
        deadline = deadline._replace(state=timeout.state, marks=timeout.marks)
    steps = [deadline, *(_token(state, kind) if token else ())]
    if not slot.unread:
        return [_meeting_the_end(state, Label.Lane_Ended, kind, Act(Deed.Read_End, _image(state))), *steps]
    reply, read = slot.unread[0], Act(Deed.Read, _image(state))
    after = state.with_slot(state.focus, unread=slot.unread[1:])
    if (
        token and kind is Kind.Ready_Message
    ):  # Begin_Canary looks at its token again before it looks at the frame
        steps += (step._replace(act=read) for step in _token(after, kind))
    if reply.flaw is Flaw.Sound:
        return [_taking(after, reply, kind, otherwise)._replace(act=read), *steps]
    refusing = _error if reply.flaw is Flaw.Payload else _poisoning
    # A real coordinator refuses it. One that carries on shows that only the capture's copy is damaged.
    tolerated = ModelStep(doing(after, expect(kind, token, otherwise)))
    if reply.flaw is not Flaw.Copy:
        tolerated = _taking(after, reply._replace(kind=reply.kind or kind), kind, otherwise)
    return [
        refusing(after, Label.Refused_Reply, kind, read),
        tolerated._replace(act=read, surprises=1),
        *steps,
    ]


def _taking(
    state: CoordinatorState, reply: Reply, kind: Kind, otherwise: tuple[Kind, tuple[Action, ...]] | None
) -> ModelStep:
    if otherwise and reply.kind is otherwise[0]:
        return ModelStep(doing(state, *otherwise[1]))
    if reply.kind is not kind:
        return _error(state, Label.Refused_Reply, kind)
    return ModelStep(
        state._replace(compensation=reply.compensation) if kind is Kind.Compensation_Message else state
    )


@waiting_action
def release(state: CoordinatorState) -> Effect:
    """Wait for the image to exit. However that ends, it is then cleaned up."""
    slot, steps = state.slot, [_deadline(state, 0)]
    if slot.has_exited:
        step = ModelStep(state) if slot.process is Process.Exited_Cleanly else _error(state, Label.Bad_Exit)
        had_no_time = state.deadline is Deadline.Spent and not slot.is_reaped
        steps.append(step._replace(surprises=int(had_no_time)))
    return [step._replace(state=doing(step.state, *CLEAN_UP)) for step in steps]


@action
def close(state: CoordinatorState) -> Effect:
    if not state.slot.is_open:
        return state
    return [ModelStep(state.with_slot(state.focus, is_open=False), Act(Deed.Close, _image(state)))]


@action
def _kill(state: CoordinatorState) -> Effect:
    slot, emptied = state.slot, state.holding(state.focus, SlotState(state.slot.is_poisoned))
    if slot.image is None or slot.has_exited:
        return emptied
    return [ModelStep(emptied, Act(Deed.Kill, slot.image), surprises=int(slot.process is Process.Dying))]


CLEAN_UP = (close(), _kill())
DRAIN = (send(Kind.Drain_Message), expect(Kind.Drained_Message), release())
