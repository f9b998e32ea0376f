"""Find operations that make the model coordinator do what the captured one did.

Each operation is the cheapest that fits. When none does, the last few are taken back and tried another way,
and the capture has diverged only where the furthest attempt stopped.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, TypeVar

from flyology_scapy.capture.events import (
    Call,
    Close,
    Closing,
    Operation,
    Return,
    Spawn,
    SpawnFailed,
    authority_of,
)
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.exceptions import AdaError, OperationCancelled, StaleAuthority
from flyology_sim.images import Image
from flyology_sim.kernel.core import Work
from flyology_sim.peers.channel import Channel
from flyology_sim.peers.coordinator import Coordinator, Snapshot
from flyology_sim.peers.slot import Slot
from flyology_sim.replay.damage import frames_from
from flyology_sim.replay.findings import Cause, Divergence, Incident, Note
from flyology_sim.replay.recorded_host import (
    CaptureEnded,
    ChosenToken,
    Mismatch,
    RecordedHost,
)
from flyology_sim.replay.recorded_image import RecordedProcess
from flyology_sim.replay.tracks import Life, Track
from flyology_sim.scenarios.driver import OPERATIONS, operate
from flyology_sim.scenarios.model import STARTS, Doing, Step

T = TypeVar("T")
Saved = list[tuple[object, str, object]]

REVISABLE_OPERATIONS = 6
MAXIMUM_COST = 4

_ACTIONS = {operation: action for action, operation in OPERATIONS.items()}
_BY_FIRST_FRAME: dict[Kind, tuple[Doing, ...]] = {
    Kind.Start_Canary_Message: ("begin_canary",),
    Kind.Cancel_Message: ("cancel",),
    Kind.Promote_Message: ("promote",),
    Kind.Drain_Message: ("rollback", "shutdown"),
}
_ANY: tuple[Doing, ...] = (
    "snapshot", "promote", "begin_canary", "cancel", "rollback", "shutdown", "start_upgrade", "finalize",
)  # fmt: skip
_IMAGE = Image()


class Inferred(NamedTuple):
    """One operation of the captured coordinator, as the model ran it.

    `first` is set where a coordinator was initialized for it, and `skips` where it skipped ids. `image` is
    the one that it started. It is unfinished if the capture ends in it.
    """

    do: Doing
    snapshot: Snapshot
    error: AdaError | None
    image: Track | None
    incidents: tuple[Incident, ...]
    first: Authority | None
    skips: bool
    is_finished: bool
    is_stale: bool
    is_uncertain: bool  # nothing tells a deadline from a token
    retains_unseen: bool  # it rolls back to an image from before the capture
    at: int
    end: int
    began_ns: int
    ended_ns: int
    notes: list[Note]


_Chain = tuple["_Chain", Inferred] | None  # operations so far, which alternatives share


class _Coordinator(Coordinator):
    """Can be put back as it was, and told what it did before the capture began."""

    _host: RecordedHost

    def save(self) -> Saved:
        saved: Saved = [(self, "__dict__", self.__dict__.copy())]
        for slot in self._slots:
            saved += [(slot, name, getattr(slot, name, None)) for name in Slot.__slots__]
            if isinstance(process := slot.process, RecordedProcess):
                saved += [(slot.channel, name, getattr(slot.channel, name)) for name in Channel.__slots__]
                saved += [(process, name, getattr(process, name)) for name in process.STATE]
        return saved

    @property
    def next_authority(self) -> Authority:
        return self._next

    @property
    def is_closed(self) -> bool:
        return not self._initialized

    @property
    def has_images(self) -> bool:
        return any(slot.occupied for slot in self._slots)

    @property
    def has_retained(self) -> bool:
        return self._retained is not None

    def poison_free_slot(self) -> None:
        self._free_slot._control_poisoned = True

    def resume_rollback(self, provision: Provision) -> None:
        """As a rollback leaves it once every image is drained."""
        self._phase, self._retained = Phase.Rollback_Required, (_IMAGE, provision)

    def swap_slots(self) -> None:
        self._slots = self._slots[1], self._slots[0]

    async def _reconcile(self) -> None:
        self._host.is_reconciling, self._host.candidate = True, self.candidate_process
        await super()._reconcile()
        self._host.is_reconciling = False


def _finish(work: Work[T]) -> T:
    """Nothing suspends on the recorded host."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the coordinator suspended")


