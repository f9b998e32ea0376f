"""What a target is, and how cases are played at one, several at a time."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from flyology_sim.conform.oracle import Judgement, Verdict
from flyology_sim.fuzz.moves import Case, Exact, Misreply
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.kernel.core import Fiber, Work

T = TypeVar("T")
U = TypeVar("U")

LANES = 4  # cases at a time in one job, so that one which waits leaves no core idle
QUICK_S = 0.25
SECOND_CHANCE = 3  # times the patience, for a silence that is new
LONGEST_CASE_S = 10.0  # and four silences more; a slow hook would make a long conversation endless
_LOOK_S = 0.05

AnyCase = Case | Misreply
Cell = tuple[str, str]  # a state and a class of stimulus


class Trial(NamedTuple):
    """How one case went. Trials with one `symptom` show one fault if they share its `traits` too.

    `family` is the part of the symptom that holds wherever the fault is reached. A case is `sound` if the
    real peer refuses nothing in it. `instead` is a variant of the case, which is what the trial is of.
    """

    verdict: Verdict
    responses: tuple[tuple[str, str, str], ...] = ()  # each cell that was reached, and what came of it
    symptom: str = ""
    family: str = ""
    sound: bool = True
    traits: frozenset[str] = frozenset()
    slowest_s: float = 0.0
    timed_out: bool = False
    journal: Journal | None = None
    stderr: bytes = b""
    instead: AnyCase | None = None

    def repeats(self, earlier: "Trial") -> bool:
        """Whether it fails in the same way, and not by some new departure."""
        return self.verdict.failed and self.family == earlier.family and self.sound >= earlier.sound


ABANDONED = Trial(Verdict(Judgement.CONFORMS))


class Steering(Struct):
    """What the results so far say of where to look. The next cases depend on this and on the seed alone."""

    responses: set[tuple[str, str, str]] = set()
    tried: dict[str, int] = {}
    corpus: list[Case] = []  # cases that showed a new response
    settings: list[Case] = []  # authorities and provisions that the agent handled well


class Target(Protocol):
    """A command under test. It is pickled for each unit of work."""

    @property
    def patience_s(self) -> float:
        """The silence after which a case is given up, as a suspect."""

    @property
    def remark(self) -> str:
        """What limits the campaign, if anything does."""

    def cells(self) -> frozenset[Cell]: ...

    def plan(self, seed: int, numbers: range, steering: Steering, random: Random) -> Iterator[AnyCase]: ...

    def learn(self, case: Any, trial: Trial, steering: Steering) -> None: ...

    async def play(self, case: Any, clock: RealClock, patience_s: float) -> Trial: ...

    def shrink(self, case: Any, still_fails: Callable[[Any], bool]) -> None:
        """Offer simpler cases. The last for which `still_fails` held is the result."""

    def describe(self, case: Any) -> list[str]: ...

    def exact(self, case: Any) -> Exact | Misreply:
        """What a finding keeps, to be played again."""


def patience_for(slowest_s: float) -> float:
    return QUICK_S + 2 * slowest_s


def side_by_side(
    play: Callable[[T, RealClock], Work[U]], items: Sequence[T], stop: Callable[[], bool] = lambda: False
) -> dict[int, U]:
    """The results by index. Once `stop` holds, what is under way is ended and has none."""
    clock, waiting = RealClock(), deque(enumerate(items))
    results: dict[int, U] = {}
    kernel = clock.kernel

    async def lane() -> None:
        while waiting:
            index, item = waiting.popleft()
            results[index] = await play(item, clock)

    async def supervise() -> None:
        for fiber in [kernel.context("cases").spawn(lane()) for _ in items[:LANES]]:
            await _wait_for(fiber, stop)

    with interrupts.unwinding(), kernel:
        clock.run(supervise())
    return results


async def _wait_for(fiber: Fiber[Any], give_up: Callable[[], bool]) -> None:
    kernel = fiber.context.kernel
    waiter = kernel.current
    assert waiter
    fiber.then(lambda _: waiter.wake())
    while not (fiber.done or give_up()):
        await kernel.park(kernel.deadline(_LOOK_S))


async def bounded(target: Target, case: AnyCase, clock: RealClock, patience_s: float) -> Trial:
    kernel = clock.kernel
    fiber = kernel.context("cases").spawn(target.play(case, clock, patience_s))
    deadline_ns = kernel.deadline(LONGEST_CASE_S + 4 * patience_s)
    await _wait_for(fiber, lambda: kernel.now_ns >= deadline_ns)
    if fiber.done:
        return fiber.result()
    fiber.stop()
    return ABANDONED


class Unit(NamedTuple):
    """`silences` has the symptoms of those that have timed out before. `until` is a time of day."""

    target: Target
    cases: Sequence[AnyCase]
    patience_s: float
    silences: frozenset[str]
    until: float


def run_unit(unit: Unit) -> dict[int, Trial]:
    async def play(case: AnyCase, clock: RealClock) -> Trial:
        trial = await bounded(unit.target, case, clock, unit.patience_s)
        if trial.timed_out and trial.symptom not in unit.silences:
            trial = await bounded(unit.target, case, clock, SECOND_CHANCE * unit.patience_s)
        return trial._replace(journal=None, stderr=b"")

    return side_by_side(play, unit.cases, lambda: time.time() >= unit.until)
