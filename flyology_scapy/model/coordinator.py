"""The coordinator's operations, step for step as Flyology runs them, hazards included."""

from functools import lru_cache

from flyology_scapy.model import agent
from flyology_scapy.model.lanes import (
    CLEAN_UP,
    DRAIN,
    check_token,
    expect,
    hand_over_listener,
    mark,
    release,
    reraise,
    send,
    spawn,
)
from flyology_scapy.model.plans import Action, Effect, action, doing, on_error, raising, waiting_action
from flyology_scapy.model.state import (
    LATEST,
    NEXT,
    PERHAPS,
    UNSEEN,
    CoordinatorState,
    Deadline,
    Process,
    SlotState,
)
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.policy import (
    PROMOTION_COMMITTED,
    TERMINAL,
    Operation,
    Phase,
    phase_after_failure,
)
from flyology_scapy.protocol.wire import Compensation, Kind

_PENDING, _NOT_REQUIRED = Compensation.Compensation_Pending, Compensation.Not_Required


# Small actions, from which the operations below are made.


@action
def enter(state: CoordinatorState, phase: Phase, compensation: Compensation | None = None) -> Effect:
    return state._replace(phase=phase, compensation=compensation or state.compensation)


@action
def note(state: CoordinatorState, label: Label) -> Effect:
    return [ModelStep(state, None, (mark(state, label),))]


@action
def on_slot(state: CoordinatorState, number: int) -> Effect:
    return state._replace(focus=number)


@action
def on_candidate(state: CoordinatorState, phase: Phase) -> Effect:
    """Raises Invalid_Phase if the reconciliation has ended the transaction."""
    if state.candidate is None or state.phase is not phase:
        return raising(state)
    return state._replace(focus=state.candidate)


@action
def record_failure(state: CoordinatorState) -> Effect:
    return state._replace(phase=phase_after_failure(state.phase))


@action
def discard_candidate(state: CoordinatorState) -> Effect:
    if state.candidate is None:
        return state
    return doing(state._replace(focus=state.candidate, candidate=None), *CLEAN_UP)


@waiting_action
def reconcile(state: CoordinatorState) -> Effect:
    """Look for images that have exited. One that has only just done so can be missed, once."""
    dead = [
        number
        for number in (state.candidate, state.active)
        if number is not None and state.slots[number].has_exited
    ]
    if not dead:
        return state
    steps = []
    for missed in ([], *([number] for number in dead), dead)[: len(dead) * 2]:
        after = state
        for number in missed:
            after = after.with_slot(number, is_reaped=True)
        found = [
            _bury_active() if number == state.active else _bury_candidate()
            for number in dead
            if number not in missed
        ]
        surprises = int(any(state.slots[number].is_reaped for number in missed))
        steps.append(ModelStep(doing(after, *found), surprises=surprises, is_chance=bool(missed)))
    return steps


@action
def _bury_candidate(state: CoordinatorState) -> Effect:
    assert state.candidate is not None
    found = mark(state._replace(focus=state.candidate), Label.Found_Dead)
    phase = Phase.Rollback_Required if state.phase in PROMOTION_COMMITTED else Phase.Failed
    buried = enter(phase, _PENDING if state.phase is Phase.Canary else None)
    return [ModelStep(doing(state, discard_candidate(), buried), None, (found,))]


@action
def _bury_active(state: CoordinatorState) -> Effect:
    """The candidate goes with it, whatever the candidate's phase."""
    assert state.active is not None
    state = state._replace(focus=state.active, active=None)
    marks: tuple[Mark, ...] = (mark(state, Label.Found_Dead, 1), *_uncompensated(state))
    if state.candidate is not None and state.phase is Phase.Rollback_Required:
        marks += (mark(state._replace(focus=state.candidate), Label.Promoted_Killed),)
    retained = (None, UNSEEN) if state.retained == PERHAPS else (state.retained,)
    return [
        ModelStep(
            doing(state._replace(retained=each), *CLEAN_UP, discard_candidate(), enter(phase)), None, marks
        )
        for each in retained
        for phase in [Phase.Failed if each is None else Phase.Rollback_Required]
    ]


def _uncompensated(state: CoordinatorState) -> tuple[Mark, ...]:
    is_admitted = state.phase is Phase.Canary and state.compensation is _NOT_REQUIRED
    return (Mark(Label.Canary_Uncompensated),) if is_admitted else ()


