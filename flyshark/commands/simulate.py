"""flyshark simulate"""

from itertools import chain, islice

import click

from flyology_scapy.files import refuse_overwriting
from flyology_scapy.text import printable
from flyology_sim.scenarios.expectations import unmet_expectations
from flyology_sim.scenarios.files import bundled_names, load_scenario
from flyology_sim.simulation import simulate
from flyshark.views.progress import counting
from flyshark.views.timeline import expectations_line, timeline

_LINES_A_WRITE = 4096


@click.command("simulate")
@click.argument("scenario", required=False)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Decides the races. Default: 0."
)
@click.option("-w", "output", metavar="OUT", help="Also write the run as a capture; - is stdout.")
@click.option("--list", "listing", is_flag=True, help="List the bundled scenarios.")
def command(scenario: str | None, seed: int, output: str | None, listing: bool) -> int:
    """Run SCENARIO, a bundled name or a TOML file, on virtual time, and print its timeline.

    Exits 0 when the scenario's expectations hold, and 1 when they do not.

    \b
    Example:
      flyshark simulate worker-misses-drain-deadline -w stuck.pcapng
    """
    if listing:
        names = bundled_names()
        for name in names:
            click.echo(f"{name:<{max(map(len, names))}}  {load_scenario(name).about}")
        return 0
    if scenario is None:
        raise click.UsageError("Give a SCENARIO, or --list.", click.get_current_context())
    with counting("Simulating") as progress:
        run = simulate(load_scenario(scenario), seed, progress)
    if output is not None:
        from flyology_scapy.capture.batch import batched
        from flyology_scapy.capture.writer import write_capture

        refuse_overwriting(output, [scenario])
        write_capture(output, batched(run.records()))
    unmet = unmet_expectations(run)
    complaints = (click.style(printable(f"unmet: {line}"), fg="red") for line in unmet)
    lines = chain(timeline(run), complaints, [expectations_line(run)])
    while some := list(islice(lines, _LINES_A_WRITE)):
        click.echo("\n".join(some), err=output == "-")
    return 1 if unmet else 0
