"""flyshark fuzz"""

from typing import Any

import click

from flyology_scapy.protocol.wire import U64_MAX
from flyology_sim.conform.cases import DEFAULT_PROVISION
from flyology_sim.fuzz.fuzzing import fuzz, reproduce
from flyology_sim.peers.script import PATIENCE_S
from flyshark.cli import EXIT_INTERRUPTED
from flyshark.commands import agent_options
from flyshark.views.fuzzing import campaign_lines, live, reproduction_lines

_SECONDS: dict[str, Any] = {"type": agent_options.seconds, "metavar": "N"}


@click.command("fuzz", context_settings={"allow_interspersed_args": False})
@click.option("--seed", type=click.IntRange(0, U64_MAX), metavar="N", help="Decides the cases. Default: 0.")
@click.option("--seconds", **_SECONDS, help="Stop after this long. Default: 30, unless --cases is given.")
@click.option(
    "--cases", type=click.IntRange(min=1), metavar="N", help="Stop when the campaign has had these."
)
@click.option(
    "-o",
    "folder",
    metavar="DIR",
    help="The campaign's folder; one that is there goes on. Default: a new fuzz-out.",
)
@click.option(
    "--coordinator", is_flag=True, help="CMD is a coordinator. It gets an image's path for {}, or else last."
)
@click.option("--corpus", "captures", multiple=True, metavar="CAPTURE", help="Seed from it. May be repeated.")
@click.option("--timeout", **_SECONDS, default=PATIENCE_S, help="The silence that is a hang. Default: 2.")
@click.option("--jobs", type=int, metavar="N", help="Processes to use. Default: one for each core.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the cases on this Dask cluster.")
@click.option("--reproduce", "finding", metavar="FINDING", help="Only play this finding's folder at CMD.")
@agent_options.provision_options
@click.argument("target", nargs=-1, required=True, metavar="-- CMD...")
def command(
    seed: int | None,
    seconds: float | None,
    cases: int | None,
    folder: str | None,
    coordinator: bool,
    captures: tuple[str, ...],
    timeout: float,
    jobs: int | None,
    scheduler: str | None,
    finding: str | None,
    target: tuple[str, ...],
    **provision: Any,
) -> int:
    """Fuzz CMD, an agent or a coordinator, and judge each case by the model.

    Exits 1 if it crashes, hangs, accepts what Flyology refuses, refuses what is valid, or replies or exits
    wrongly. Each finding is confirmed, shrunk, and saved with a command that reproduces it.

    \b
    Examples:
      flyshark fuzz --seconds 60 -o findings -- ./server
      flyshark fuzz --coordinator -- ./deploy --image {}
    """
    if finding is not None:
        trial = reproduce(finding, target, timeout)
        click.echo("\n".join(reproduction_lines(trial)))
        return int(trial.verdict.failed)
    fields = agent_options.chosen_provision(**provision)
    if coordinator and (fields or captures):
        raise click.UsageError("A coordinator takes no provision or corpus.", click.get_current_context())
    with live() as watch:
        run = fuzz(
            target, folder, seed=seed, seconds=seconds, cases=cases, coordinator=coordinator,
            provision=DEFAULT_PROVISION._replace(**fields), captures=captures, timeout_s=timeout, jobs=jobs,
            scheduler=scheduler, watch=watch,
        )  # fmt: skip
    click.echo("\n".join(campaign_lines(run)))
    return 1 if run.findings else EXIT_INTERRUPTED if run.interrupted else 0
