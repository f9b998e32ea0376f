"""An agent as a target: its cases are scripts, and the oracle of `conform` judges them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import U64_MAX, Kind, Role
from flyology_sim.conform.cases import AUTHORITY, DEFAULT_PROVISION
from flyology_sim.conform.examination import Examined, examine
from flyology_sim.conform.oracle import Judgement, Verdict, summary
from flyology_sim.fuzz import mutators
from flyology_sim.fuzz.moves import Case, Exact, Move, Rest, Say
from flyology_sim.fuzz.mutators import LIVES, MAIN_LIVES, UPGRADE, Moves
from flyology_sim.fuzz.paths import STAGES, Script, script_of, stimuli_of
from flyology_sim.fuzz.shrinking import UNEXPECTED, Shrinker
from flyology_sim.fuzz.trials import Cell, Steering, Trial, patience_for, side_by_side
from flyology_sim.hosts.posix import PosixHost
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.scenarios.tables import to_toml

MOST_SETTINGS = 256
MOST_CORPUS = 1024
# Stands for the provision that must be taken, where none is known to be.
_UNSENT = Provision(U64_MAX - 2, U64_MAX - 3, U64_MAX - 4)
_DECLINED = (Judgement.APPLICATION_REFUSED, Judgement.NOT_READY)
_HARMLESS_STRAY = Say(Kind.Hello, size=len(b"stray"))
_COMMANDS = {Kind.Cancel_Message, *(stage.due for stage in STAGES)}


class AgentTarget(NamedTuple):
    """`provision` is the usual one. The application is known to take it, unless `declined` says why not."""

    argv: list[str]
    provision: Provision
    declined: str = ""
    patience_s: float = 0.0

    @property
    def accepted(self) -> Provision:
        return _UNSENT if self.declined else self.provision

    @property
    def _plain(self) -> Case:
        return Case(AUTHORITY, self.provision, UPGRADE)

    @property
    def remark(self) -> str:
        if not self.declined:
            return ""
        return (
            f"no upgrade could be completed, as {self.declined}; to reach every state, give a provision that "
            "it takes, with --signature, --schema, --epoch, --digest and --role, or --provision-from CAPTURE"
        )

    def cells(self) -> frozenset[Cell]:
        return _cells()

    def plan(self, seed: int, numbers: range, steering: Steering, random: Random) -> Iterator[Case]:
        entries = _systematic(self.provision, seed)
        roles = sorted({self.provision.role, *(case.provision.role for case in steering.settings)})
        for number in numbers:
            values = (
                random.choice(steering.settings)
                if steering.settings and random.random() < 0.8
                else self._plain
            )
            values = replace(values, provision=values.provision._replace(role=random.choice(roles)))
            if number >= len(entries):
                yield self._invent(values, steering, random)
            else:
                yield entry if isinstance(entry := entries[number], Case) else replace(values, moves=entry)

    def _invent(self, values: Case, steering: Steering, random: Random) -> Case:
        def rarity(moves: Moves) -> int:
            return steering.tried.get(_goal(replace(values, moves=moves)), 0)

        choice = random.random()
        if choice < 0.3:
            moves = random.choice(LIVES)
            for _ in range(random.randint(1, 3)):
                values = mutators.revalued(values, random)
        elif choice < 0.5 and steering.corpus:
            parent = random.choice(steering.corpus)
            moves = parent.moves
            values = parent if random.random() < 0.5 else values
        else:
            moves = min(random.sample(_departures(), 4), key=rarity)
        return replace(values, moves=mutators.embellished(moves, random, mutate=0.3 <= choice < 0.5))

    def learn(self, case: Case, trial: Trial, steering: Steering) -> None:
        steering.tried[_goal(case)] = steering.tried.get(_goal(case), 0) + 1
        if trial.verdict.judgement is not Judgement.CONFORMS:
            return
        if not steering.responses.issuperset(trial.responses) and len(steering.corpus) < MOST_CORPUS:
            steering.corpus.append(case)
        values = replace(case, moves=())
        if (
            any(state == State.Canary.name for state, _, _ in trial.responses)
            and values not in steering.settings
        ):
            steering.settings = [*steering.settings[1 - MOST_SETTINGS :], values]

    async def play(self, case: Case, clock: RealClock, patience_s: float) -> Trial:
        script = script_of(case)
        examined = await self._examine(case, script, clock, patience_s)
        trial = self._trial(case, script, examined)
        if trial.verdict.judgement is Judgement.NOT_READY and trial.timed_out:
            # An agent that is only not ready still obeys Cancel.
            started = next(n for n, move in enumerate(case.moves) if _is_start(move))
            hurried = replace(case.moves[started], joined=True, times=1), Rest(0.02), Say(Kind.Cancel_Message)
            return await self._or_else(
                trial, replace(case, moves=(*case.moves[:started], *hurried)), clock, patience_s
            )
        if trial.verdict.judgement in _DECLINED and case.provision != self.provision and not self.declined:
            # It may be the moves or the authority that it refuses, and not the provision.
            plainer = replace(case, provision=self.provision)
            if case.authority != AUTHORITY or case.moves not in (*LIVES, *MAIN_LIVES):
                return await self._or_else(trial, plainer, clock, patience_s)
        if _refused_by_degree(case, script, trial.verdict) and (milder := self._milder(case)) != case:
            # An agent may refuse what no coordinator sends, but not only at some length or count.
            control = await self._examine(milder, script_of(milder), clock, patience_s)
            if control.verdict.judgement is Judgement.CONFORMS:
                message = f"{trial.verdict.message}, and which it takes itself with plainer values"
                verdict = examined.verdict._replace(judgement=Judgement.REFUSED_VALID, message=message)
                return self._trial(case, script, examined._replace(verdict=verdict))
        return trial

    async def _or_else(self, trial: Trial, variant: Case, clock: RealClock, patience_s: float) -> Trial:
        other = await self.play(variant, clock, patience_s)
        return other._replace(instead=other.instead or variant) if other.verdict.failed else trial

    async def _examine(self, case: Case, script: Script, clock: RealClock, patience_s: float) -> Examined:
        with PosixHost(self.argv, clock) as host:
            return await examine(host, script.steps, case.authority, self.accepted, patience_s)

    def _milder(self, case: Case) -> Case:
        moves: list[Move] = []
        for move in case.moves:
            if isinstance(move, Say) and move.is_stray:
                move = replace(move, size=_HARMLESS_STRAY.size, fill=_HARMLESS_STRAY.fill)
            if isinstance(move, Say):
                move = replace(move, times=min(move.times, 2), cuts=(), gap_s=0.0)
            moves += [move] * (moves[-2:] != [move, move])
        return replace(self._plain, moves=tuple(moves))

    def _trial(self, case: Case, script: Script, examined: Examined) -> Trial:
        verdict, reaction = examined.verdict, examined.reaction
        played = _until(case, script, reaction.stalled_at)
        reached = played[: len(_until(case, script, verdict.step))]
        responses: dict[tuple[str, str, str], None] = {}
        for index, (move, state) in enumerate(reached, 1):
            # Before readiness, which answer comes is a race.
            decides = index == len(reached) and state is not State.Awaiting_Ready
            response = verdict.judgement if decides else Judgement.CONFORMS
            if state is not None:
                responses |= {(state.name, name, response.value): None for name in stimuli_of(move)}
        culprit = reached[-1][0] if reached else Rest(0)
        kind = culprit.kind if isinstance(culprit, Say) and not culprit.defect else None
        ending = summary([], reaction.exit) if verdict.judgement is Judgement.CRASH else ""
        family = f"{verdict.judgement}/{ending}/{'frame' if kind else stimuli_of(culprit)[0]}"
        return Trial(
            verdict,
            tuple(responses),
            symptom=f"{family}/{kind.name if kind and kind in _COMMANDS else ''}",
            family=family,
            sound=not re.search("Failure_Message|exit 1", verdict.expected),
            traits=self._traits(case, [move for move, _ in played]),
            slowest_s=max(examined.silences_s, default=0.0),
            timed_out=reaction.exit is None and verdict.judgement in (Judgement.HANG, Judgement.NOT_READY),
            journal=examined.journal,
            stderr=reaction.stderr,
        )

    def _traits(self, case: Case, played: Sequence[Move]) -> frozenset[str]:
        traits = {re.sub(" =.*", "", text) if "role" not in text else text for text in self._values(case)}
        return frozenset(traits.union(*(stimuli_of(move) for move in played if move != UNEXPECTED)))

    def _values(self, case: Case) -> Iterator[str]:
        for given, plain in ((case.authority, AUTHORITY), (case.provision, self.provision)):
            for name, value, usual in zip(given._fields, given, plain, strict=True):
                if value != usual:
                    text = value.hex() if isinstance(value, bytes) else getattr(value, "name", value)
                    yield f"{name} = {text}"

    def shrink(self, case: Case, still_fails: Callable[[Case], bool]) -> None:
        Shrinker(case, self._plain, still_fails).run()

    def describe(self, case: Case) -> list[str]:
        return [*self._values(case), *map(str, case.moves)]

    def exact(self, case: Case) -> Exact:
        return Exact(case.authority, self.accepted, [to_toml(step) for step in script_of(case).steps])


def probe_agent(argv: list[str], provisions: Sequence[Provision], patience_s: float) -> AgentTarget:
    """Find a provision that the application takes, starting with these, and see how slow it is."""
    unknown = AgentTarget(argv, provisions[0], declined="unknown")

    async def upgrade(provision: Provision, clock: RealClock) -> Examined:
        case = Case(AUTHORITY, provision, UPGRADE)
        return await unknown._examine(case, script_of(case), clock, patience_s)

    others = [*provisions[1:], *(provisions[0]._replace(role=role) for role in Role), Provision()]
    tried = {provisions[0]: side_by_side(upgrade, provisions[:1])[0]}
    if tried[provisions[0]].verdict.judgement in _DECLINED:
        others = [other for other in dict.fromkeys(others) if other not in tried]
        tried |= {others[index]: found for index, found in sorted(side_by_side(upgrade, others).items())}
    provision, best = max(tried.items(), key=lambda pair: pair[1].verdict.matched)
    # An application that has served under a provision can no longer decline it.
    served = any(reply.frame and reply.frame.kind is Kind.Ready_Message for reply in best.reaction.replies)
    declined = best.verdict.message if best.verdict.judgement in _DECLINED and not served else ""
    return AgentTarget(argv, provision, declined, patience_for(max(best.silences_s, default=0.0)))


def _until(case: Case, script: Script, step: int | None) -> list[tuple[Move, State | None]]:
    moves = zip(case.moves, script.stops, strict=True)
    return [(move, stop.state) for move, stop in moves if step is None or stop.step <= step]


def _refused_by_degree(case: Case, script: Script, verdict: Verdict) -> bool:
    """Whether it was stricter about a stray payload or a further Promote, with no race in the way."""
    if verdict.judgement is not Judgement.STRICTER:
        return False
    move, state = _until(case, script, verdict.step)[-1]
    settled = state not in (None, State.Awaiting_Listener, State.Awaiting_Ready)
    return settled and isinstance(move, Say) and (move.is_stray or move.kind is Kind.Promote_Message)


def _is_start(move: Move) -> bool:
    return isinstance(move, Say) and move.kind is Kind.Start_Canary_Message


def _goal(case: Case) -> str:
    """Roughly where a case departs, how, and in which role."""
    depth = next((n for n, move in enumerate(case.moves) if UPGRADE[n : n + 1] != (move,)), 0)
    return f"{depth}/{stimuli_of(case.moves[depth])[0]}/{case.provision.role.name}"


@lru_cache(maxsize=1)
def _systematic(provision: Provision, seed: int) -> list[Case | Moves]:
    return mutators.systematic(provision, Random(seed))


@cache
def _departures() -> list[Moves]:
    return [moves for _, moves in mutators.departures()]


@cache
def _cells() -> frozenset[Cell]:
    """Those that the systematic cases reach in a faithful agent."""
    entries = mutators.systematic(DEFAULT_PROVISION, Random(0))
    cells = set()
    for moves in {entry.moves if isinstance(entry, Case) else entry for entry in entries}:
        if len(moves) > 2 * len(UPGRADE) or any(isinstance(move, Say) and move.times > 2 for move in moves):
            continue  # it has no cell that a short one lacks
        for move, stop in zip(moves, script_of(Case(AUTHORITY, DEFAULT_PROVISION, moves)).stops, strict=True):
            cells |= {(stop.state.name, name) for name in stimuli_of(move) if stop.state is not None}
    return frozenset(cells)