class _Search:
    def __init__(self, life: Life, damageable: frozenset[Track]) -> None:
        self.host = RecordedHost(life, damageable)
        self.coordinator: _Coordinator | None = None
        self.is_past_known = not life.began_earlier and life.is_fully_seen
        self.furthest: Divergence | None = None

    def attempts(self) -> Iterator[Inferred]:
        """Each way to explain the next action, cheapest first. The state is that of the one last given."""
        host, ties = self.host, count()
        saved = self.coordinator.save() if self.coordinator else []
        saved += [(host, name, getattr(host, name)) for name in host.STATE]
        saved.append((self, "coordinator", self.coordinator))
        progress, is_fresh = host.progress, True
        queue: list[tuple[int, int, Doing, tuple[int, ...]]] = [
            (0, next(ties), do, ()) for do in self._doings()
        ]
        if host.is_loose:  # the operation's first frame may have been overtaken
            queue += [(1, next(ties), do, ()) for do in _ANY if do not in self._doings()]
        while queue and queue[0][0] <= MAXIMUM_COST:
            cost, _, do, choices = heappop(queue)
            for owner, name, value in () if is_fresh else saved:
                setattr(owner, name, value.copy() if isinstance(value, dict) else value)
            is_fresh = False
            host.begin(choices)
            try:
                inferred = self._attempt(do)
            except Mismatch as mismatch:
                inferred = None
                self._keep(mismatch.divergence)
            forks, made = host.forks, host.choices
            if inferred and host.progress > progress:
                if host.cost <= cost:
                    yield inferred
                else:
                    heappush(queue, (host.cost, next(ties), do, tuple(made)))
            for index, other_cost in reversed(forks):
                heappush(queue, (other_cost, next(ties), do, (*made[:index], 1 - made[index])))

    def _keep(self, divergence: Divergence) -> None:
        if self.furthest is None or _rank(divergence) > _rank(self.furthest):
            self.furthest = divergence

    def _doings(self) -> tuple[Doing, ...]:
        action = self.host.action
        assert action
        self._keep(Divergence(action, Sender.Coordinator, None))
        if type(action.item) is Call:
            return (_ACTIONS.get(action.item.operation, "snapshot"),)
        if isinstance(action.item, Spawn | SpawnFailed):
            if self.coordinator is None and not self.host.life.opens_with_rollback:
                return ("start_upgrade",)
            return "rollback", "start_upgrade"
        frame = action.frame
        return _BY_FIRST_FRAME.get(frame.kind, _ANY) if frame else _ANY

    def last_look(self) -> Inferred | None:
        """A snapshot after the last action, if it finds an image dead."""
        packets = self.host.life.packets
        if any(
            packet.item == Close(Closing.Process_Ended) for packet in packets if type(packet.item) is Close
        ):
            return None
        self.host.begin(())
        inferred = self._attempt("snapshot")
        return inferred if inferred and inferred.incidents else None

    def _attempt(self, do: Doing) -> Inferred | None:
        host, at = self.host, self.host.limit
        began_ns, item = host.time_ns, host.action.item if host.action else None
        call = item if type(item) is Call else None
        start = host.upcoming_start() if do in (*STARTS, "rollback") else None
        image = start.track if start else None
        first = self._initialize(do, call, image)
        coordinator = self.coordinator
        if coordinator is None:
            return None
        retains_unseen = self._suppose_past(coordinator, do, image, is_new=bool(first))
        skips = self._skip_ids(coordinator, image)
        operation = OPERATIONS.get(do, Operation.Snapshot)
        if do in ("shutdown", "finalize") and not call and (later := host.upcoming_start()):
            # A new coordinator seldom takes up the old one's ids.
            host.cost += 2 * (later.track.authority == coordinator.next_authority)
        if call:
            host.take()
        elif do == "finalize":
            host.cost += 1
            host.note(Cause.Finalized)
        else:
            host.note(Call(*coordinator.authority, operation))
        ending = host.action.item if call and host.action else None
        refusal = ending.exception_name.decode("latin-1") if type(ending) is Return else ""
        error, is_finished = self._run(coordinator, do, image, refusal, is_called=bool(call))
        host.is_peeking = True
        seen = _finish(coordinator.snapshot())
        name, message = (error.name.encode(), error.message) if error else (b"", b"")
        returned = Return(*seen.authority, operation, seen.phase, seen.compensation, name, message)
        if call and is_finished:
            with suppress(CaptureEnded):
                self._take_return(returned)
        elif do == "rollback" and not (call or host.spawned):  # up to its start, it looks like a shutdown
            return None
        elif is_finished and do != "finalize":
            host.note(returned)
        is_uncertain = (
            do == "start_upgrade" and not call and bool(host.incidents) and host.blur_interruptions()
        )
        return Inferred(
            do, seen, error, host.spawned, host.incidents, first, skips, is_finished,
            refusal == StaleAuthority.name, is_uncertain, retains_unseen, at, host.position, began_ns,
            host.time_ns, host.notes,
        )  # fmt: skip

    def _run(
        self, coordinator: _Coordinator, do: Doing, image: Track | None, refusal: str, is_called: bool
    ) -> tuple[AdaError | None, bool]:
        """What the operation raises, and whether it ends within the capture."""
        error, token = None, ChosenToken(self.host)
        provision = (image.provision if image else None) or Provision()
        step = Step(do, stale=refusal == StaleAuthority.name)
        if refusal == OperationCancelled.name:
            token.request()
        try:
            try:
                if do == "finalize":
                    _finish(coordinator.finalize())
                _finish(operate(coordinator, step, _IMAGE, provision, token))
            except AdaError as raised:
                error = AdaError(raised.message, raised.name)  # with no traceback to keep
            if is_called or do == "snapshot":
                _finish(coordinator.snapshot())
        except CaptureEnded:
            return error, False
        return error, True

    def _initialize(self, do: Doing, call: Call | None, image: Track | None) -> Authority | None:
        """A process may drop an idle coordinator and make another, with any ids."""
        host, old = self.host, self.coordinator
        may_be_first = do in STARTS or (old is None and host.life.opens_with_rollback)
        first = authority_of(call) if call else image.authority if image and may_be_first else None
        if first is None:
            return None
        if old and call and first == old.authority and not (old.is_closed and host.choose(0, 0)):
            return None
        if old and not call and not old.is_closed:
            is_later = first.upgrade > old.authority.upgrade
            # A recorder that cannot see a coordinator crash sees only that the ids start again.
            if first == old.next_authority or (old.has_images if host.life.is_fully_seen else is_later):
                return None
        self.coordinator = _Coordinator(host, first)
        if old:
            host.note(Cause.Initialized)
        return first

    def _suppose_past(self, coordinator: _Coordinator, do: Doing, image: Track | None, is_new: bool) -> bool:
        """What went unrecorded may have poisoned a slot, filled the other first, or retained an image."""
        host = self.host
        if image and do in STARTS and image.authority and len(image.packets) <= 3:
            is_unknown = not self.is_past_known or (is_new and image.authority.upgrade > 1)
            if is_unknown and not frames_from(image, Sender.Coordinator) and not host.choose(0, 0):
                coordinator.poison_free_slot()
        if is_new and image and do == "rollback" and host.life.opens_with_rollback:
            coordinator.resume_rollback(image.provision or Provision())
            return True
        if self.is_past_known or not coordinator.has_images:
            return False
        if do in ("rollback", "shutdown", "finalize") and host.choose(0, 0):
            coordinator.swap_slots()
        if do == "rollback" and image and host.life.began_earlier and not coordinator.has_retained:
            coordinator.retain(_IMAGE, image.provision or Provision())
            return True
        return False

    def _skip_ids(self, coordinator: _Coordinator, image: Track | None) -> bool:
        """Attempts that went unrecorded use up both ids alike."""
        if self.is_past_known or image is None or image.authority is None:
            return False
        _, upgrade, candidate = image.authority
        due = coordinator.next_authority
        if not 0 < upgrade - due.upgrade == candidate - due.candidate:
            return False
        coordinator.skip_to(upgrade, candidate)
        self.host.note(Cause.Unseen_Upgrades)
        return True

    def _take_return(self, returned: Return) -> None:
        host = self.host
        found = host.action.item if host.action else None
        if type(found) is not Return or _gist(found, host) != _gist(returned, host):
            host.fail(returned)
        host.take()