@action
def open_transaction(state: CoordinatorState) -> Effect:
    number = int(state.active == 0)
    opened = state.with_slot(number, image=NEXT)._replace(
        focus=number, candidate=number, phase=Phase.Starting, compensation=_NOT_REQUIRED, is_undecided=True
    )
    is_erasing = state.phase is Phase.Failed and state.compensation is _PENDING
    return [ModelStep(opened, Act(Deed.Open, NEXT), (Mark(Label.Failure_Erased),) * is_erasing)]


@action
def _cancel_if_canary(state: CoordinatorState) -> Effect:
    return doing(state, reconcile(), *CANCEL_CANARY, on_error()) if state.phase is Phase.Canary else state


@action
def _retain_previous(state: CoordinatorState) -> Effect:
    previous = None if state.active is None else state.slots[state.active].image
    return state if previous is None else state._replace(retained=previous)


@action
def _drain_previous(state: CoordinatorState) -> Effect:
    if state.active is None:
        return state
    state = state._replace(focus=state.active)
    steps = [ModelStep(doing(state, *DRAIN))]
    if state.slot.is_open and not state.slot.has_exited:
        # It may have died, and been buried, before this transaction. Nothing had to suppose that until now.
        died = agent.end(state, state.focus, Process.Exited_Badly)
        buried = doing(died.state._replace(retained=PERHAPS), *CLEAN_UP)
        steps.append(died._replace(state=buried, surprises=int(state.slot.has_given_up), is_chance=True))
        steps.append(ModelStep(state, None, (Mark(Label.Previous_Not_Drained),), surprises=1))
    return steps


@action
def _commit(state: CoordinatorState) -> Effect:
    if state.active is not None:  # only a faulty coordinator has left it there
        state = state.holding(state.active, SlotState(state.slots[state.active].is_poisoned))
    return state._replace(active=state.candidate, candidate=None, phase=Phase.Completed)


@action
def _retire(state: CoordinatorState, number: int) -> Effect:
    """Drain the image if it can still be reached. It is killed in any case."""
    drain = (*DRAIN, on_error(note(Label.Drain_Failed))) if state.slots[number].is_open else ()
    return doing(state._replace(focus=number), *drain, *CLEAN_UP)


@action
def _retire_both(state: CoordinatorState, between: tuple[Action, ...]) -> Effect:
    """In the order of their slots, which a death that was not seen can have made us mistake."""
    steps = [ModelStep(doing(state, _retire(0), *between, _retire(1)))]
    if all(slot.is_open for slot in state.slots):
        steps.append(ModelStep(doing(state, _retire(1), *between, _retire(0)), surprises=1))
    return steps


@action
def _fresh_deadline(state: CoordinatorState) -> Effect:
    return state._replace(deadline=Deadline.Fresh)


@action
def _begin_rollback(state: CoordinatorState) -> Effect:
    newest = state.active if state.candidate is None else state.candidate
    replaced = None if newest is None else state.slots[newest].image
    if newest is not None and replaced is None:  # killed in a failed promotion, which retained it
        replaced = state.retained
    return state._replace(is_rolling_back=True, replaced=replaced)


@action
def _forget_images(state: CoordinatorState) -> Effect:
    return state._replace(active=None, candidate=None, phase=Phase.Stable, compensation=_NOT_REQUIRED)


@action
def _end_rollback(state: CoordinatorState) -> Effect:
    return state._replace(retained=state.replaced)


@action
def _shut(state: CoordinatorState) -> Effect:
    first, second = (SlotState(slot.is_poisoned) for slot in state.slots)
    return CoordinatorState(
        state.plan, slots=(first, second), is_closed=True, unrecorded_kill=state.unrecorded_kill
    )


def outcome(state: CoordinatorState, label: Label = Label.Outcome) -> tuple[Mark, ...]:
    if not state.is_undecided:
        return ()
    ended = Mark(label, LATEST, state.compensation or 0, state.phase)
    return (Mark(Label.Rolled_Back), ended) if state.is_rolling_back else (ended,)


@action
def _abandon_transaction(state: CoordinatorState, label: Label) -> Effect:
    """The coordinator ends, and leaves any transaction in the phase that it was in."""
    marks = (Mark(label, phase=state.phase), *_uncompensated(state), *outcome(state))
    if label is Label.Finalized and state.active is not None and state.slots[state.active].is_open:
        marks += (mark(state._replace(focus=state.active), Label.Drain_Skipped),)
    return [ModelStep(state._replace(is_undecided=False), None, marks)]


