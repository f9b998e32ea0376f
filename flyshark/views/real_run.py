"""A run on real processes as text."""

from collections.abc import Iterator

import click

from flyology_scapy.text import printable, shown
from flyology_sim.real_run import RealRun
from flyshark.views.timeline import NS_PER_MS, expectations_line, timeline

OUTPUT_LINES = 5
LOST_LINES = 10


def last_lines(output: bytes) -> list[str]:
    """The end of what an agent printed, safe to show."""
    return [shown(line[:200]) for line in output.splitlines() if line.strip()][-OUTPUT_LINES:]


def real_run_lines(real: RealRun) -> Iterator[str]:
    run = real.run
    yield from timeline(run, "real processes", real.sees_inside)
    lost = [client for client in run.clients if client.outcome == "lost"]
    for client in lost[:LOST_LINES]:
        at_ms = (client.connected_ns - run.steps[0].began_ns) / NS_PER_MS
        step = next((result for result in run.steps if client.connected_ns <= result.ended_ns), run.steps[-1])
        yield f"lost: the request made at {at_ms:.3f} ms, during {step.step.do}"
    if len(lost) > LOST_LINES:
        yield f"lost: {len(lost) - LOST_LINES:,} more"
    for image, output in real.output.items() if real.findings else ():
        yield from (f"image {image} printed: {line}" for line in last_lines(output))
    yield from (click.style(f"not checked: {line}", fg="yellow") for line in real.unchecked)
    yield from (click.style(printable(line), fg="red") for line in real.findings)
    yield expectations_line(run)
