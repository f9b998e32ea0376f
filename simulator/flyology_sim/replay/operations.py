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

from flyology_scapy.capture.events import Call, Operation, Return, Spawn, SpawnFailed, authority_of
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import U64_MAX, Kind, Sender
from flyology_sim.exceptions import AdaError, StaleAuthority
from flyology_sim.images import Image
from flyology_sim.kernel.core import Work
from flyology_sim.peers.channel import Channel
from flyology_sim.peers.coordinator import Coordinator, Snapshot
from flyology_sim.peers.slot import Slot
from flyology_sim.replay.findings import Cause, Divergence, Note
from flyology_sim.replay.recorded_host import (
    CaptureEnded,
    ChosenToken,
    Incident,
    Mismatch,
    RecordedHost,
    RecordedProcess,
)
from flyology_sim.replay.tracks import Life, Track
from flyology_sim.scenarios.driver import OPERATIONS, operate
from flyology_sim.scenarios.model import STARTS, Doing, Step

T = TypeVar("T")
Saved = list[tuple[object, str, object]]

REVISABLE_OPERATIONS = 6
MAXIMUM_COST = 3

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
    began_ns: int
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

    def swap_slots(self) -> None:
        self._slots = self._slots[1], self._slots[0]

    async def _reconcile(self) -> None:
        self._host.is_reconciling = True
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
    def __init__(self, life: Life) -> None:
        self.host = RecordedHost(life)
        self.coordinator: _Coordinator | None = None
        self.is_past_known = not life.began_earlier and life.is_fully_seen
        self.furthest: Divergence | None = None

    def attempts(self) -> Iterator[Inferred]:
        """Each way to explain the next action, cheapest first. The state is that of the one last given."""
        host, ties = self.host, count()
        saved = self.coordinator.save() if self.coordinator else []
        saved += [(host, name, getattr(host, name)) for name in host.STATE]
        saved += [(self, "coordinator", self.coordinator), (self, "is_past_known", self.is_past_known)]
        progress, is_fresh = host.progress, True
        queue: list[tuple[int, int, Doing, tuple[int, ...]]] = [
            (0, next(ties), do, ()) for do in self._doings()
        ]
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
            return "rollback", "start_upgrade"
        frame = action.frame
        return _BY_FIRST_FRAME.get(frame.kind, _ANY) if frame else _ANY

    def _attempt(self, do: Doing) -> Inferred | None:
        host, action = self.host, self.host.action
        assert action
        call = action.item if type(action.item) is Call else None
        start = host.upcoming_start() if do in (*STARTS, "rollback") else None
        wanted = start.track.authority if start else None
        first = self._initialize(authority_of(call) if call else wanted, do)
        coordinator = self.coordinator
        if coordinator is None:
            return None
        skips = self._suppose_past(coordinator, do, start.track if start else None)
        operation = OPERATIONS.get(do, Operation.Snapshot)
        if call:
            host.take()
        elif do == "finalize":
            host.choose(1, MAXIMUM_COST + 1)
            host.note(Cause.Finalized)
        else:
            host.note(Call(*coordinator.authority, operation))
        error, is_finished = None, True
        try:
            try:
                _finish(self._work(coordinator, do, start.track if start else None, is_called=bool(call)))
            except AdaError as raised:
                error = raised.with_traceback(None)
            if call:
                _finish(coordinator.snapshot())
        except CaptureEnded:
            is_finished = False
        host.is_peeking = True
        seen = _finish(coordinator.snapshot())
        name, message = (error.name.encode(), error.message) if error else (b"", b"")
        returned = Return(*seen.authority, operation, seen.phase, seen.compensation, name, message)
        if call and is_finished:
            with suppress(CaptureEnded):
                self._take_return(returned)
        elif do == "rollback" and is_finished and not host.spawned:
            return None
        elif is_finished and do != "finalize":
            host.note(returned)
        return Inferred(
            do,
            seen,
            error,
            host.spawned,
            host.incidents,
            first,
            skips,
            is_finished,
            action.time_ns,
            host.notes,
        )

    def _work(
        self, coordinator: _Coordinator, do: Doing, image: Track | None, is_called: bool
    ) -> Work[object]:
        host = self.host
        if do == "finalize":
            return coordinator.finalize()
        if do == "snapshot":
            return coordinator.snapshot()
        ending = host.action.item if is_called and host.action else None
        stale = type(ending) is Return and ending.exception_name == StaleAuthority.name.encode()
        provision = (image.provision if image else None) or Provision()
        if is_called and type(ending) is Return and ending.exception_name.endswith(b"CANCELLED"):
            (token := ChosenToken(host)).at_ns = 0
        else:
            token = ChosenToken(host)
        return operate(coordinator, Step(do, stale=stale), _IMAGE, provision, token)

    def _initialize(self, first: Authority | None, do: Doing) -> Authority | None:
        """A process may drop an idle coordinator and make another, with any ids. Only a tap misses a crash."""
        host, old = self.host, self.coordinator
        if (
            first is None
            or (old and do not in STARTS and first == old.authority)
            or (old and do == "rollback")
        ):
            return None
        if old and not (old.is_closed and first != old.authority):
            if first in (old.next_authority, old.authority) or (old.has_images and host.life.is_fully_seen):
                return None
            if first.upgrade > old.authority.upgrade and not host.life.is_fully_seen:
                return None
        self.coordinator = _Coordinator(host, first)
        if old:
            host.note(Cause.Initialized)
        return first

    def _suppose_past(self, coordinator: _Coordinator, do: Doing, image: Track | None) -> bool:
        """What happened unrecorded may have used up ids, retained an image, or filled the other slot first."""
        host = self.host
        if self.is_past_known:
            return False
        if do in ("rollback", "shutdown", "finalize") and coordinator.has_images and host.choose(0, 0):
            coordinator.swap_slots()
        if image is None or image.authority is None:
            return False
        if do == "rollback" and host.life.began_earlier and coordinator.has_images:
            retained = coordinator.has_retained
            if not retained or host.choose(0, 1):
                coordinator.retain(_IMAGE, image.provision or Provision())
        _, upgrade, candidate = image.authority
        gap = upgrade - coordinator.next_authority.upgrade
        if not (0 < gap == candidate - coordinator.next_authority.candidate < U64_MAX):
            return False
        coordinator.skip_to(upgrade, candidate)
        host.note(Cause.Unseen_Upgrades)
        return True

    def _take_return(self, returned: Return) -> None:
        host = self.host
        found = host.action.item if host.action else None
        if type(found) is not Return or found._replace(message=b"") != returned._replace(message=b""):
            host.fail(returned)
        host.take()


def _rank(divergence: Divergence) -> tuple[int, bool, bool]:
    """The furthest, and there the one that is most like the packet."""
    packet, _, expected, image = divergence
    is_alike = type(expected) is type(packet.item) and image in (0, packet.track.number)
    return packet.at, is_alike, type(expected) is bytes


def infer_operations(
    life: Life, advance: Callable[[int], object]
) -> tuple[list[Inferred], Divergence | None]:
    """The operations up to the divergence, if there is one. `advance` is told of packets that are done."""
    search = _Search(life)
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
    return _listed(taken), None


def _listed(chain: _Chain) -> list[Inferred]:
    operations = []
    while chain:
        chain, operation = chain
        operations.append(operation)
    return operations[::-1]
