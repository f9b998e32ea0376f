"""An inferred image on its way into a scenario: its faults get the timing that the outcome needs."""

from collections import defaultdict

from flyology_scapy.capture.events import Descriptor, Exit
from flyology_scapy.model.state import SlotState
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.images import DEFAULT_TIMEOUT_S, Fault, Hook, HookFault, Image, KillFault, TaskFault
from flyology_sim.kernel.core import NS_PER_S
from flyology_sim.replay.modelled.agents import NEVER_READY, SHORT_S, InferredImage
from flyology_sim.replay.tracks import Track, kind_of, occurrence_of
from flyology_sim.scenarios.tables import MAXIMUM_SECONDS

MARGIN_S = 0.05  # more than any healthy operation takes in the simulator

_PROVISIONING_FRAMES = 4  # the agent's, up to Prepared_Message
_SLOW_HOOKS: dict[Kind, Hook] = {
    Kind.Capability_Ready: "prepare",
    Kind.Ready_Message: "ready",
    Kind.Admission_Revoked_Message: "request_stop",
    Kind.Compensation_Message: "compensate",
}


def rounded(value: float) -> float:
    return round(min(value, MAXIMUM_SECONDS), 3)


def span_of(began_ns: int, ended_ns: int) -> float | None:
    """None with no clock, or one that counts whole seconds."""
    return (ended_ns - began_ns) / NS_PER_S if began_ns % NS_PER_S or ended_ns % NS_PER_S else None