@action
def _conclude(state: CoordinatorState, may_look_again: bool) -> Effect:
    """A terminal phase is the outcome. A snapshot, if the operator takes one, reconciles first."""
    at_rest = state._replace(focus=0, deadline=Deadline.Fresh, is_rolling_back=False, replaced=None)
    if not (state.is_undecided and state.phase in TERMINAL):
        return at_rest
    marks = outcome(state)
    if state.candidate is not None:
        marks += (Mark(Label.Wedged),)
    elif state.retained is not None and state.phase in (Phase.Cancelled, Phase.Failed):
        marks += (Mark(Label.Rollback_Lost),)
    steps = [ModelStep(at_rest._replace(is_undecided=False), None, marks)]
    if may_look_again and (dead := [slot for slot in state.slots if slot.has_exited]):
        is_chance = not any(slot.is_reaped for slot in dead)
        steps.append(ModelStep(doing(state, reconcile(), _conclude(False)), is_chance=is_chance))
    return steps


# The operations. Each begins after a reconciliation.

_ABANDON = (record_failure(), discard_candidate(), reraise())

START_UPGRADE = (
    open_transaction(), spawn(), enter(Phase.Provisioning),
    send(Kind.Hello), expect(Kind.Acknowledgment, token=True), check_token(),
    send(Kind.Provision), send(Kind.Expect_Capability),
    expect(Kind.Capability_Ready, token=True), check_token(),
    hand_over_listener(), expect(Kind.Capability_Adopted, token=True),
    expect(Kind.Prepared_Message, token=True), check_token(), enter(Phase.Prepared),
    on_error(*_ABANDON),
)  # fmt: skip

_WITHDRAWAL = (
    enter(Phase.Draining_Candidate), expect(Kind.Drained_Message),
    enter(Phase.Compensating), expect(Kind.Compensation_Message), enter(Phase.Cancelled),
)  # fmt: skip
_RECOVERY = (*_WITHDRAWAL, expect(Kind.Failure_Message), release(), reraise())

BEGIN_CANARY = (
    on_candidate(Phase.Prepared), enter(Phase.Canary, _PENDING), send(Kind.Start_Canary_Message),
    expect(Kind.Ready_Message, token=True, otherwise=(Kind.Admission_Revoked_Message, _RECOVERY)),
    enter(Phase.Canary, _NOT_REQUIRED),
    on_error(_cancel_if_canary(), *_ABANDON),
)  # fmt: skip

CANCEL_PREPARED = (
    on_candidate(Phase.Prepared), enter(Phase.Cancelling), send(Kind.Cancel_Message),
    expect(Kind.Acknowledgment), enter(Phase.Cancelled), release(), discard_candidate(),
    on_error(*_ABANDON),
)  # fmt: skip

_CROSSING_READY = (Kind.Ready_Message, (expect(Kind.Admission_Revoked_Message),))
CANCEL_CANARY: tuple[Action, ...] = (
    on_candidate(Phase.Canary), enter(Phase.Revoking_Admission, _PENDING), send(Kind.Cancel_Message),
    expect(Kind.Admission_Revoked_Message, otherwise=_CROSSING_READY), *_WITHDRAWAL,
    release(), discard_candidate(),
    on_error(*_ABANDON),
)  # fmt: skip

# A failure kills neither image, since either may be serving.
PROMOTE = (
    on_candidate(Phase.Canary), _retain_previous(), enter(Phase.Promoting), send(Kind.Promote_Message),
    expect(Kind.Acknowledgment), enter(Phase.Draining_Previous), _drain_previous(), _commit(),
    on_error(record_failure(), reraise()),
)  # fmt: skip

_ROLLBACK_START = (
    _forget_images(), *START_UPGRADE, reconcile(), *BEGIN_CANARY, reconcile(), *PROMOTE, _end_rollback(),
    on_error(enter(Phase.Rollback_Required)),
)  # fmt: skip
# One deadline covers it all, so a stuck image can leave the fresh start no time.
ROLLBACK_TO_PREVIOUS = (_begin_rollback(), _retire_both(()), *_ROLLBACK_START)

SHUTDOWN = (
    _abandon_transaction(Label.Shut_Down),
    _retire_both((_fresh_deadline(),)),
    _shut(),
)

# The coordinator goes out of scope with no Shutdown.
FINALIZE = (
    _abandon_transaction(Label.Finalized),
    on_slot(0),
    *CLEAN_UP,
    on_slot(1),
    *CLEAN_UP,
    _shut(),
)

_RETURN = (on_error(), _conclude(True))


