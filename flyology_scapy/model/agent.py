"""What an image can do: say what the conversation table allows, give up at any point, and end in any way."""

from flyology_scapy.model.lanes import counted
from flyology_scapy.model.state import CoordinatorState, Flaw, Process, Reply, SlotState
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.conversation import DONE, TABLE, State
from flyology_scapy.protocol.wire import Kind, Sender, sender_of

_REPLIES = tuple(kind for kind in Kind if sender_of(kind) is Sender.Agent)
_MOST_UNREAD = 6  # more than a real agent can send unasked; the coordinator never gets to the rest


def _mark(state: CoordinatorState, slot: SlotState, label: Label) -> Mark:
    assert slot.image is not None
    return Mark(label, slot.image, slot.conversation or 0, state.phase)


def may_reply(slot: SlotState, kind: Kind | None) -> bool:
    if slot.conversation is None:
        return True
    if kind is Kind.Failure_Message and not slot.has_given_up:
        return True
    is_early = kind is Kind.Capability_Adopted and not slot.has_listener
    return (slot.conversation, Sender.Agent, kind) in TABLE and not is_early


def reply(state: CoordinatorState, number: int, frame: Reply) -> ModelStep:
    """The image sends a frame. One that no real agent sends ends all that the table says about it."""
    slot = state.slots[number]
    conversation, marks = slot.conversation, []
    if frame.flaw is not Flaw.Sound or not may_reply(slot, frame.kind):
        conversation = None
        marks.append(_mark(state, slot, Label.Misspoke))
    elif (
        conversation is not None
        and frame.kind
        and (row := TABLE.get((conversation, Sender.Agent, frame.kind)))
    ):
        conversation = row.next_state
    gives_up = frame.kind is Kind.Failure_Message and not slot.has_given_up
    if gives_up:
        marks.append(_mark(state, slot, Label.Gave_Up))
    if conversation is State.Failed_Active:
        marks.append(_mark(state, slot, Label.Failure_Unnoticed))
    elif conversation is State.Recovery_Revoked:
        marks.append(_mark(state, slot, Label.Withdrew))
    sequence = counted(slot.replies + 1)
    after = state.with_slot(
        number,
        conversation=conversation,
        replies=sequence,
        unread=(*slot.unread, frame)[:_MOST_UNREAD],
        has_given_up=slot.has_given_up or gives_up,
    )
    assert slot.image is not None
    return ModelStep(after, Act(Deed.Reply, slot.image, frame.kind or 0, sequence), tuple(marks))


def end(state: CoordinatorState, number: int, process: Process, by_signal: bool = False) -> ModelStep:
    """The image hangs up or exits."""
    slot = state.slots[number]
    assert slot.image is not None
    is_done = slot.conversation in DONE
    # An agent whose lane is closed under it exits with 1, which is no fault of its own.
    is_unasked = slot.process is Process.Running and not is_done and (slot.is_open or by_signal)
    is_clean = process is Process.Exited_Cleanly
    deed = Deed.Hang_Up if process is Process.Hung_Up else Deed.Finish if is_clean and is_done else Deed.Die
    # See the assumption `exit`.
    quits = is_clean and is_unasked and slot.conversation is not None and not slot.has_given_up
    marks = (_mark(state, slot, Label.Died),) * is_unasked
    return ModelStep(state.with_slot(number, process=process), Act(deed, slot.image), marks, int(quits))


def replies(state: CoordinatorState, number: int) -> list[ModelStep]:
    slot = state.slots[number]
    if slot.image is None or slot.conversation is None:
        return []
    return [reply(state, number, Reply(kind)) for kind in _REPLIES if may_reply(slot, kind)]


def endings(state: CoordinatorState, number: int) -> list[ModelStep]:
    slot = state.slots[number]
    if slot.image is None or slot.has_exited:
        return []
    finishing = [end(state, number, Process.Exited_Cleanly)] if slot.conversation in DONE else []
    return [*finishing, end(state, number, Process.Exited_Badly)._replace(is_chance=True)]