class Draft:
    """One image, while the operations that concern it add to its faults."""

    def __init__(self, track: Track, inferred: InferredImage, started_s: float) -> None:
        self.track, self._started_s = track, started_s
        self.image, self._is_whole, self._next_kind, _ = inferred
        self._said = track.frames_from(Sender.Agent)
        self._stalls: dict[int, float] = defaultdict(float)
        self._ends_in_time = False
        self._time_deadlines()

    @property
    def ends_by_itself(self) -> bool:
        how = next((p.item for p in self.track.packets if type(p.item) is Exit), None)
        if how is None:  # over TCP, only a last word tells a failure from a kill
            return Kind.Failure_Message in map(kind_of, self._said) or (
                self._next_kind is None and Kind.Drained_Message in map(kind_of, self._said)
            )
        return not how.signal and self._is_whole

    def add(self, fault: Fault) -> None:
        if fault not in self.image.faults:
            self.image = self.image._replace(faults=(*self.image.faults, fault))

    def _replace(self, old: Fault, new: Fault) -> None:
        self.image = self.image._replace(faults=tuple(new if f is old else f for f in self.image.faults))

    def _time_deadlines(self) -> None:
        """A deadline of the agent's lasts as long as the silence before the frame that it caused."""
        image, frames = (
            self.image,
            [(p.time_ns, frame.kind) for p in self.track.packets if (frame := p.frame)],
        )

        def silence_s(first: Kind, last: Kind) -> float:
            ended_ns = next((time_ns for time_ns, kind in frames if kind is last), 0)
            began = [time_ns for time_ns, kind in frames if kind is first and time_ns <= ended_ns]
            span_s = span_of(began[0], ended_ns) if began else None
            return SHORT_S if span_s is None else rounded(max(span_s - MARGIN_S / 5, MARGIN_S / 5))

        if image.ready_timeout_s == SHORT_S:
            image = image._replace(
                ready_timeout_s=silence_s(Kind.Start_Canary_Message, Kind.Admission_Revoked_Message)
            )
        if image.drain_timeout_s == SHORT_S:
            is_revoked = any(kind is Kind.Admission_Revoked_Message for _, kind in frames)
            first = Kind.Admission_Revoked_Message if is_revoked else Kind.Drain_Message
            drain_s = silence_s(first, Kind.Failure_Message)
            faults = [
                f._replace(seconds=rounded(f.seconds * drain_s / SHORT_S)) if type(f) is TaskFault else f
                for f in image.faults
            ]
            image = image._replace(drain_timeout_s=drain_s, faults=tuple(faults))
        self.image = image

    def _kind_at(self, index: int) -> Kind | None:
        return kind_of(self._said[index]) if index < len(self._said) else self._next_kind

    @property
    def is_killed(self) -> bool:
        return any(type(fault) is KillFault for fault in self.image.faults)

    def stall(self, slot: SlotState, seconds: float, has_read_it: bool = False) -> None:
        """The awaited frame, or the exit, must not come within that time."""
        frames_read = slot.replies - len(slot.unread) - has_read_it
        awaits_ready = slot.commands == frames_read == _PROVISIONING_FRAMES
        if (
            awaits_ready
            and NEVER_READY in self.image.faults
            and self.image.ready_timeout_s == DEFAULT_TIMEOUT_S
        ):
            self.image = self.image._replace(ready_timeout_s=rounded(max(DEFAULT_TIMEOUT_S, 2 * seconds)))
        else:
            self._stalls[frames_read] += seconds

    def kill_during(self, unsent: Kind | None = None) -> None:
        """The coordinator met the image's end in the middle of an operation, perhaps as it sent a frame."""
        sent = self.track.frames_from(Sender.Coordinator)
        last = next((p for p in self.track.packets[::-1] if isinstance(p.item, bytes | Descriptor)), None)
        if unsent:
            self.add(KillFault(unsent, "before", occurrence_of(unsent, sent)))
        elif self.ends_by_itself:
            return
        elif last and type(last.item) is bytes and (kind := kind_of(last.item)):
            self.add(KillFault(kind, "after", occurrence_of(kind, self.track.frames_from(last.sender)[:-1])))
        else:
            self.add(KillFault(Kind.Capability_Adopted, "before") if last else KillFault())

    def give_up(self) -> None:
        """The coordinator read a Failure_Message. Where no fault gives one there, a kill comes closest."""
        if not self._is_whole and (kind := self._next_kind):
            self.add(KillFault(kind, "before", occurrence_of(kind, self._said)))

    def damage(self, fault: Fault) -> None:
        """It accounts for what the inferred image does not."""
        self._is_whole = True
        self.add(fault)

    def wait_for_end(self, now_s: float) -> float:
        """How long the operator must wait, now, for the image to have ended by itself, and no sooner."""
        self._ends_in_time = True
        age_s = rounded(now_s - self._started_s + MARGIN_S)
        for fault in self.image.faults:
            if type(fault) is TaskFault and fault.when == "ready":
                self._replace(fault, fault._replace(seconds=age_s))
                return rounded(age_s + MARGIN_S)
        if self.image.control_timeout_s is not None:
            self.image = self.image._replace(control_timeout_s=age_s)
            return rounded(age_s + MARGIN_S)
        slow = [fault.seconds for fault in self.image.faults if type(fault) is TaskFault]
        return rounded(3 * MARGIN_S + sum(slow) + sum(self._stalls.values()))

    def finish(self) -> Image:
        if not self._ends_in_time:
            self._fail_on_command()
        for index, seconds in self._stalls.items():
            if kind := self._kind_at(index):
                self._slow_down(kind, occurrence_of(kind, self._said[:index]), index, seconds + MARGIN_S)
            else:
                self.image = self.image._replace(linger_s=rounded(seconds + MARGIN_S))
        return self.image

    def _fail_on_command(self) -> None:
        """A failure that crossed a command hangs on a millisecond. Let that command cause it."""
        late = [f for f in self.image.faults if type(f) is TaskFault and f.when == "ready"]
        if not (late or self.image.control_timeout_s):
            return
        faults = tuple(fault for fault in self.image.faults if fault not in late)
        self.image = self.image._replace(faults=faults, control_timeout_s=None)
        frames = [frame for packet in self.track.packets if (frame := packet.frame)]
        kinds = [frame.kind for frame in frames]
        if Kind.Promote_Message in kinds and kinds.count(Kind.Acknowledgment) < 2:
            self.add(HookFault("promoted", "raises", message=frames[-1].payload or b"the server has ended"))
        elif Kind.Cancel_Message in kinds:
            self.add(KillFault(Kind.Cancel_Message))
        elif Kind.Drain_Message in kinds:
            self.add(TaskFault("server", "raises", "drain"))

    def _slow_down(self, kind: Kind, occurrence: int, index: int, seconds: float) -> None:
        faults, seconds, never = self.image.faults, rounded(seconds), index >= len(self._said)
        hook = "promoted" if (kind, occurrence) == (Kind.Acknowledgment, 2) else _SLOW_HOOKS.get(kind)
        if hook in ("promoted", "request_stop") and Kind.Ready_Message not in map(
            self._kind_at, range(index)
        ):
            hook = None
        image = self.image
        if kind is Kind.Failure_Message and image.drain_timeout_s != DEFAULT_TIMEOUT_S:
            self.image = image._replace(drain_timeout_s=max(image.drain_timeout_s, seconds))
            return
        is_cancelled = never and Kind.Cancel_Message in map(
            kind_of, self.track.frames_from(Sender.Coordinator)
        )
        if index == _PROVISIONING_FRAMES and NEVER_READY in faults and not is_cancelled:
            self.image = image._replace(ready_timeout_s=max(image.ready_timeout_s, seconds))
            return
        own = next((fault for fault in faults if type(fault) is HookFault and fault.hook == hook), None)
        if hook == "ready" and never and not own:
            self.add(NEVER_READY)
            self.image = self.image._replace(ready_timeout_s=max(DEFAULT_TIMEOUT_S, rounded(2 * seconds)))
        elif hook and not own:
            self.add(HookFault(hook, "hangs") if never else HookFault(hook, seconds=seconds))
        elif (
            kind is Kind.Drained_Message
            and index > _PROVISIONING_FRAMES
            and not any(type(f) is TaskFault for f in faults)
        ):
            self.add(TaskFault("server", "returns", "drain", seconds * (1 + never)))
            if 2 * seconds >= self.image.drain_timeout_s:
                self.image = self.image._replace(drain_timeout_s=rounded(3 * seconds))
        elif not any(type(f) is WireFault and (f.kind, f.occurrence) == (kind, occurrence) for f in faults):
            self.add(WireFault("delay", kind, occurrence, seconds=rounded(seconds * (1 + never))))
