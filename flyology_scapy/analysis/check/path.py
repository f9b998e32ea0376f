"""One run of the model that gives a capture, for `replay`: the likeliest of those that `check` judged."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Report, check_records
from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.followed import Followed
from flyology_scapy.analysis.check.judgement import judge
from flyology_scapy.analysis.check.observations import Observation, Sign
from flyology_scapy.analysis.check.results import Transaction
from flyology_scapy.analysis.check.tracker import Evidence, Path, Trail, passage, paths_through
from flyology_scapy.capture.records import Record
from flyology_scapy.model import coordinator
from flyology_scapy.model.beginnings import States
from flyology_scapy.model.state import LATEST, PERHAPS, UNSEEN, CoordinatorState, Deadline
from flyology_scapy.model.steps import Label, Mark, ModelStep
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import Operation, Phase

# What makes a path less likely. Each thing that goes wrong on it costs 1, as does each unseen image.
_AGAINST_THE_VERDICT = 1000
_VIOLATION = 100  # so that a lost record is preferred, where it would do as well
_UNUSUAL = 3


class Stretch(NamedTuple):
    """The steps that led to one observation. The last one with an act may be the record itself."""

    observation: Observation
    steps: tuple[ModelStep, ...]


class Route:
    """The way through one episode: a stretch for each observation, then one for how the episode ends.

    Episodes that are alike share one, so what is worked out from it can be cached.
    """

    __slots__ = ("entry", "stretches")

    def __init__(self, entry: CoordinatorState, stretches: list[Stretch]) -> None:
        self.entry, self.stretches = entry, stretches


class Leg(NamedTuple):
    """`episode.images` says which image each number in the route stands for."""

    episode: Episode
    route: Route


class _Told(NamedTuple):
    """What the report says of an episode's transaction."""

    phases: tuple[Phase, ...]
    has_failed: bool
    is_rollback: bool


class _Choice(NamedTuple):
    route: Route
    exit: CoordinatorState  # with its images named as the next episode names them
    cost: int


class _Partial(NamedTuple):
    """A path so far, as a linked list from its last leg back."""

    cost: int = 0
    last: Leg | None = None
    before: "_Partial | None" = None


def paths_of(
    records: Iterable[Record],
    known: Iterable[Transaction] = (),
    progress: Callable[[int], object] = lambda order: None,
) -> tuple[Report, Iterator[list[Leg]]]:
    """The check of these records, and the paths, which are worked out only when they are taken.

    A coordinator has one path, and another each time the checker had to follow it afresh. `known` has what a
    longer capture, from which the records were cut, says of their transactions.
    """
    unfinished: dict[Followed, list[tuple[Episode, Evidence]]] = {}
    finished: list[list[tuple[Episode, Evidence]]] = []

    def closed(followed: Followed, episode: Episode, ending: Sign) -> None:
        unfinished.setdefault(followed, []).append((episode, episode.evidence(ending)))
        if ending not in (Sign.Next, Sign.Pause):
            finished.append(unfinished.pop(followed))
        progress(episode.last.order if episode.last else 0)

    def paths() -> Iterator[list[Leg]]:
        told = {
            (each.channel, each.authority): _Told(each.possible_phases, each.has_failed, each.is_rollback)
            for each in (*report.transactions, *known)
        }
        for episodes in sorted((*finished, *unfinished.values()), key=lambda each: each[0][0].first or ()):
            yield _likeliest(episodes, told)

    report = check_records(records, closed)
    return report, paths()


def _likeliest(
    episodes: list[tuple[Episode, Evidence]], told: dict[tuple[int, Authority], _Told]
) -> list[Leg]:
    """Keep the cheapest way to each state, since a later episode may rule out any of them."""
    cheapest = attrgetter("cost")
    reaching = {CoordinatorState(): _Partial()}
    for episode, evidence in episodes:
        own = episode.images.get(LATEST)
        verdict = told.get((own.id, own.authority)) if own else None
        earlier, reaching = reaching, {}
        for route, state, cost in _choices(episode.outlook.belief.states, evidence, verdict):
            before = earlier.get(route.entry) or min(earlier.values(), key=cheapest)
            if state not in reaching or before.cost + cost < reaching[state].cost:
                reaching[state] = _Partial(before.cost + cost, Leg(episode, route), before)
    path, legs = min(reaching.values(), key=cheapest), []
    while path.last and path.before:
        legs.append(path.last)
        path = path.before
    return legs[::-1]


