"""Find the application faults that make the model agent say what a captured one said.

The model gets the coordinator's recorded frames, far apart, so that each answer has one cause. Only what an
application or the operating system can do is tried: a hook or a task that fails or takes its time, a
deadline, a kill. No frame of the agent is ever scripted. A real agent can fail in more ways than these, so
where none of them fits, the closest is taken.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from flyology_scapy.capture.events import Carried, Close, Descriptor, Exit, Spawn, Task
from flyology_scapy.protocol.frame import Authority, encode
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, encode_payload
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import (
    AUTHORITY_BYTES,
    HEADER_LENGTH,
    KIND_OFFSET,
    U64_MAX,
    Compensation,
    Kind,
    Sender,
)
from flyology_sim.hosts.journal import Fired, Item
from flyology_sim.hosts.virtual import VirtualHost
from flyology_sim.images import (
    Hook,
    HookFault,
    Image,
    Pause,
    Quit,
    ScriptStep,
    Send,
    SendDescriptors,
    TaskFault,
)
from flyology_sim.kernel.core import NS_PER_S
from flyology_sim.peers.script import drive_agent
from flyology_sim.replay.tracks import Track, TrackPacket, frame_of, kind_of

STEP_S = 2.0
SHORT_S = 0.4  # an agent's deadline that is meant to pass
NEVER_READY = HookFault("ready", "never")
UNKNOWN_EXCEPTION = "UNKNOWN_EXCEPTION"
UNKNOWN_MESSAGE = b"not on the wire"

_HOOKS: tuple[Hook, ...] = ("prepare", "ready", "promoted", "request_stop")
_MAXIMUM_PACKETS = 64  # no real channel has as many, so the rest tell nothing
_MAXIMUM_SHAPES = 10_000
_PLAIN_AUTHORITY = Authority(U64_MAX, U64_MAX, U64_MAX)
_PLAIN_PAYLOADS: dict[type, bytes] = {
    Provision: encode_payload(Provision()),
    Proof: encode_payload(Provision().proof),
}


class InferredImage(NamedTuple):
    """An image that behaves as a captured one did.

    It `is_whole` if it gives every packet, failure texts aside. `next_kind` is what it would have sent next.
    Each of `unseen` is a task event or a fault, with the index in the track of the packet that it comes
    after, or, if `True`, before.
    """

    image: Image
    is_whole: bool = True
    next_kind: Kind | None = None
    unseen: tuple[tuple[int, bool, Task | Fired], ...] = ()


class _AgentTrace:
    """One track, as commands for the model and as what the model must answer."""

    def __init__(self, track: Track) -> None:
        self.track = track
        self.commands: list[tuple[int, ScriptStep]] = []
        # An index in the track, how many commands precede it, and what was said.
        self.said: list[tuple[int, int, object]] = []
        self.failure: bytes | None = None
        self.result = Compensation.Compensated
        self.started = 0  # commands up to Start_Canary
        self.closed_at = self.agent_closed_at = len(track.packets)
        for index, packet in enumerate(track.packets):
            if len(self.commands) + len(self.said) < _MAXIMUM_PACKETS:
                self._hear(index, packet)

    def _hear(self, index: int, packet: TrackPacket) -> None:
        item, frame = packet.item, packet.frame
        if type(item) is Close and packet.sender is Sender.Coordinator:
            self.closed_at = min(index, self.closed_at)
        elif type(item) is Close:
            self.agent_closed_at = index
        elif packet.sender is Sender.Agent and isinstance(item, bytes | Exit | Descriptor):
            self.said.append((index, len(self.commands), self._plain(item) if type(item) is bytes else item))
            if frame and frame.kind is Kind.Failure_Message and self.failure is None:
                self.failure = frame.payload
            elif frame and isinstance(result := decode_payload(frame.kind, frame.payload)[1], Compensation):
                self.result = result
        elif type(item) is bytes:
            self.commands.append((index, Send(self._plain(item))))
            if frame and frame.kind is Kind.Start_Canary_Message:
                self.started = self.started or len(self.commands)
        elif type(item) is Descriptor:
            carried = (item.carried or Carried.Listener,) * min(item.descriptors, 2)
            self.commands.append((index, SendDescriptors(carried, item.marker)))

    def _plain(self, data: bytes) -> bytes:
        """With a fixed authority and provision, so that one run of the model serves many images."""
        if (frame := frame_of(data)) is None or frame.authority != self.track.authority:
            return data
        payload = _PLAIN_PAYLOADS.get(type(decode_payload(frame.kind, frame.payload)[1]), frame.payload)
        return encode(frame._replace(authority=_PLAIN_AUTHORITY, payload=payload))

    def guesses(self) -> Iterator[tuple[Image, int]]:
        """Images, simplest first, each with how many of the commands it lives to read."""
        result = (
            () if self.result is Compensation.Compensated else (HookFault("compensate", result=self.result),)
        )
        for (failing, read), (unready, ready_s) in product(
            self._failures(), (((), 30.0), ((NEVER_READY,), 30.0), ((NEVER_READY,), SHORT_S))
        ):
            if not unready or (self.started and not any(f[0] == "ready" for f in failing.faults)):
                faults = (*failing.faults, *unready, *result)
                yield failing._replace(faults=faults, ready_timeout_s=ready_s), read

    def _failures(self) -> Iterator[tuple[Image, int]]:
        text, total = self.failure, len(self.commands)
        yield Image(), total
        waits = Image(control_timeout_s=2 * STEP_S)
        crossed = [read for read in (total, total - 1, total - 2) if read >= 0]
        if text is None:
            yield from (
                (waits, read) for read in crossed[: 3 if self.agent_closed_at < self.closed_at else 1]
            )
            return
        raises = self._culprit()
        returns = TaskFault("server", "returns")
        if self.started:
            for fault in (raises, returns):
                yield Image(faults=(fault,)), total
                for read in crossed:
                    seconds = max(0, read - self.started) * STEP_S + STEP_S / 2
                    yield Image(faults=(fault._replace(when="ready", seconds=seconds),)), read
            yield Image(faults=(raises._replace(when="drain"),)), total
            slow = [returns._replace(when="drain", seconds=share * SHORT_S) for share in (1.5, 2.5)]
            for fault in (TaskFault(self._straggler(), "hangs", "drain"), *slow):
                yield Image(faults=(fault,), drain_timeout_s=SHORT_S), total
            yield Image(faults=(HookFault("ready", "once"),)), total
            yield from ((waits, read) for read in crossed)
            yield Image(faults=(NEVER_READY,), ready_timeout_s=SHORT_S), total
        for hook in _HOOKS:
            yield Image(faults=(HookFault(hook, "raises", message=text),)), total
        stops = HookFault("request_stop", "stops_then_raises", message=text)
        yield Image(faults=(stops,)), total

    def _tasks(self) -> dict[str, Task]:
        names = Image().task_names
        tasks = (packet.item for packet in self.track.packets if type(packet.item) is Task)
        return {name: task for task in tasks if (name := task.name.decode("latin-1")) in names}

    def _culprit(self) -> TaskFault:
        """The wire tells only that the server failed. A simulated capture tells which task, and how."""
        for name, task in self._tasks().items():
            if task.cause == ExitCause.Abnormal_Completion:
                return TaskFault(name, "aborts")
            if task.cause == ExitCause.Unhandled_Exception:
                return TaskFault(
                    name, "raises", "start", 0.0, task.exception_name.decode("latin-1"), task.message
                )
        return TaskFault("server", "raises", exception=UNKNOWN_EXCEPTION, message=UNKNOWN_MESSAGE)

    def _straggler(self) -> str:
        return next((name for name, task in self._tasks().items() if not task.cause), "server")

    def test(self, image: Image, read: int) -> tuple[InferredImage, tuple[int, bool]]:
        """With how close it comes: the first packet that it does not give, and if its texts are right."""
        packets, said = self.track.packets, iter(self.said)
        unseen: list[tuple[int, bool, Task | Fired]] = []
        pending: list[Task | Fired] = []
        fired: set[Fired] = set()
        expected: bytes | Exit | None = None
        heard, is_word_for_word = next(said, None), True
        for had, item in _run(image, tuple(step for _, step in self.commands[:read])):
            if type(item) is Task and not item.cause:
                unseen.append((self.commands[had - 1][0], False, item._replace(inferred=True)))
            elif type(item) is Task:
                pending.append(item._replace(inferred=True))
            elif type(item) is Fired and item not in fired:
                fired.add(item)
                pending.append(item)
            elif type(item) is bytes or type(item) is Exit:
                if not (heard and had <= heard[1] and _is_same(item, heard[2])):
                    expected = item if not heard or had <= heard[1] else None
                    break
                is_word_for_word &= type(item) is Exit or item == heard[2]
                unseen += [(heard[0], True, each) for each in pending]
                pending, heard = [], next(said, None)
        next_kind = Kind(expected[KIND_OFFSET]) if type(expected) is bytes else None
        if heard and self._is_cut_short(heard[0], next_kind):
            heard = next(said, None)
        inferred = InferredImage(image, not heard, next_kind, tuple(unseen))
        return inferred, (heard[0] if heard else len(packets), is_word_for_word)

    def _is_cut_short(self, index: int, unsent: Kind | None) -> bool:
        """A signal may come at any time, and an agent whose lane is closed under it fails with no word."""
        how = self.track.packets[index].item
        if type(how) is not Exit:
            return False
        is_unheard = self.closed_at < index and (how.code != 0 or unsent is Kind.Failure_Message)
        return bool(how.signal) or is_unheard


@lru_cache(maxsize=4_000)
def _run(image: Image, commands: tuple[ScriptStep, ...]) -> list[tuple[int, Item]]:
    """What the model does, each with the number of commands that it has had by then."""
    steps = [each for command in commands for each in (command, Pause(STEP_S))]
    with VirtualHost() as host:
        host.kernel.run(drive_agent(host, image, _PLAIN_AUTHORITY, steps, linger_s=3 * STEP_S))
    began_ns, done = host.journal.entries[0][0], []
    for time_ns, _, sender, item in host.journal.framed():
        if sender is Sender.Coordinator and type(item) is Close:
            break
        if sender is Sender.Agent:
            done.append((min(len(commands), 1 + int((time_ns - began_ns) / NS_PER_S / STEP_S)), item))
    return done


def _is_same(modelled: bytes | Exit, recorded: object) -> bool:
    if type(modelled) is Exit:  # which nonzero code is the main program's business
        return type(recorded) is Exit and not recorded.signal and bool(modelled.code) == bool(recorded.code)
    kinds = {kind_of(each) if type(each) is bytes else None for each in (modelled, recorded)}
    return modelled == recorded or kinds == {Kind.Failure_Message}


def _shape(track: Track) -> tuple[object, ...]:
    """All that decides what is inferred of a track. Which authority and provision it has does not."""
    spawn, provision = track.packets[0].item, track.provision or Provision()
    assert isinstance(spawn, Spawn)
    authority = b"".join(value.to_bytes(8) for value in spawn[:3])
    known = {encode_payload(provision): 1, encode_payload(provision.proof): 2}
    shape: list[object] = []
    for packet in track.packets[1:]:
        item: object = packet.item
        if type(item) is bytes and item[AUTHORITY_BYTES] == authority:
            payload = item[HEADER_LENGTH:]
            item = (
                item[: AUTHORITY_BYTES.start],
                item[AUTHORITY_BYTES.stop : HEADER_LENGTH],
                known.get(payload, payload),
            )
        shape += packet.sender, type(item), item
    return tuple(shape)


class Agents:
    """Conversations come in few shapes, so each shape is searched once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], InferredImage] = {}

    def infer(self, track: Track) -> InferredImage:
        if type(track.packets[0].item) is not Spawn:
            return InferredImage(Image(missing=True))
        shape = _shape(track)
        inferred = self._known.get(shape) or _closest(_AgentTrace(track))
        if len(self._known) < _MAXIMUM_SHAPES:
            self._known[shape] = inferred
        return inferred


def _closest(trace: _AgentTrace) -> InferredImage:
    said = [item for _, _, item in trace.said]
    if len(said) == 1 and type(said[0]) is Exit and not said[0].signal:  # it ended before its agent ran
        return InferredImage(Image(script=(Quit(said[0].code),)))
    tested = []
    for image, read in trace.guesses():
        tested.append(trace.test(image, read))
        if tested[-1][1] == (len(trace.track.packets), True):
            break
    return max(tested, key=itemgetter(1))[0]
