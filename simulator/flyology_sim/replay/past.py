"""What must have come before the capture: an image's frames, and the operation that is in progress."""

from functools import cache

from flyology_scapy.model import coordinator
from flyology_scapy.model.state import CoordinatorState, SlotState
from flyology_scapy.model.steps import Act, Deed
from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.policy import Operation, Phase
from flyology_scapy.protocol.wire import Kind, Sender

_Past = tuple[tuple[Deed, Kind, int], ...]  # with each frame's sequence

_SERVING = State.Active, 5, 6


@cache
def _pasts() -> dict[tuple[State | None, int, int], _Past]:
    """By the state and the counts of commands and replies that they lead to. The untroubled one wins."""
    pasts: dict[tuple[State | None, int, int], _Past] = {}

    def walk(state: State, commands: int, replies: int, past: _Past) -> None:
        if pasts.setdefault((state, commands, replies), past) is past:
            for _, sender, kind, following, _, _ in (row for row in TABLE.values() if row.state is state):
                if sender is Sender.Coordinator:
                    walk(following, commands + 1, replies, (*past, (Deed.Command, kind, commands + 1)))
                else:
                    walk(following, commands, replies + 1, (*past, (Deed.Reply, kind, replies + 1)))

    walk(State.Spawned, 0, 0, ())
    return pasts


def past_of(image: int, slot: SlotState | None) -> list[Act]:
    """An image that the model does not hold is taken to have been serving."""
    past = _pasts().get((slot.conversation, slot.commands, slot.replies) if slot else _SERVING, ())
    acts = []
    for deed, kind, sequence in past:
        acts.append(Act(deed, image, kind, sequence))
        if kind is Kind.Capability_Ready and (slot is None or slot.has_listener):
            acts.append(Act(Deed.Handoff, image))
    return acts


def operation_in(state: CoordinatorState) -> Operation | None:
    """By an action that only it has left to do. None where the latest command tells as much."""
    plan, actions = state.plan, []
    while plan:
        actions.append(plan.first)
        plan = plan.rest
    if state.is_rolling_back:
        return Operation.Rollback_To_Previous if coordinator.START_UPGRADE[0] in actions else None
    for operation, last in (
        (Operation.Shutdown, coordinator.SHUTDOWN[-1]),
        (Operation.Promote, coordinator.PROMOTE[-1]),
        (Operation.Begin_Canary, coordinator.BEGIN_CANARY[-1]),
    ):
        if last in actions:
            return operation
    return Operation.Cancel if Phase.Cancelling <= state.phase <= Phase.Compensating else None
