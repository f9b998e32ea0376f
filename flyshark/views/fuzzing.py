"""A fuzzing campaign as it goes, and as it ended."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from flyology_scapy.text import counted, printable
from flyology_sim.fuzz.fuzzing import Fuzzed
from flyology_sim.fuzz.store import COMMAND, STDERR
from flyology_sim.fuzz.trials import Trial
from flyshark.views.real_run import last_lines

MOST_STEPS = 16
MOST_NOTES = 5
LOG_EVERY_S = 10.0


def totals(run: Fuzzed) -> str:
    rate = run.cases / max(run.seconds, 0.001)
    return (
        f"{counted(run.cases, 'case')} in {run.seconds:.1f} s, {rate:,.0f} cases/s, "
        f"coverage {len(run.covered)}/{len(run.cells)}, {counted(len(run.findings), 'finding')}"
    )


@contextmanager
def live() -> Iterator[Callable[[Fuzzed], object]]:
    """A status line on a terminal. A log gets a line now and then, and one for each finding."""
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True).status("Starting") as status:
            yield lambda run: status.update(totals(run) + f", {run.suspects} to confirm" * bool(run.suspects))
        return
    due, findings = time.monotonic() + LOG_EVERY_S, 0

    def log(run: Fuzzed) -> None:
        nonlocal due, findings
        if time.monotonic() >= due or len(run.findings) > findings:
            due, findings = time.monotonic() + LOG_EVERY_S, len(run.findings)
            click.echo(totals(run), err=True)

    yield log


def _headline(judgement: str, message: str) -> str:
    return click.style(judgement.upper(), fg="red", bold=True) + f"  {printable(message)}"


def campaign_lines(run: Fuzzed) -> Iterator[str]:
    for finding in run.findings:
        folder = run.folder / finding.name
        steps = finding.steps if len(finding.steps) <= MOST_STEPS else [*finding.steps[:MOST_STEPS], "..."]
        yield _headline(finding.judgement, finding.message)
        for index, step in enumerate(steps):
            yield f"    {'' if index else 'steps':<11}{printable(step)}"
        if not finding.shrunk:
            yield f"    {'':<11}(not fully shrunk)"
        if finding.expected:
            yield f"    expected   {printable(finding.expected)}"
        if (folder / STDERR).is_file():
            yield from (f"    printed    {line}" for line in last_lines((folder / STDERR).read_bytes()))
        yield f"    reproduce  {printable(shlex.quote(str(folder / COMMAND)))}\n"
    for finding in run.fixed:
        yield f"gone: {finding.name} no longer reproduces"
    for note, times in sorted(run.notes.items(), key=lambda pair: (-pair[1], pair[0]))[:MOST_NOTES]:
        yield f"note: {printable(note)} ({counted(times, 'case')})"
    if run.remark:
        yield click.style("warning", fg="yellow") + f": {printable(run.remark)}"
    if run.unconfirmed:
        yield f"note: {counted(run.unconfirmed, 'suspect')} did not fail again"
    if run.suspects or run.interrupted:
        left = f"{counted(run.suspects, 'suspect')} not yet confirmed" if run.suspects else "interrupted"
        yield f"{left}; to go on, run again with -o {printable(shlex.quote(str(run.folder)))}"
    yield f"{totals(run)}; seed {run.seed}, kept in {printable(str(run.folder))}"


def reproduction_lines(trial: Trial) -> Iterator[str]:
    verdict = trial.verdict
    if not verdict.failed:
        yield "not reproduced" + f": {printable(verdict.message)}" * bool(verdict.message)
        return
    yield _headline(verdict.judgement, verdict.message)
    if verdict.expected:
        yield f"    expected   {verdict.expected}"
    yield from (f"    printed    {line}" for line in last_lines(trial.stderr))
