"""Posting coroutines: a call runs on the callee's context, and the caller resumes on its own."""

from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from flyology_sim.kernel.core import RUNNING, Context, Fiber, Work

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")


class Posting(Generic[P, T]):
    """An `async def` function or method with a static tag: the name of the context that it runs on."""

    def __init__(self, tag: str, function: Callable[P, Work[T]]) -> None:
        update_wrapper(self, function)
        self._tag = tag
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Fiber[T]:
        return RUNNING.get().context(self._tag).post(self._function(*args, **kwargs))

    def to(self, target: Context) -> Callable[P, Fiber[T]]:
        """The same call with an explicit target, which beats the tag."""
        return lambda *args, **kwargs: target.post(self._function(*args, **kwargs))

    def __get__(self: "Posting[Concatenate[Any, Q], T]", instance: object, _: type) -> "Posting[Q, T]":
        function: Callable[..., Work[T]] = self._function
        return Posting(self._tag, function if instance is None else MethodType(function, instance))


def posting(tag: str) -> Callable[[Callable[P, Work[T]]], Posting[P, T]]:
    return lambda function: Posting(tag, function)
