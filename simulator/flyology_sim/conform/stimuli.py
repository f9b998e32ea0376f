"""A script as the agent meets it: one frame, handoff or close at a time, however the bytes were written."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.payloads import Provision, decode_payload
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import AGENT_KINDS, Kind, Sender, Status
from flyology_scapy.text import counted
from flyology_sim.images import Quit, ScriptStep, Send, SendDescriptors, Shut


class Stimulus(NamedTuple):
    """`step` is its index in the script. It is `usual` if a real coordinator could send it at that point."""

    step: int
    action: Send | SendDescriptors | Shut
    text: str
    usual: bool
    provision: Provision | None = None


@cache
def _after(states: frozenset[State], kind: Kind) -> frozenset[State]:
    """Where a healthy conversation may be after this command, once the agent has said all or part."""
    rows = [TABLE.get((state, Sender.Coordinator, kind)) for state in states]
    reached = set()
    while rows:
        if (row := rows.pop()) and row.next_state not in reached and row.kind is not Kind.Failure_Message:
            reached.add(row.next_state)
            rows += (TABLE.get((row.next_state, Sender.Agent, reply)) for reply in AGENT_KINDS)
    return frozenset(reached)


class _Reader:
    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._stream = StreamDecoder()
        self._states = frozenset({State.Spawned})
        self._sequence = 0
        self._owes_listener = False

    def read(self, index: int, step: ScriptStep) -> Iterator[Stimulus]:
        match step:
            case Send(data):
                earlier = len(self._stream.pending)
                for piece in self._stream.feed(data):
                    yield Stimulus(index, Send(piece[earlier:]), *self._frame(piece))
                    earlier = 0
                if rest := self._stream.pending[earlier:]:
                    yield Stimulus(index, Send(rest), "part of a frame", True)
            case SendDescriptors(carried, marker) if marker:
                usual = self._owes_listener and step == SendDescriptors()
                self._owes_listener = False
                what = ", ".join(kind.name for kind in carried[:3]) or "no descriptor"
                text = "the listener" if carried == (Carried.Listener,) else f"a handoff of {what}"
                if marker != SendDescriptors().marker:
                    text += f" with the marker {marker[:8].hex()}"
                yield Stimulus(index, step, text, usual)
            case Shut("control" | "capability" as lane):
                yield Stimulus(index, step, f"the end of the {lane} lane", False)
            case Shut() | Quit():
                yield Stimulus(index, Shut("both"), "the closing of both lanes", False)

    def _frame(self, data: bytes) -> tuple[str, bool, Provision | None]:
        status, (kind, authority, sequence, payload) = decode(data)
        self._sequence += 1
        if status is not Status.Decoded:
            return f"a frame with {status.name}", False, None
        if authority != self._authority:
            return f"{kind.name} under the wrong authority ({authority})", False, None
        if sequence != self._sequence:
            return f"{kind.name} with the wrong sequence ({sequence}, not {self._sequence})", False, None
        status, value = decode_payload(kind, payload)
        if status is not Status.Decoded:
            return f"{kind.name} with a bad payload ({status.name})", False, None
        states = _after(self._states, kind)
        usual = bool(states) and not self._owes_listener
        self._states = states or self._states
        self._owes_listener |= usual and kind is Kind.Expect_Capability
        if payload and value is None and kind is not Kind.Failure_Message:
            return f"{kind.name} with a stray payload of {counted(len(payload), 'byte')}", False, None
        return kind.name, usual, value if isinstance(value, Provision) else None

    @property
    def inside_a_frame(self) -> bool:
        return bool(self._stream.pending)


def stimuli_of(steps: Sequence[ScriptStep], authority: Authority) -> list[Stimulus]:
    reader = _Reader(authority)
    found = [stimulus for index, step in enumerate(steps) for stimulus in reader.read(index, step)]
    if reader.inside_a_frame and not any(isinstance(stimulus.action, Shut) for stimulus in found):
        last = max(index for index, stimulus in enumerate(found) if isinstance(stimulus.action, Send))
        found[last] = found[last]._replace(usual=False)  # an agent may give up on a frame that never ends
    return found
