"""A run's ground truth, indexed for the invariants. A position is an index into the run's journal."""

from bisect import bisect_right
from typing import NamedTuple

from flyology_scapy.capture.events import Exit, Killer, Spawn, Task
from flyology_scapy.protocol.policy import Command, Phase
from flyology_scapy.protocol.wire import KIND_OFFSET
from flyology_sim.hosts.journal import Fact, Fired, Transition
from flyology_sim.hosts.virtual_sockets import WAKE_UP_NS
from flyology_sim.images import Fault
from flyology_sim.scenarios.run import Run

NEVER = 1 << 62  # a position
REAPING_NS = 3 * WAKE_UP_NS


class Violation(NamedTuple):
    """`step` counts from 0. `image` is the one that it is about, if any."""

    step: int
    image: "Life | None"
    message: str


class Life:
    """One image, from its spawn."""

    __slots__ = ("facts", "faults", "killer", "name", "number", "sent", "spawned", "tasks", "upgrade")

    def __init__(self, number: int, spawn: Spawn, position: int) -> None:
        self.number, self.upgrade, self.name = number, spawn.upgrade, spawn.executable.decode()
        self.spawned = position
        self.sent: dict[int, int] = {}  # by kind, where the coordinator first sent it that
        self.facts: dict[Fact, int] = {}
        self.faults: dict[Fault, int] = {}  # where each first fired
        self.tasks: dict[bytes, tuple[int, Task]] = {}  # the last that was seen of each
        self.killer: Killer | None = None  # None for an image that was not killed

    def at(self, fact: Fact) -> int:
        return self.facts.get(fact, NEVER)

    @property
    def is_faulty(self) -> bool:
        return bool(self.faults) or self.killer is Killer.Other

    @property
    def exited(self) -> int:
        return self.facts.get(Fact.Exited, NEVER)

    @property
    def stopped_accepting(self) -> int:
        return min(self.at(Fact.Stopped_Accepting), self.exited)


class History:
    def __init__(self, run: Run) -> None:
        self.run, self.steps = run, run.steps
        self.transitions: list[tuple[int, Transition]] = []
        self._ends = [result.position for result in run.steps]
        self.frames = 0  # as written: a split one counts twice
        lives: dict[int, Life] = {}
        for position, (_, image, sender, item) in enumerate(run.journal.entries):
            if type(item) is bytes:
                self.frames += 1
                if not sender and len(item) > KIND_OFFSET:
                    lives[image].sent.setdefault(item[KIND_OFFSET], position)
            elif type(item) is Transition:
                self.transitions.append((position, item))
            elif type(item) is Fact:
                lives[image].facts[item] = position
            elif type(item) is Task:
                lives[image].tasks[item.name] = position, item
            elif type(item) is Spawn:
                lives[image] = Life(image, item, position)
            elif type(item) is Exit and item.signal:
                lives[image].killer = item.killer
            elif type(item) is Fired:
                lives[image].faults.setdefault(item.fault, position)
        self.lives = list(lives.values())
        self.by_upgrade = {life.upgrade: life for life in self.lives}

    def step_at(self, position: int) -> int:
        """The step during which that happened."""
        return min(bisect_right(self._ends, position), len(self._ends) - 1)

    def began(self, step: int) -> int:
        return self._ends[step - 1] if step else 0

    def candidate_of(self, step: int) -> Life | None:
        """The image of the transaction that the step's snapshot is about."""
        return self.by_upgrade.get(self.steps[step].snapshot.authority.upgrade)

    def involved(self, step: int) -> list[Life]:
        """The images that lived at some time during the step."""
        began, ended = self.began(step), self._ends[step]
        return [life for life in self.lives if life.spawned < ended and life.exited >= began]

    def moves(self, step: int) -> list[tuple[Phase, Command | None]]:
        """Each phase that was left during the step, and by which command."""
        began, ended = self.began(step), self._ends[step]
        return [move[:2] for position, move in self.transitions if began <= position < ended]

    def alive(self, position: int) -> list[Life]:
        return [life for life in self.lives if life.spawned < position <= life.exited]

    def has_unnoticed_death(self, step: int) -> bool:
        """The step's snapshot came so soon after an image's exit that it still counts that image."""
        result, entries = self.steps[step], self.run.journal.entries
        if result.snapshot.has_active + result.snapshot.has_candidate <= len(self.alive(result.position)):
            return False
        exits = (life.exited for life in self.lives if life.exited < result.position)
        return any(result.ended_ns - entries[at][0] <= REAPING_NS for at in exits)