@lru_cache(maxsize=1_000)
def _choices(states: States, evidence: Evidence, verdict: _Told | None) -> list[_Choice]:
    # Of paths that come to the same, the tracker keeps the first. A set's order would differ from run to run.
    ordered = sorted(states, key=_plainness)
    names, choices = passage(states, evidence).names, []
    for path, trail in paths_through(ordered, evidence).items():
        route = _route(path, trail, evidence)
        choices.append(_Choice(route, path.state.renamed(names), _cost(path, route, verdict)))
    return choices


def _plainness(state: CoordinatorState) -> tuple[bool, int, int, str]:
    """An idle coordinator first, then one that is less far into its operation."""
    plan, actions_left = state.plan, 0
    while plan:
        plan, actions_left = plan.rest, actions_left + 1
    return state.plan is not None, state.deadline, -actions_left, repr(state[1:])


def _route(path: Path, trail: Trail, evidence: Evidence) -> Route:
    taken: list[tuple[ModelStep, ...]] = [()] * len(evidence.observations)
    while trail:
        trail, index, steps = trail
        taken[index] = steps + taken[index]
    entry = path.entry
    if first := next((step for steps in taken for step in steps), None):
        entry = entry if entry.plan else _before(first)
    return Route(entry, list(map(Stretch, evidence.observations, taken)))


def _before(first: ModelStep) -> CoordinatorState:
    """The tracker keeps no entry for an episode that lacks its spawn. This is at most one act past it."""
    idle = first.state._replace(plan=None)
    return idle if first in coordinator.steps(idle) else first.state


def _cost(path: Path, route: Route, verdict: _Told | None) -> int:
    entry = route.entry
    cost = len(path.account) + sum(slot.image == UNSEEN for slot in entry.slots)
    if entry.plan and not path.entry.plan:  # a capture seldom begins inside an operation
        cost += _UNUSUAL
    if entry.is_rolling_back and entry.retained not in (
        UNSEEN,
        PERHAPS,
    ):  # the retained provision bears the rollback out
        cost -= 2 * _UNUSUAL
    steps = [ModelStep(entry), *(step for stretch in route.stretches for step in stretch.steps)]
    for before, step in pairwise(steps):
        cost += sum(_oddity(mark, before.state, step.state) for mark in step.marks)
    for story in judge(frozenset({path.account})).stories:
        if verdict:
            misfits = (
                story.phase not in verdict.phases,
                verdict.has_failed and not story.has_failed,
                verdict.is_rollback and Mark(Label.Rolled_Back) not in story.causes,
            )
            cost += _AGAINST_THE_VERDICT * sum(misfits)
    return cost


def _oddity(mark: Mark, before: CoordinatorState, after: CoordinatorState) -> int:
    slot = before.slot
    race = _UNUSUAL * (len(slot.unread) + slot.has_exited)  # what was awaited had already come
    match mark.label:
        case Label.Violation:
            return _VIOLATION
        case Label.Called if mark.detail == Operation.Rollback_To_Previous:
            return _UNUSUAL  # up to its fresh start it looks like a shutdown, which is commoner
        case Label.Started_In_Poison:  # where the capture shows the poisoning, every path has this
            return 2 * _UNUSUAL
        case Label.Found_Dead:  # an unseen past usually has a promotion in it
            return before.retained == PERHAPS and after.retained is None
        case Label.Deadline_Passed:
            return race + (before.deadline is Deadline.Fresh)
        case Label.Token_Fired:  # every operation has a deadline, and few have a token
            return race + 2
    return 0
