"""Hold a run against what its scenario expects."""

from collections.abc import Iterator
from enum import Enum

from flyology_scapy.text import shown
from flyology_sim.scenarios.model import Expect
from flyology_sim.scenarios.run import Run

_NO_RESULT = "no result"
_NOTHING = Expect()


def _spelled(value: object) -> str:
    if isinstance(value, bytes):
        return f'"{shown(value)}"'
    if isinstance(value, bool):
        return str(value).lower()
    return value.name if isinstance(value, Enum) else str(value)


def _comparisons(run: Run) -> Iterator[tuple[str, object, object]]:
    for number, result in enumerate(run.steps, 1):
        if result.step.expect == _NOTHING:
            continue
        seen = result.snapshot._asdict() | {"raises": result.raised, "message": result.message}
        for key, expected in zip(Expect._fields, result.step.expect, strict=True):
            yield f"step {number} ({result.step.do}): {key}", expected, seen[key]
    outcome = run.scenario.expect
    tasks = run.tasks() if outcome.tasks else {}
    if outcome.accepting is not None:
        yield "accepting", outcome.accepting, len(run.accepting())
    yield "clients_lost", outcome.clients_lost, sum(client.outcome == "lost" for client in run.clients)
    for image, name, cause in outcome.tasks:
        end = tasks.get((image, name))
        found = end.cause if end else _NO_RESULT if (image, name) in tasks else "no such task"
        yield f"task {name} of image {image}", cause or _NO_RESULT, found


def _holds(expected: object, found: object) -> bool:
    if expected and isinstance(expected, bytes) and isinstance(found, bytes):
        return expected in found
    return expected == found


def expectation_count(run: Run) -> int:
    return sum(expected is not None for _, expected, _ in _comparisons(run))


def unmet_expectations(run: Run) -> list[str]:
    """One line for each expectation that does not hold."""
    return [
        f"{what}: expected {_spelled(expected)}, found {_spelled(found)}"
        for what, expected, found in _comparisons(run)
        if expected is not None and not _holds(expected, found)
    ]