def accepted(state: CoordinatorState) -> dict[Operation, tuple[Action, ...]]:
    """The operations that an idle, reconciled coordinator does not refuse."""
    operations: dict[Operation, tuple[Action, ...]] = {Operation.Shutdown: SHUTDOWN}
    if state.candidate is None:
        operations[Operation.Start_Upgrade] = START_UPGRADE
    if state.phase is Phase.Prepared:
        operations[Operation.Begin_Canary] = BEGIN_CANARY
        operations[Operation.Cancel] = (note(Label.Cancelled), *CANCEL_PREPARED)
    elif state.phase is Phase.Canary:
        operations[Operation.Promote] = PROMOTE
        operations[Operation.Cancel] = (note(Label.Cancelled), *CANCEL_CANARY)
    elif state.retained is not None and state.phase in (Phase.Completed, Phase.Rollback_Required):
        operations[Operation.Rollback_To_Previous] = ROLLBACK_TO_PREVIOUS
    return operations


@action
def _call(state: CoordinatorState) -> Effect:
    """The operator's choice. A snapshot, or a refused call, is the reconciliation alone."""
    steps = [ModelStep(state)]
    for operation, actions in accepted(state).items():
        called = Mark(Label.Called, LATEST, operation, state.phase)
        steps.append(ModelStep(doing(state, *actions, *_RETURN), None, (called,), is_chance=True))
    return steps


def snapshot(state: CoordinatorState) -> CoordinatorState:
    return doing(state, reconcile(), _conclude(False))


def crash(state: CoordinatorState) -> ModelStep:
    """The coordinator's process ends. Each image then meets the end of its lane, and exits."""
    held = [
        slot.image for slot in state.slots if slot.image is not None and slot.is_open and not slot.has_exited
    ]
    marks = tuple(Mark(Label.Orphaned, image, phase=state.phase) for image in held)
    return ModelStep(CoordinatorState(is_closed=True), None, marks + _uncompensated(state) + outcome(state))


def initialize(state: CoordinatorState) -> ModelStep:
    """After a Shutdown. It may be a new object, or the old one with its poison."""
    survives = (Mark(Label.Poison_Survives),) * any(slot.is_poisoned for slot in state.slots)
    fresh = CoordinatorState(unrecorded_kill=state.unrecorded_kill)
    return ModelStep(fresh, None, (Mark(Label.Initialized), *survives), is_chance=True)


def starting(state: CoordinatorState) -> CoordinatorState:
    return doing(state, *START_UPGRADE, *_RETURN)


@action
def _recall(state: CoordinatorState) -> Effect:
    is_held = state.candidate is not None and state.slots[state.candidate].image == LATEST
    return [ModelStep(state, None, outcome(state._replace(is_undecided=is_held, is_rolling_back=False)))]


def recalling_outcome(state: CoordinatorState) -> CoordinatorState:
    """A capture that begins here still judges the latest transaction, as long as its candidate is held."""
    if state.candidate is None:
        return state._replace(is_undecided=False)
    return state if state.is_undecided else doing(state, _recall())


def rolling_back(state: CoordinatorState) -> CoordinatorState:
    """With its images already drained."""
    return doing(state._replace(is_rolling_back=True), *_ROLLBACK_START, *_RETURN)


def not_rolling_back(state: CoordinatorState) -> CoordinatorState:
    """What looked like a rollback, up to its provision, was a Shutdown, an Initialize and a first start."""
    rest = START_UPGRADE[START_UPGRADE.index(send(Kind.Provision)) + 1 :]
    return doing(
        state._replace(plan=None, is_rolling_back=False, retained=None, replaced=None), *rest, *_RETURN
    )


@lru_cache(maxsize=20_000)
def steps(state: CoordinatorState) -> tuple[ModelStep, ...]:
    """Every step that the coordinator, or its operator, can take next."""
    if state.is_closed and state.plan is None:
        return (initialize(state)._replace(surprises=1),)  # see the assumption `ids`
    if state.plan is None:
        # An operator who ends with no Shutdown may overlook a dead image. A snapshot leaves the same records.
        overlooks = any(slot.is_reaped for slot in state.slots)
        finalizing = ModelStep(doing(state, *FINALIZE), surprises=int(overlooks), is_chance=True)
        return ModelStep(snapshot(doing(state, _call())), is_chance=True), finalizing
    before = state
    while (plan := state.plan) and not (plan.first.waits and state is not before):
        effect = plan.first.run(state._replace(plan=plan.rest))
        if isinstance(effect, list):
            return tuple(effect) if state is before else (ModelStep(state),)
        state = effect
    return (ModelStep(state),)


def awaited_slots(state: CoordinatorState) -> tuple[int, ...]:
    """Those whose images the coordinator's next step depends on."""
    if state.plan is None or not state.plan.first.waits:
        return ()
    return (0, 1) if state.plan.first is reconcile() else (state.focus,)


def is_waiting(state: CoordinatorState) -> bool:
    """For a reply or an exit."""
    return len(awaited_slots(state)) == 1