def _gist(returned: Return, host: RecordedHost) -> Return:
    """Wording counts only as proof that damage on the wire was noticed, and the system's never does."""
    is_telling = host.damageable and not returned.message.startswith((b"socket ", b"SCM_RIGHTS", b"posix_"))
    return returned if is_telling else returned._replace(message=b"")


def _rank(divergence: Divergence) -> tuple[int, bool, bool]:
    """The furthest, and there the one that is most like the packet."""
    packet, _, expected, image = divergence
    is_alike = type(expected) is type(packet.item) and image in (0, packet.track.number)
    return packet.at, is_alike, type(expected) is bytes


def infer_operations(
    life: Life, damageable: frozenset[Track], advance: Callable[[int], object]
) -> tuple[list[Inferred], Divergence | None]:
    """The operations up to the divergence, if there is one. `advance` is told of packets that are done."""
    search = _Search(life, damageable)
    host = search.host
    taken: _Chain = None
    furthest: tuple[int, _Chain] = 0, None
    revisable: deque[tuple[_Chain, Iterator[Inferred]]] = deque(maxlen=REVISABLE_OPERATIONS)
    while host.action:
        if host.limit > furthest[0]:
            advance(host.limit - furthest[0])
            furthest = host.limit, taken
        revisable.append((taken, search.attempts()))
        while (inferred := next(revisable[-1][1], None)) is None:
            revisable.pop()
            if not revisable:
                return _listed(furthest[1]), search.furthest
        taken = revisable[-1][0], inferred
    advance(len(life.packets) - furthest[0])
    return [*_listed(taken), *filter(None, [search.last_look()])], None


def _listed(chain: _Chain) -> list[Inferred]:
    operations = []
    while chain:
        chain, operation = chain
        operations.append(operation)
    return operations[::-1]
