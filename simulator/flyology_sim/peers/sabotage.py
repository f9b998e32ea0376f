"""Faults that are tied to frames. Each peer applies them to what it sends, so a delay holds up the sender."""

from collections import Counter
from collections.abc import Callable

from flyology_scapy.protocol.faults import FaultyWire, WireFault
from flyology_scapy.protocol.wire import KIND_OFFSET
from flyology_sim.hosts.interface import ControlLane
from flyology_sim.hosts.journal import Fired, Journal
from flyology_sim.images import Fault, KillFault
from flyology_sim.kernel.core import Context


class Saboteur:
    """Damages one image's frames, and calls `kill` when a KillFault is due."""

    def __init__(
        self,
        faults: tuple[Fault, ...],
        lane: ControlLane,
        context: Context,
        journal: Journal,
        image: int,
        kill: Callable[[], object],
        alive: Callable[[], bool] = lambda: True,
    ) -> None:
        self._wire = FaultyWire(fault for fault in faults if isinstance(fault, WireFault))
        self._kills = [fault for fault in faults if isinstance(fault, KillFault)]
        self._lane, self._context, self._journal, self._image = lane, context, journal, image
        self._kill, self._alive = kill, alive
        self._seen: Counter[int] = Counter()
        self._cut = False

    @staticmethod
    def is_needed(faults: tuple[Fault, ...]) -> bool:
        return not {WireFault, KillFault}.isdisjoint(map(type, faults))

    def start(self) -> None:
        """Arm the kills that count from the image's start."""
        for fault in self._kills:
            if fault.kind is None:
                self._arm(fault)

    async def carry(self, frame: bytes) -> None:
        kind = frame[KIND_OFFSET]
        self._seen[kind] += 1
        self._trigger(kind, "before")
        pieces = self._wire.carry(frame)
        if self._wire.fired:
            self._journal.add(self._image, Fired(self._wire.fired.pop()))
        for delay_s, data, closes in () if self._cut else pieces:
            await self._context.kernel.sleep(delay_s)
            if data:
                self._lane.write(data)
            if closes:
                self._cut = True
                self._lane.shutdown_write()
        self._trigger(kind, "after")

    def _trigger(self, kind: int, when: str) -> None:
        for fault in self._kills:
            if (fault.kind, fault.when, fault.occurrence) == (kind, when, self._seen[kind]):
                self._arm(fault)

    def _arm(self, fault: KillFault) -> None:
        if fault.seconds:
            self._context.spawn(self._strike_later(fault))
        else:
            self._strike(fault)

    async def _strike_later(self, fault: KillFault) -> None:
        await self._context.kernel.sleep(fault.seconds)
        self._strike(fault)

    def _strike(self, fault: KillFault) -> None:
        if self._alive():
            self._journal.add(self._image, Fired(fault))
            self._kill()
