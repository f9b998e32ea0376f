"""From one state and one observation, each way in which the model can go on.

The coordinator's hidden steps are put off until one of its records, or a silence, shows that it has moved.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

from flyology_scapy.analysis.check.hidden import (
    Allowance,
    Way,
    hidden_replies,
    hidden_steps,
    walk,
    without_late_kill,
)
from flyology_scapy.analysis.check.observations import ENDINGS, Observation, Sign
from flyology_scapy.analysis.check.waiting import by_end, by_pause, by_silence, caught_up
from flyology_scapy.model import agent, coordinator
from flyology_scapy.model.beginnings import just_drained
from flyology_scapy.model.lanes import counted
from flyology_scapy.model.sight import Sight
from flyology_scapy.model.state import (
    LATEST,
    PERHAPS,
    UNSEEN,
    CoordinatorState,
    Flaw,
    Process,
    Reply,
    SlotState,
)
from flyology_scapy.model.steps import Act, Deed, Label, Mark, ModelStep
from flyology_scapy.protocol.conversation import DONE, TABLE, State
from flyology_scapy.protocol.wire import Kind, Sender

_DEEDS = {
    Sign.Spawn: Deed.Spawn,
    Sign.Spawn_Failure: Deed.Spawn_Failure,
    Sign.Command: Deed.Command,
    Sign.Handoff: Deed.Handoff,
    Sign.Send_Failure: Deed.Send_Failure,
    Sign.All_Read: Deed.Read,
    Sign.End_Read: Deed.Read_End,
    Sign.Close: Deed.Close,
    Sign.Kill: Deed.Kill,
    Sign.Next: Deed.Open,
    Sign.Gap: Deed.Open,
}
_REACHED_BY = [{row.next_state for row in TABLE.values() if row.sender is sender} for sender in Sender]
_UNANSWERED = _REACHED_BY[Sender.Coordinator] - _REACHED_BY[Sender.Agent]
_DRAINING = (Kind.Drain_Message, Kind.Drained_Message, Kind.Failure_Message, None)
# The coordinator is Flyology's own code, and an agent may be anyone's, so this is the more surprising.
_WRONG_COMMAND = 2


@lru_cache(maxsize=50_000)
def ways(state: CoordinatorState, seen: Observation, allowance: Allowance) -> tuple[Way, ...]:
    least: dict[tuple[CoordinatorState, tuple[Mark, ...]], Way] = {}
    for way in _WAYS.get(seen.sign, _by_coordinator)(Way(state), seen, allowance):
        known = least.get(key := (way.state, way.marks))
        if way.surprises <= allowance.limit and (known is None or way.surprises < known.surprises):
            least[key] = way
    return tuple(least.values())


def _violating(way: Way, seen: Observation, surprises: int) -> Way:
    """From here on the table says nothing of this image. The channel's own rules report a flaw."""
    state, number = way.state, way.state.slot_of(seen.image)
    label = Label.Second_Candidate if number is None and seen.kind not in _DRAINING else Label.Violation
    is_news = seen.flaw is Flaw.Sound and (number is None or state.slots[number].conversation is not None)
    after = state if number is None else state.with_slot(number, conversation=None)
    return way.noting(after, *[Mark(label, seen.image, 0, state.phase)] * is_news, surprises=surprises)


def _closing_hole(way: Way, number: int, sender: Sender) -> Way:
    commands, replies = holes = way.state.slots[number].holes
    after = commands and sender is Sender.Agent, replies and sender is Sender.Coordinator
    return way._replace(state=way.state.with_slot(number, holes=after)) if holes[sender] else way


# The coordinator's records.


