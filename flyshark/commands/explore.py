"""flyshark explore"""

from pathlib import Path

import click

from flyology_sim.campaign import MAXIMUM_JOBS
from flyology_sim.explore.search import DEFAULT_RUNS, explore
from flyshark.views import exploration
from flyshark.views.progress import counting


@click.command("explore")
@click.option(
    "--runs", type=click.IntRange(min=1), default=DEFAULT_RUNS, metavar="N",
    help=f"Deployments to try. Default: {DEFAULT_RUNS}.",
)  # fmt: skip
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Decides them. Default: 0.")
@click.option("--jobs", type=click.IntRange(1, MAXIMUM_JOBS), metavar="N", help="Default: all cores.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option(
    "-o", "folder", type=click.Path(file_okay=False, path_type=Path), default="explore-findings",
    metavar="DIR", help="Where the scenario files go. Default: explore-findings.",
)  # fmt: skip
def command(runs: int, seed: int, jobs: int | None, scheduler: str | None, folder: Path) -> int:
    """Simulate random faulty deployments, and shrink each broken invariant to a scenario file.

    Exits 0 when every finding is a known hazard of Flyology, and 1 when one is new. The output depends only
    on --runs and --seed.

    \b
    Example:
      flyshark explore --runs 20000 --seed 7
    """
    with counting("Exploring") as show:
        result = explore(
            runs,
            seed,
            jobs,
            scheduler,
            lambda so_far: show(so_far.runs, runs, exploration.status(so_far, runs)),
        )
    files = {}
    try:
        for name, finding in result.findings.items():
            files[name] = finding.save(folder)
    finally:  # a long search is not lost to a full disk
        click.echo("\n".join(exploration.lines(result, seed, files)))
    return 1 if result.new else 0
