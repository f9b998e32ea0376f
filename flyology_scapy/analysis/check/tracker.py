"""Follow a coordinator as the set of all states that fit its records, an episode at a time.

An episode is one coordinator's records from the start of a transaction up to the start of its next. Only the
paths with the fewest surprises survive. Sets and episodes recur, so each pair of them is worked out once.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from flyology_scapy.analysis.check.hidden import Allowance, Way
from flyology_scapy.analysis.check.judgement import PLACED, Account, Judgement, judge
from flyology_scapy.analysis.check.observations import Observation, Sign
from flyology_scapy.analysis.check.ways import ways
from flyology_scapy.model.beginnings import LONG_PAST, States, anywhere
from flyology_scapy.model.sight import Sight
from flyology_scapy.model.state import LATEST, NEXT, UNSEEN, CoordinatorState, Flaw
from flyology_scapy.model.steps import Label, Mark, ModelStep
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation

MOST_SURPRISES = 2  # at one place. Past that it is a violation, and the tracker finds its place afresh
REVISED_OBSERVATIONS = 14  # how far before a dead end a surprise is looked for
PENDING_EPISODES = 2  # how many later episodes may still settle a doubt
_MOST_REPAIRS = 6  # in one episode. Past that, whatever does not fit is a violation with no more search
_MOST_PATHS = 300

_FOR_REPLAY = frozenset(
    {
        Label.Called,
        Label.Initialized,
        Label.Poison_Survives,
        Label.Wedged,
        Label.Failure_Unnoticed,
        Label.Failure_Erased,
        Label.Rollback_Lost,
    }
)


class Snapshot(NamedTuple):
    """The transaction's outcome, where the coordinator itself recorded it."""

    phase: Phase
    compensation: Compensation
    is_rollback: bool


class Evidence(NamedTuple):
    """An episode. `met_late` has its images that were started before the capture, or in a gap of it."""

    sight: Sight
    observations: tuple[Observation, ...]
    met_late: tuple[int, ...] = ()
    snapshot: Snapshot | None = None


class Path(NamedTuple):
    entry: CoordinatorState
    state: CoordinatorState
    account: Account


# The steps that a path took for each observation, as a linked list from the last one back.
Trail = tuple["Trail", int, tuple[ModelStep, ...]] | None
_Layer = dict[Path, tuple[int, Trail]]  # with each path's surprises


def _bound(paths: Iterable[Path], image: int) -> list[Path]:
    """Those that hold an unseen image, which is now known to be this one."""
    return [
        path._replace(state=path.state.with_slot(number, image=image))
        for path in paths
        if (number := path.state.slot_of(UNSEEN)) is not None
    ]


def _advanced(layer: _Layer, index: int, seen: Observation, allowed: Allowance) -> _Layer:
    """`allowed.limit` is on a path's surprises in all."""
    sight, budget, may_lose = allowed
    is_wide = len(layer) > _MOST_PATHS  # as when a capture begins late. Then few surprises are left to find
    following: _Layer = {}
    for most in (0, 1) if is_wide else (MOST_SURPRISES,):
        allowances = [Allowance(sight, limit, may_lose) for limit in range(most + 1)]
        for (entry, state, account), (surprises, trail) in layer.items():
            for way in ways(state, seen, allowances[min(budget - surprises, most)]):
                path = Path(entry, way.state, account + _entries(way, index) if way.marks else account)
                total = surprises + way.surprises
                if (known := following.get(path)) is None or total < known[0]:
                    following[path] = total, (trail, index, way.steps)
        if following:
            break
    return _narrowed(following) if len(following) > _MOST_PATHS else following


def _narrowed(layer: _Layer) -> _Layer:
    """Only paths with more surprises than the best are ever dropped."""
    least = min(surprises for surprises, _ in layer.values())
    ranked = sorted(layer.items(), key=lambda item: item[1][0])
    return dict(item for rank, item in enumerate(ranked) if rank < _MOST_PATHS or item[1][0] == least)


def _entries(way: Way, index: int) -> Account:
    return tuple(
        [(mark, index * (mark.label in PLACED)) for mark in way.marks if mark.label not in _FOR_REPLAY]
    )


def _resumed(layer: _Layer, index: int, seen: Observation, sight: Sight, may_search: bool) -> _Layer:
    """No path fits this observation. Report it, and go on from whichever states it does fit."""
    (entry, state, account), (surprises, trail) = min(
        layer.items(), key=lambda item: (item[1][0], item[0].account)
    )
    violation = Mark(Label.Violation, seen.image, 0, state.phase)
    account, trail = (*account, (violation, index)), (trail, index, (ModelStep(state, None, (violation,)),))
    # A transaction that has no outcome yet must still get one.
    states = anywhere(LONG_PAST) if may_search else ()
    starts = [Path(entry, each, account) for each in states if each.is_undecided >= state.is_undecided]
    if others := sorted({seen.image, *(slot.image or LATEST for slot in state.slots)} - {LATEST, UNSEEN}):
        starts = _bound(starts, others[0])
    fresh: _Layer = dict.fromkeys(starts, (surprises, trail))
    return _advanced(fresh, index, seen, Allowance(sight, surprises)) or {
        Path(entry, state, account): (surprises, trail)
    }