def _by_coordinator(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    number = start.state.slot_of(seen.image)
    slot = None if number is None else start.state.slots[number]
    if _is_taken(slot, seen):
        yield start.surprising(is_odd := bool(slot and _hints_at_a_loss(slot, seen)))
        if not is_odd:
            return
    deed = _DEEDS[seen.sign]
    for way in walk(start, allowance.limit, lambda state: hidden_steps(state, allowance)):
        if seen.kind is Kind.Drain_Message and allowance.sight.misses_upgrade is not False:
            yield from _replaced_unseen(way, seen, allowance.sight)
        for step in coordinator.steps(way.state):
            if step.act and step.act.deed is deed:
                if deed is Deed.Open:
                    # A start rarely overlooks a dead image, so the record of its burial may as well be lost.
                    overlooks = allowance.sight.sees(Deed.Close, LATEST) and any(
                        each.has_exited for each in way.state.slots
                    )
                    yield without_late_kill(way.then(step)).surprising(overlooks)
                elif step.act.image == seen.image:
                    yield from _recorded(way, step, step.act, seen)
    if deed is Deed.Close and allowance.limit and not allowance.sight.sees(Deed.Crash, seen.image):
        yield from (way.surprising() for way in _by_crash(start, seen, allowance))
    elif deed in (Deed.Command, Deed.Handoff):  # or else it is one too many
        surprises = {Flaw.Sound: _WRONG_COMMAND if seen.kind else 1, Flaw.Copy: 0}.get(seen.flaw, 1)
        yield _violating(start, seen, surprises)


def _replaced_unseen(way: Way, seen: Observation, sight: Sight) -> Iterator[Way]:
    """The drain is part of a whole upgrade to an image with no tap. See the assumption `unseen`."""
    state = way.state
    if state.plan or state.is_undecided or state.candidate is not None or state.active is None:
        return
    marks = () if sight.misses_upgrade else (Mark(Label.Replaced_Unseen, seen.image),)
    if state.slots[state.active].image == seen.image:
        yield from (way.noting(after, *marks, surprises=len(marks)) for after in just_drained(seen.image))


def _is_taken(slot: SlotState | None, seen: Observation) -> bool:
    """The step may leave no record, and the model has already taken it."""
    if seen.sign is Sign.Close:
        return not (slot and slot.is_open)
    if seen.sign is Sign.All_Read:
        return not (slot and slot.unread)
    return seen.sign is Sign.End_Read and (slot is None or bool(slot.is_poisoned))


def _hints_at_a_loss(slot: SlotState, seen: Observation) -> bool:
    if seen.sign is Sign.Close:  # a lane that was never greeted is closed only after the kill
        return not (slot.commands or slot.has_exited or slot.is_poisoned)
    return seen.sign is Sign.All_Read and slot.conversation in _UNANSWERED


def _recorded(way: Way, step: ModelStep, act: Act, seen: Observation) -> Iterator[Way]:
    """The way with this step added, if the step can be what was observed."""
    number = way.state.slot_of(seen.image)
    assert number is not None
    slot = way.state.slots[number]
    taken = way.then(step)
    if seen.had_unread and _has_read_all(slot):
        taken = taken.surprising(2)
    elif seen.had_unread is False and slot.unread:  # the Unread event may be lost
        taken = taken.surprising()
    if seen.sign is Sign.Command:
        yield _commanded(
            _closing_hole(taken, number, Sender.Coordinator), act, seen, slot.conversation is None
        )
    elif seen.sign is Sign.All_Read:
        yield from [taken] * (len(slot.unread) == 1)
    elif seen.sign is not Sign.Send_Failure or act.kind == (seen.kind or 0):
        yield taken


def _commanded(way: Way, sent: Act, seen: Observation, is_uncounted: bool) -> Way:
    state = way.state
    if seen.flaw is not Flaw.Sound:
        return _violating(way, seen, int(seen.kind not in (None, sent.kind) or seen.flaw is Flaw.Copy))
    if seen.kind != sent.kind:
        return _violating(way, seen, _WRONG_COMMAND)
    if counted(seen.sequence) != sent.sequence and not is_uncounted:
        return _violating(way, seen, 1)
    if (
        seen.kind is Kind.Provision
        and state.is_rolling_back
        and state.retained not in (UNSEEN, PERHAPS, *seen.alike)
    ):
        return way.noting(coordinator.not_rolling_back(state), Mark(Label.Initialized))
    return way


def _by_crash(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    for way in caught_up(start, allowance.sight):
        number = way.state.slot_of(seen.image)
        is_belied = seen.had_unread and number is not None and _has_read_all(way.state.slots[number])
        yield way.then(coordinator.crash(way.state)).surprising(2 * bool(is_belied))


def _has_read_all(slot: SlotState) -> bool:
    """Once a peer has left the table, bytes that are left may be part of a bad frame."""
    return not slot.unread and slot.conversation is not None


# An image's records.


def _by_reply(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    number = start.state.slot_of(seen.image)
    if number is None:
        yield _violating(start, seen, int(seen.flaw is Flaw.Sound))
        return
    frame = Reply(seen.kind, seen.flaw, seen.compensation)

    def is_next(state: CoordinatorState) -> bool:
        return counted(state.slots[number].replies + 1) == counted(seen.sequence)

    def fits(state: CoordinatorState) -> bool:
        slot = state.slots[number]
        is_free = slot.conversation is None or seen.flaw is not Flaw.Sound
        return slot.image == seen.image and (is_free or (is_next(state) and agent.may_reply(slot, seen.kind)))

    def before_it(state: CoordinatorState) -> tuple[ModelStep, ...]:
        if fits(state) or state.slots[number].image != seen.image:
            return ()
        return hidden_steps(state, allowance) + hidden_replies(state, number, allowance)

    def replying(way: Way, reply: Reply) -> Way:
        way = _closing_hole(way, number, Sender.Agent)
        return way.then(agent.reply(way.state, number, reply))

    yield from (replying(way, frame) for way in walk(start, allowance.limit, before_it) if fits(way.state))
    if not fits(start.state):
        yield replying(
            _violating(start, seen, 1), frame if is_next(start.state) else frame._replace(flaw=Flaw.Header)
        )
    elif (
        seen.kind is Kind.Failure_Message
        and allowance.sight.shows_replies_when_read(seen.image)
        and start.state.slots[number].conversation is State.Draining
    ):  # it may have come long before the Drain
        before_drain = start.state.with_slot(number, conversation=State.Active)
        yield replying(start._replace(state=before_drain), frame)


def _by_ending(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    state, sight, sign = start.state, allowance.sight, seen.sign
    number = state.slot_of(seen.image)
    if state.unrecorded_kill == seen.image:
        yield start._replace(state=state._replace(unrecorded_kill=None))
    elif number is None or state.slots[number].has_exited:
        # This path has supposed an end that was still to come, unless the coordinator has gone before it.
        yield start.surprising(sign is Sign.Kill or not (sign is Sign.Hang_Up or state.is_closed))
    elif sign is Sign.Hang_Up and not sight.abilities.takes_close_for_exit:
        yield start.then(agent.end(state, number, Process.Hung_Up))
    else:
        if sign in (Sign.Kill, Sign.Anyones_Kill):
            yield from _by_coordinator(start, seen._replace(sign=Sign.Kill), allowance)
        if sign in (Sign.Clean_Exit, Sign.Hang_Up):
            yield from _exiting_cleanly(start, number, seen, allowance)
        if sign is not Sign.Clean_Exit:
            yield _dying(start, number, seen, allowance)


def _exiting_cleanly(start: Way, number: int, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    slot = start.state.slots[number]

    def is_done(state: CoordinatorState) -> bool:
        return state.slots[number].image == seen.image and state.slots[number].conversation in DONE

    def finishing(state: CoordinatorState) -> tuple[ModelStep, ...]:
        if is_done(state) or state.slots[number].image != seen.image:
            return ()
        commands = hidden_steps(state, allowance) if slot.holes[Sender.Coordinator] else ()
        return hidden_replies(state, number, allowance) + commands

    for way in walk(start, allowance.limit, finishing):
        if is_done(way.state) or (way is start and seen.sign is Sign.Clean_Exit):
            yield way.then(agent.end(way.state, number, Process.Exited_Cleanly))


def _dying(start: Way, number: int, seen: Observation, allowance: Allowance) -> Way:
    slot, sign = start.state.slots[number], seen.sign
    step = agent.end(
        start.state, number, Process.Exited_Badly, by_signal=sign not in (Sign.Bad_Exit, Sign.Hang_Up)
    )
    was_closed_under_it = slot.commands > 0 and not slot.is_open and not slot.is_poisoned
    surprises = {
        Sign.Kill: True,  # the library closes a lane before it kills, so this is the main program's doing
        Sign.Hang_Up: slot.conversation in DONE,  # see the assumption `unseen`
        # A kill follows a close at once, so an image that outlives it has as likely lost its coordinator.
        Sign.Bad_Exit: was_closed_under_it and not allowance.sight.sees(Deed.Crash, seen.image),
    }
    return start.then(step).surprising(surprises.get(sign, False))


def _by_hole(start: Way, seen: Observation, allowance: Allowance) -> Iterator[Way]:
    if (number := start.state.slot_of(seen.image)) is not None:
        commands, replies = start.state.slots[number].holes
        holes = commands or seen.sign is Sign.Commands_Missed, replies or seen.sign is Sign.Replies_Missed
        start = start._replace(state=start.state.with_slot(number, holes=holes))
    yield start


_WAYS: dict[Sign, Callable[[Way, Observation, Allowance], Iterator[Way]]] = {
    Sign.Crash: _by_crash,
    Sign.Reply: _by_reply,
    **dict.fromkeys(ENDINGS, _by_ending),
    **dict.fromkeys((Sign.Commands_Missed, Sign.Replies_Missed), _by_hole),
    **dict.fromkeys((Sign.Silence, Sign.No_Clock), by_silence),
    Sign.End: by_end,
    Sign.Pause: by_pause,
}
