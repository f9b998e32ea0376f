"""Run many deployments, hold each against the invariants, and shrink one witness of each finding."""

from binascii import crc32
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from flyology_scapy.capture.events import Killer
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, make_folder
from flyology_scapy.protocol.policy import Command, Phase
from flyology_sim.campaign import Campaign
from flyology_sim.explore.deployments import MISSING, deployment, fault_name
from flyology_sim.explore.hazards import HAZARDS, Hazard, hazard_of
from flyology_sim.explore.history import History
from flyology_sim.explore.invariants import INVARIANTS
from flyology_sim.explore.shrinking import shrink
from flyology_sim.images import DEFAULT_TIMEOUT_S
from flyology_sim.scenarios.files import save_scenario, scenario_text
from flyology_sim.scenarios.model import Scenario
from flyology_sim.simulation import simulate

DEFAULT_RUNS = 2_000
RUNS_PER_UNIT = 100
CHECKED_EVERY = 4  # deployments; the checker costs nearly as much as the simulation
KERNEL_SEEDS = 1_000
MODEL_RUNS = "model-runs"  # what is broken when the simulator or the checker itself raises
# The policy allows these, and no path through the coordinator applies them.
UNREACHABLE = frozenset(
    {
        (Phase.Prepared, Command.Promote_Upgrade),
        (Phase.Prepared, Command.Record_Failure),
        (Phase.Canary, Command.Record_Failure),
        (Phase.Committing, Command.Require_Rollback),
    }
)

_HAZARDS = {hazard.name: hazard for hazard in HAZARDS}

_OF_THE_MODEL = [name for name in INVARIANTS if name != "checker-agrees"]


class Finding(NamedTuple):
    """A broken invariant. `simulate(scenario, seed)` shows it, and `runs` counts the deployments that did."""

    name: str  # the hazard's if one is known, else the invariant's
    invariant: str
    message: str
    scenario: Scenario
    seed: int
    runs: int = 1

    @property
    def hazard(self) -> Hazard | None:
        return _HAZARDS.get(self.name)

    def save(self, folder: StrPath) -> Path:
        """The file is named for its content too, so it never replaces another exploration's."""
        path = Path(folder, f"{self.name}-{crc32(scenario_text(self.scenario).encode()):08x}.toml")
        make_folder(path.parent)
        save_scenario(self.scenario, path)
        return path


@dataclass
class Exploration:
    """`transitions` and `faults` count the deployments in which each happened."""

    runs: int = 0
    upgrades: int = 0
    frames: int = 0
    transitions: Counter[tuple[Phase, Command]] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    findings: dict[str, Finding] = field(default_factory=dict)

    @property
    def new(self) -> list[Finding]:
        """The findings that no known hazard explains."""
        return [finding for finding in self.findings.values() if finding.hazard is None]

    def add(self, other: "Exploration") -> None:
        self.runs += other.runs
        self.upgrades += other.upgrades
        self.frames += other.frames
        self.transitions += other.transitions
        self.faults += other.faults
        for finding in other.findings.values():
            self.note(finding)

    def note(self, finding: Finding) -> None:
        """Keep the shortest witness, and of those the first."""
        if earlier := self.findings.get(finding.name):
            shortest = min(earlier, finding, key=lambda each: len(each.scenario.steps))
            finding = shortest._replace(runs=earlier.runs + finding.runs)
        self.findings[finding.name] = finding


def explore(
    runs: int = DEFAULT_RUNS,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[Exploration], object] = lambda _: None,
) -> Exploration:
    """The result depends on `runs` and `seed` alone. `progress` is given the totals so far."""
    if runs < 1:
        raise FlysharkError(f"runs must be 1 or more, not {runs}")
    total = Exploration()
    units = (range(first, min(first + RUNS_PER_UNIT, runs)) for first in range(0, runs, RUNS_PER_UNIT))
    with Campaign(jobs, scheduler) as campaign:
        for part in campaign.map(partial(_explore_unit, seed), units):
            total.add(part)
            progress(total)
        order = [*_HAZARDS, *INVARIANTS, MODEL_RUNS]
        witnesses = [total.findings[name] for name in order if name in total.findings]
        total.findings = {finding.name: finding for finding in campaign.map(_shrunk, witnesses)}
    return total


def examine(
    scenario: Scenario,
    seed: int = 0,
    invariants: Iterable[str] = INVARIANTS,
    tally: Exploration | None = None,
) -> list[Finding]:
    """Run one scenario, and give the first violation under each name."""
    found: dict[str, Finding] = {}
    try:
        history = History(simulate(scenario, seed))
        if tally:
            _count(tally, history)
        for invariant in invariants:
            for violation in INVARIANTS[invariant](history):
                hazard = hazard_of(invariant, history, violation)
                name = hazard.name if hazard else invariant
                if name not in found:
                    message = f"step {violation.step + 1}: {violation.message}"
                    found[name] = Finding(name, invariant, message, scenario, seed)
    except Exception as error:
        found[MODEL_RUNS] = Finding(MODEL_RUNS, MODEL_RUNS, f"flyshark raised {error!r}", scenario, seed)
    return list(found.values())


def _explore_unit(seed: int, numbers: range) -> Exploration:
    part = Exploration(len(numbers))
    for number in numbers:
        random = Random(f"{seed}/{number}")
        invariants = _OF_THE_MODEL if number % CHECKED_EVERY else INVARIANTS
        for finding in examine(deployment(random), random.randrange(KERNEL_SEEDS), invariants, part):
            part.note(finding)
    return part


def _count(tally: Exploration, history: History) -> None:
    moves = [(move.before, move.command) for _, move in history.transitions if move.command is not None]
    tally.upgrades += moves.count((Phase.Stable, Command.Start_Upgrade))
    tally.frames += history.frames
    tally.transitions.update(set(moves))
    tally.faults.update(set(_faults_that_fired(history)))


def _faults_that_fired(history: History) -> Iterator[str]:
    for life in history.lives:
        yield from map(fault_name, life.faults)
    for number, result in enumerate(history.steps):
        step = result.step
        if step.do.startswith("kill_"):
            if any(
                life.killer is Killer.Other and life.exited < result.position
                for life in history.involved(number)
            ):
                yield step.do.replace("_", "-")
        elif result.exception:
            if result.message.startswith(b"posix_spawn"):
                yield MISSING
            elif step.stale:
                yield "stale-authority"
            elif result.raised == "Operation_Cancelled":
                yield "token"
            elif step.timeout_s < DEFAULT_TIMEOUT_S and result.message.endswith(b"deadline expired"):
                yield "short-deadline"


def _shrunk(witness: Finding) -> Finding:
    invariants = [witness.invariant] if witness.invariant in INVARIANTS else INVARIANTS

    def again(scenario: Scenario, seed: int) -> Finding | None:
        return next((f for f in examine(scenario, seed, invariants) if f.name == witness.name), None)

    def smallest(scenario: Scenario, seed: int) -> Finding | None:
        return again(shrink(scenario, lambda smaller: again(smaller, seed) is not None), seed)

    finding = smallest(witness.scenario, witness.seed) or witness
    finding = smallest(finding.scenario, 0) or finding  # so `simulate` needs no --seed, unless a race decides
    summary = finding.hazard.summary if finding.hazard else f"Breaks {finding.invariant}."
    about = f"{summary} At {finding.message}."
    about += f" Run it with --seed {finding.seed}." * bool(finding.seed)
    return finding._replace(
        scenario=finding.scenario._replace(name=finding.name, about=about), runs=witness.runs
    )
