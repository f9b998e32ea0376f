"""Make a scenario as small as it can be while something still holds of it."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from flyology_sim.images import Image
from flyology_sim.scenarios.model import STARTS, Scenario, Step

T = TypeVar("T")

_WHOLE_UPGRADE = ["start_upgrade", "begin_canary", "promote"]


def shrink(scenario: Scenario, holds: Callable[[Scenario], bool]) -> Scenario:
    """In the result no one step, fault or setting can go."""
    tried = {scenario}
    while True:
        for smaller in map(_tidied, _simplifications(scenario)):
            if smaller not in tried:
                tried.add(smaller)
                if holds(smaller):
                    scenario = smaller
                    break
        else:
            return scenario


def _spliced(items: tuple[T, ...], at: int, count: int, *new: T) -> tuple[T, ...]:
    return (*items[:at], *new, *items[at + count :])


def _simplifications(scenario: Scenario) -> Iterator[Scenario]:
    """The boldest first."""
    steps, images = scenario.steps, scenario.images
    yield scenario._replace(clients=None)
    for count in (len(steps) // 2, 3, 2, 1):
        for at in reversed(range(len(steps) - count + 1) if 0 < count < len(steps) else ()):
            yield scenario._replace(steps=_spliced(steps, at, count))
    for at, step in enumerate(steps):
        if [each.do for each in steps[at : at + 3]] == _WHOLE_UPGRADE:
            whole = step._replace(do="start_initial", timeout_s=steps[at + 2].timeout_s)
            yield scenario._replace(steps=_spliced(steps, at, 3, whole))
        for name, default in Step._field_defaults.items():
            yield scenario._replace(steps=_spliced(steps, at, 1, step._replace(**{name: default})))
    for at, image in enumerate(images):
        simpler = [image._replace(faults=_spliced(image.faults, n, 1)) for n in range(len(image.faults))]
        simpler += (
            image._replace(**{name: default})
            for name, default in Image._field_defaults.items()
            if name != "name"
        )
        for each in simpler:
            yield scenario._replace(images=_spliced(images, at, 1, each))


def _tidied(scenario: Scenario) -> Scenario:
    """Without the images that no step starts, and with the rest numbered in order."""
    images = {image.name: image for image in scenario.images}
    used = dict.fromkeys(step.image for step in scenario.steps if step.do in STARTS and step.image in images)
    names = {old: f"v{number}" for number, old in enumerate(used, 1)}
    return scenario._replace(
        steps=tuple(
            step._replace(image=names[step.image]) if step.image in names else step for step in scenario.steps
        ),
        images=tuple(images[old]._replace(name=new) for old, new in names.items()),
    )
