"""flyshark conform"""

import os
from contextlib import ExitStack
from typing import Any

import click

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import replacing
from flyology_scapy.text import printable
from flyology_sim.conform.cases import DEFAULT_PROVISION
from flyology_sim.conform.files import read_known_failures, write_captures
from flyology_sim.conform.suite import MAXIMUM_JOBS, conform, select_cases
from flyology_sim.peers.script import PATIENCE_S
from flyshark.commands.agent_options import chosen_provision, provision_options, seconds
from flyshark.views.conformance import as_json, as_junit, text_lines
from flyshark.views.progress import counting


@click.command("conform", context_settings={"allow_interspersed_args": False})
@click.option(
    "-k",
    "--select",
    multiple=True,
    metavar="PATTERN",
    help="Only these cases: an id, a state or a wildcard. May be repeated.",
)
@click.option("--list", "listing", is_flag=True, help="List the ids of the cases.")
@click.option("--known-failures", metavar="FILE", help="Patterns, one a line, whose failure is accepted.")
@click.option("--json", "json", is_flag=True, help="Print one JSON object.")
@click.option("--junit", metavar="FILE", help="Also write JUnit XML; with -, print it in place of the text.")
@click.option(
    "-o",
    "folder",
    default="conform-failures",
    metavar="DIR",
    help="Where each failure's capture goes. Default: conform-failures.",
)
@click.option(
    "--timeout",
    type=seconds,
    default=PATIENCE_S,
    show_default=True,
    metavar="SECONDS",
    help="The silence that is a hang. Raise it for an application with slow hooks.",
)
@click.option("--jobs", type=click.IntRange(1, MAXIMUM_JOBS), metavar="N", help="Agents at a time.")
@click.option("-v", "--verbose", is_flag=True, help="Show every failure and note, not one of each kind.")
@provision_options
@click.argument("agent", nargs=-1, metavar="-- AGENT...")
def command(
    select: tuple[str, ...],
    listing: bool,
    known_failures: str | None,
    json: bool,
    junit: str | None,
    folder: str,
    timeout: float,
    jobs: int | None,
    verbose: bool,
    agent: tuple[str, ...],
    **provision: Any,
) -> int:
    """Test AGENT in every state against every class of stimulus, and judge it by the model.

    Exits 1 if it accepts what Flyology's agent refuses, refuses what a coordinator sends, replies or exits
    wrongly, crashes or hangs. Being stricter than Flyology's agent is only a note.

    \b
    Examples:
      flyshark conform -- ./server
      flyshark conform --provision-from upgrade.pcapng -k Canary --junit conform.xml -- ./server
    """
    if listing:
        click.echo("\n".join(case.id for case in select_cases(select=select)))
        return 0
    if not agent:
        raise click.UsageError("Give the agent's command after --, or --list.", click.get_current_context())
    if json and junit == "-":
        raise click.UsageError("--json and --junit - both want stdout.", click.get_current_context())
    known = read_known_failures(known_failures) if known_failures is not None else []
    inputs = [*filter(None, [known_failures, provision["provision_from"]]), *filter(os.path.isfile, agent)]
    given = DEFAULT_PROVISION._replace(**chosen_provision(**provision))
    with ExitStack() as outputs:
        # Opened first, so that a mistyped path does not cost a whole run.
        junit_file = outputs.enter_context(replacing(junit, inputs)) if junit is not None else None
        with counting("Cases") as progress:
            report = conform(
                agent, given, select=select, known=known, timeout_s=timeout, jobs=jobs, progress=progress
            )
        try:
            captures = write_captures(report, folder, inputs)
        except FlysharkError as error:  # the verdict stands without them
            captures = {}
            click.echo(f"flyshark: {printable(str(error))}", err=True)
        if junit_file:
            junit_file.write(as_junit(report, captures))
    if json:
        click.echo(as_json(report, captures))
    elif junit != "-":
        click.echo("\n".join(text_lines(report, captures, verbose)))
    return 1 if report.failures else 0