def paths_through(states: Iterable[CoordinatorState], evidence: Evidence) -> dict[Path, Trail]:
    """At a dead end, go back a little and allow one more surprise."""
    sight, observations, met_late, snapshot = evidence
    # Only an episode that begins with a spawn can follow one whose judgement waits for it.
    has_spawn = observations[0].sign in (Sign.Spawn, Sign.Spawn_Failure)
    starts = [Path(state if has_spawn else CoordinatorState(), state, ()) for state in states]
    for image in met_late:
        starts = _bound(starts, image) or starts
    layers: list[_Layer] = [dict.fromkeys(starts, (0, None))]
    # With a damaged frame there is a violation anyway, and no need to look far for what else went wrong.
    is_damaged = any(seen.flaw is not Flaw.Sound for seen in observations)
    revised = 3 if is_damaged else REVISED_OBSERVATIONS
    allowed = Allowance(sight, 0, may_lose=not is_damaged)
    dead_end, retries, earliest, resumptions = -1, 0, 0, 0
    while (index := len(layers) - 1) < len(observations):
        seen = observations[index]
        if layer := _advanced(layers[-1], index, seen, allowed):
            layers.append(layer)
            continue
        dead_end, retries = max(dead_end, index), retries if index <= dead_end else 0
        is_hopeless = allowed.limit + resumptions >= _MOST_REPAIRS and index < len(observations) - 1
        if retries < MOST_SURPRISES and not is_hopeless:
            retries += 1
            allowed = Allowance(sight, allowed.limit + 1, allowed.may_lose or retries == MOST_SURPRISES)
            del layers[max(index - revised, earliest) + 1 :]
        else:
            may_search = not (is_hopeless or resumptions) or index == len(observations) - 1
            layers.append(_resumed(layers[-1], index, seen, sight, may_search))
            allowed = allowed._replace(limit=min(surprises for surprises, _ in layers[-1].values()))
            earliest, resumptions = index + 1, resumptions + 1
    least = min(surprises for surprises, _ in layers[-1].values())
    paths = {path: trail for path, (surprises, trail) in layers[-1].items() if surprises == least}
    return _as_recorded(paths, snapshot) if snapshot else paths


def _as_recorded(paths: dict[Path, Trail], snapshot: Snapshot) -> dict[Path, Trail]:
    """Those that agree with the snapshot. If a fault on the wire has misled them all, it overrules them."""
    outcome = Mark(Label.Outcome, LATEST, snapshot.compensation, snapshot.phase), 0
    rolled_back = Mark(Label.Rolled_Back), 0
    agreeing = {
        path: trail
        for path, trail in paths.items()
        if outcome in path.account and (rolled_back in path.account) == snapshot.is_rollback
    }
    return agreeing or {
        path._replace(
            account=tuple(
                outcome if each[0].label in (Label.Outcome, Label.Unfinished) else each
                for each in path.account
            )
        ): trail
        for path, trail in paths.items()
    }


class Passage:
    """Every surviving path through one episode. Its exits name their images as the next episode does."""

    __slots__ = ("_judgements", "exits", "held", "kept", "names", "paths")

    def __init__(self, states: States, evidence: Evidence) -> None:
        paths = paths_through(states, evidence)
        images = set().union(*(path.state.images for path in paths))
        self.kept = tuple(sorted(image for image in images if image >= 0))
        self.held = frozenset(slot.image for path in paths for slot in path.state.slots) & {*self.kept}
        self.names: dict[int | None, int] = {NEXT: LATEST}
        self.names.update((image, name) for name, image in enumerate(self.kept, 1))
        self.paths = [Path(entry, state.renamed(self.names), account) for entry, state, account in paths]
        self.exits = frozenset(path.state for path in self.paths)
        self._judgements: dict[States, tuple[Judgement, bool]] = {}

    def entries(self, exits: States) -> States:
        return frozenset(path.entry for path in self.paths if path.state in exits)

    def judged(self, exits: States) -> tuple[Judgement, bool]:
        """By the paths to these exits; and whether it would be the same for any one of them."""
        if exits not in self._judgements:
            accounts: dict[CoordinatorState, list[Account]] = {}
            for path in self.paths:
                if path.state in exits:
                    accounts.setdefault(path.state, []).append(path.account)
            judgement = judge(frozenset().union(*accounts.values()))
            is_final = all(judge(frozenset(each)) == judgement for each in accounts.values())
            self._judgements[exits] = judgement, is_final
        return self._judgements[exits]


passage = lru_cache(maxsize=4_000)(Passage)


class Belief(NamedTuple):
    """Where a coordinator may be, and its episodes that later ones may yet settle, oldest first."""

    states: States
    pending: tuple[Passage, ...] = ()


class Progress(NamedTuple):
    belief: Belief
    judgements: tuple[Judgement, ...]  # of the oldest episodes that were pending, this one being the newest
    passage: Passage


@lru_cache(maxsize=4_000)
def follow(belief: Belief, evidence: Evidence) -> Progress:
    latest = passage(belief.states, evidence)
    pending, exits = [*belief.pending, latest], [latest.exits]
    for each in pending[:0:-1]:
        exits.insert(0, each.entries(exits[0]))
    may_wait = PENDING_EPISODES if evidence.observations[-1].sign is Sign.Next else 0
    judgements = []
    while pending:
        judgement, is_final = pending[0].judged(exits[0])
        if not is_final and len(pending) <= may_wait:
            break
        judgements.append(judgement)
        del pending[0], exits[0]
    return Progress(Belief(latest.exits, tuple(pending)), tuple(judgements), latest)
