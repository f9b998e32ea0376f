"""Operations as data: a plan is the actions still to run, with Ada's exception handlers among them."""

from collections.abc import Callable
from functools import cache
from typing import Concatenate, ParamSpec

from flyology_scapy.model.state import CoordinatorState
from flyology_scapy.model.steps import ModelStep

P = ParamSpec("P")

# The one state that follows when nothing happens that is worth a step, or else each step that can.
Effect = CoordinatorState | list[ModelStep]


class Action:
    """`handler` runs if an earlier action raises. `waits` says that what it does depends on an image."""

    __slots__ = ("handler", "run", "waits")

    def __init__(
        self,
        run: Callable[[CoordinatorState], Effect],
        waits: bool = False,
        handler: "tuple[Action, ...] | None" = None,
    ) -> None:
        self.run, self.waits, self.handler = run, waits, handler


class Plan:
    """Equal plans are one object, so that a state hashes quickly."""

    __slots__ = ("first", "rest")

    def __init__(self, first: Action, rest: "Plan | None") -> None:
        self.first, self.rest = first, rest


_plan = cache(Plan)


@cache
def _before(actions: tuple[Action, ...], rest: Plan | None) -> Plan | None:
    for each in reversed(actions):
        rest = _plan(each, rest)
    return rest


def doing(state: CoordinatorState, *actions: Action) -> CoordinatorState:
    """Run these actions next."""
    return state._replace(plan=_before(actions, state.plan))


def raising(state: CoordinatorState) -> CoordinatorState:
    """Skip to the nearest handler. Every operation ends with one."""
    plan = state.plan
    while plan and plan.first.handler is None:
        plan = plan.rest
    assert plan and plan.first.handler is not None
    return state._replace(plan=_before(plan.first.handler, plan.rest))


@cache
def on_error(*handler: Action) -> Action:
    return Action(lambda state: state, handler=handler)


def _factory(run: Callable[..., Effect], waits: bool) -> Callable[..., Action]:
    @cache
    def made(*arguments: object, **options: object) -> Action:
        return Action(lambda state: run(state, *arguments, **options), waits)

    return made


def action(run: Callable[Concatenate[CoordinatorState, P], Effect]) -> Callable[P, Action]:
    """Call the result without the state, to get an action."""
    return _factory(run, waits=False)


def waiting_action(run: Callable[Concatenate[CoordinatorState, P], Effect]) -> Callable[P, Action]:
    return _factory(run, waits=True)
