"""The `spawn_agent` fixture. Every pytest run imports this module, so it imports nothing more until used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from flyology_sim.testing import SpawnedAgent


@pytest.fixture
def spawn_agent() -> Iterator[Callable[..., "SpawnedAgent"]]:
    """`spawn_agent(argv)` starts a Flyology agent, which is killed when the test ends."""
    from flyology_sim import testing

    def spawn(*arguments: Any, **options: Any) -> "SpawnedAgent":
        return agents.enter_context(testing.spawn_agent(*arguments, **options))

    with ExitStack() as agents:
        yield spawn
