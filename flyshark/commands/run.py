"""flyshark run"""

from typing import Any

import click

from flyology_scapy.files import refuse_overwriting
from flyology_sim.real_run import run_scenario
from flyology_sim.scenarios.files import bundled_names, load_scenario
from flyology_sim.scenarios.model import STARTS, Load
from flyshark.commands.agent_options import chosen_provision, escaped_bytes, provision_options, seconds
from flyshark.views.real_run import real_run_lines


@click.command("run")
@click.argument("scenario")
@click.option("-w", "output", metavar="OUT", help="Also write the run as a capture; - is stdout.")
@click.option("--clients-every", type=seconds, metavar="SECONDS", help="Replace the scenario's client load.")
@click.option(
    "--request",
    type=escaped_bytes,
    metavar="TEXT",
    help=r"What a client sends, with \n. Default: an HTTP GET.",
)
@click.option("--answer", type=escaped_bytes, metavar="TEXT", help="What a reply must contain, to count.")
@provision_options
@click.argument("agent", nargs=-1, required=True, metavar="-- AGENT...")
def command(
    scenario: str,
    output: str | None,
    clients_every: float | None,
    request: bytes | None,
    answer: bytes | None,
    agent: tuple[str, ...],
    **provision: Any,
) -> int:
    """Act out SCENARIO, a bundled name or a TOML file, with AGENT as every image and real clients.

    Exits 1 if an expectation fails, a step ends as it never does in the model, or a request is lost where
    the model loses none. The provision options replace the scenario's.

    \b
    Example:
      flyshark run healthy-upgrade -w upgrade.pcapng --signature 0xF1 -- ./server
    """
    if output is not None:
        refuse_overwriting(output, [scenario, *filter(None, [provision["provision_from"]]), *agent])
    play = load_scenario(scenario)
    fields = {name.rpartition("_")[2]: value for name, value in chosen_provision(**provision).items()}
    play = play._replace(steps=tuple(s._replace(**fields) if s.do in STARTS else s for s in play.steps))
    if clients_every is not None:
        play = play._replace(clients=(play.clients or Load())._replace(every_s=clients_every))
    real = run_scenario(
        play,
        agent,
        capture=output,
        request=request,
        answer=answer or b"",
        any_application=scenario in bundled_names(),
    )
    click.echo("\n".join(real_run_lines(real)), err=output == "-")
    return 1 if real.findings else 0
