"""`explore` for a person: the verdict, each finding as a short story, and what was covered."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from click import style

from flyology_scapy.protocol.policy import TRANSITIONS
from flyology_scapy.text import counted, printable
from flyology_sim.explore.deployments import FAULTS, fault_name
from flyology_sim.explore.search import UNREACHABLE, Exploration, Finding
from flyology_sim.images import DEFAULT_TIMEOUT_S
from flyology_sim.scenarios.model import STARTS, Scenario, Step
from flyshark.views.wording import shell_word


def status(so_far: Exploration, runs: int) -> str:
    doing = "Exploring" if so_far.runs < runs else "Shrinking"
    found = f"{len(so_far.findings) - len(so_far.new)} known, {len(so_far.new)} new"
    return f"{doing}: {found}; {len(so_far.transitions)} transitions, {len(so_far.faults)} faults"


def lines(result: Exploration, seed: int, files: Mapping[str, Path]) -> Iterator[str]:
    new, known = result.new, [finding for finding in result.findings.values() if finding.hazard]
    word = style("NEW", fg="red", bold=True) if new else style("OK", fg="green", bold=True)
    found = f"{counted(len(new), 'new finding')} and {counted(len(known), 'known hazard')}"
    yield f"{word}: {found} in {counted(result.runs, 'deployment')}, with seed {seed}"
    for title, findings in (("New findings", new), ("Known hazards", known)):
        if findings:
            yield style(f"\n{title}", bold=True)
        for finding in findings:
            yield from _finding(finding, files.get(finding.name))
    yield style("\nCoverage", bold=True)
    yield f"  {counted(result.upgrades, 'upgrade')}, {counted(result.frames, 'frame')}"
    missed = [move for move in TRANSITIONS if move not in result.transitions and move not in UNREACHABLE]
    yield (
        f"  transitions: {len(result.transitions)} of {len(TRANSITIONS)}"
        f" (the coordinator never applies {len(UNREACHABLE)})"
        + _not_reached([f"{command.name} from {phase.name}" for phase, command in missed])
    )
    unfired = [name for name in FAULTS if name not in result.faults]
    yield f"  faults fired: {len(result.faults)} of {len(FAULTS)}{_not_reached(unfired)}"


def _not_reached(names: Sequence[str]) -> str:
    return f"; not reached: {', '.join(names)}" if names else ""


def _finding(finding: Finding, file: Path | None) -> Iterator[str]:
    scenario, hazard = finding.scenario, finding.hazard
    breaks = f"breaks {finding.invariant} " if hazard else ""
    name = style(finding.name, fg="yellow" if hazard else "red")
    yield f"  {name}: {breaks}in {counted(finding.runs, 'deployment')}"
    if hazard:
        yield f"      {hazard.summary}"
    yield f"      {counted(len(scenario.steps), 'step')}: " + ", ".join(
        _step(s, scenario) for s in scenario.steps
    )
    yield f"      {printable(finding.message)}"
    if file:
        path = shell_word(file)
        yield style(
            f"      flyshark simulate {path}" + f" --seed {finding.seed}" * bool(finding.seed), dim=True
        )


def _step(step: Step, scenario: Scenario) -> str:
    image = scenario.images_by_name()[step.image]
    notes = [*map(fault_name, image.faults), *["missing"] * image.missing] if step.do in STARTS else []
    if step.timeout_s != DEFAULT_TIMEOUT_S:
        notes.append(f"deadline {step.timeout_s:g} s")
    if step.token_s is not None:
        notes.append(f"token at {step.token_s:g} s")
    notes += [f"{step.seconds:g} s"] * bool(step.seconds) + ["stale"] * step.stale
    return step.do + (f" ({', '.join(notes)})" if notes else "")
