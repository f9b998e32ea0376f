"""flyshark replay"""

import math
import os
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import click

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import refuse_overwriting
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import AUTHORITY_FLAGS
from flyology_scapy.text import printable
from flyology_sim.peers.script import PATIENCE_S
from flyology_sim.replay import Replay, replay, scenario_of
from flyshark.commands.agent_options import seconds
from flyshark.commands.options import input_files, upgrade_option
from flyshark.views import replay as view
from flyshark.views.progress import counting, with_progress

_SPEEDS = {"recorded": 1.0, "full": math.inf}
_SEEDS_TRIED = 16
_FORMS = {
    "the simulator": {"output", "scenario", "quiet"},
    "-- AGENT": {"output", "quiet", "speed", "authority", "patience_s"},
    "--as-agent": {"output", "speed", "as_agent", "wrapper"},
}


class _Command(click.Command):
    """Sets aside the agent's command, and the authority that a coordinator appends."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["agent"] = args[end + 1 :] if "--" in args else None
        ctx.meta["started_as"] = [word for word in args[:end] if word.startswith(AUTHORITY_FLAGS)]
        return super().parse_args(ctx, [word for word in args[:end] if word not in ctx.meta["started_as"]])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- AGENT...]"]


def _speed(text: str) -> float:
    if not (speed := _SPEEDS.get(text) or float(text)) > 0:
        raise ValueError("give recorded, full, or a factor above 0")
    return speed


def _authority(text: str) -> Authority:
    try:
        return Authority.from_arguments(map("".join, zip(AUTHORITY_FLAGS, text.split("/"), strict=True)))
    except ValueError:
        raise ValueError("give three nonzero ids, as in 17/5/9") from None


@click.command("replay", cls=_Command)
@input_files
@click.option("-w", "output", metavar="OUT", help="Write the model's run, or the live one, as a capture.")
@click.option("--scenario", metavar="OUT", help="Save the operations and faults as a scenario.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the verdict.")
@upgrade_option
@click.option(
    "--speed",
    type=_speed,
    metavar="SPEED",
    help="recorded, full, or a factor such as 0.5. Default: full at an agent, recorded as one.",
)
@click.option("--authority", type=_authority, metavar="C/U/G", help="Give the first image this authority.")
@click.option(
    "--timeout",
    "patience_s",
    type=seconds,
    metavar="SECONDS",
    help=f"How much longer than recorded a reply may take. Default: {PATIENCE_S:g}.",
)
@click.option("--as-agent", is_flag=True, help="Be the image: play the agent's side to a real coordinator.")
@click.option(
    "--write-wrapper", "wrapper", metavar="PATH", help="With --as-agent, write an image that does so."
)
@click.pass_context
def command(ctx: click.Context, /, files: tuple[str, ...], upgrade: int | None, **options: Any) -> int:
    """Play a capture through the simulator, at a live agent, or to a live coordinator.

    Exits 0 if they behave as the capture does, and 1 at the first packet where they part. It never runs an
    executable that the capture names.

    \b
    Examples:
      flyshark replay upgrade.pcapng --scenario upgrade.toml
      flyshark replay upgrade.pcapng -- ./server
      flyshark replay --as-agent upgrade.pcapng --upgrade 2 --write-wrapper ./stand-in
    """
    agent, started_as = ctx.meta["agent"], ctx.meta["started_as"]
    form = "-- AGENT" if agent is not None else "--as-agent" if options["as_agent"] else "the simulator"
    for option in ctx.command.params:
        if options.get(option.name or "") not in (None, False) and option.name not in _FORMS[form]:
            raise click.UsageError(f"{option.opts[-1]} does not go with {form}.", ctx)
    if agent == [] or (started_as and form != "--as-agent"):
        raise click.UsageError(
            f"No such option: {started_as[0]}" if started_as else "Give AGENT after --.", ctx
        )
    options = {name: options[name] for name in _FORMS[form] - {"as_agent"} if options[name] is not None}
    if form == "--as-agent":
        return _as_agent(files, upgrade, started_as, **options)
    return _at_agent(files, agent, upgrade, **options) if agent else _modelled(files, upgrade, **options)


def _print(lines: Iterable[str], to_stderr: bool) -> None:
    lines = iter(lines)
    while block := list(islice(lines, 4096)):
        click.echo("\n".join(block), err=to_stderr)


def _refuse_sharing(one: str | None, other: str | None) -> None:
    if one and other and os.path.realpath(one) == os.path.realpath(other):
        raise FlysharkError(f"{one}: each output needs a file of its own")


def _modelled(
    files: tuple[str, ...],
    upgrade: int | None,
    quiet: bool,
    output: str | None = None,
    scenario: str | None = None,
) -> int:
    _refuse_sharing(output, scenario)
    for path in filter(None, (output, scenario)):
        refuse_overwriting(path, files)
    with counting("Replaying") as progress:
        result = replay(*files, upgrade=upgrade, reading=with_progress, progress=progress)
    if output is not None:
        from flyology_scapy.capture.batch import batched
        from flyology_scapy.capture.writer import write_capture

        write_capture(output, batched(result.records()))
    if scenario is not None:
        _save_scenario(result, scenario)
    for lines in () if quiet else (view.steps(result), [""], view.summary(result)):
        _print(lines, "-" in (output, scenario))
    _print(view.verdict(result), "-" in (output, scenario))
    if result.damage:
        raise result.damage
    return int(not result.ok)


def _save_scenario(result: Replay, path: str) -> None:
    from flyology_sim.scenarios.expectations import unmet_expectations
    from flyology_sim.scenarios.files import save_scenario
    from flyology_sim.simulation import simulate

    source, name = (printable(Path(each).name) for each in (result.names[0], path))
    scenario = scenario_of(result, "replay" if path == "-" else Path(name).stem, f"Inferred from {source}.")
    save_scenario(scenario, path)
    if unmet := unmet_expectations(simulate(scenario)):
        seeds = range(1, _SEEDS_TRIED if len(scenario.steps) < 1000 else 1)
        seed = next((seed for seed in seeds if not unmet_expectations(simulate(scenario, seed))), None)
        if seed:
            advice = f"the outcome hangs on a race; simulate it with --seed {seed}"
        else:
            advice = f"a close race, or something before the capture, is not reproduced: {unmet[0]}"
        click.echo(printable(f"flyshark: {path}: {advice}"), err=True)


def _at_agent(
    files: tuple[str, ...], agent: list[str], upgrade: int | None, quiet: bool, **options: Any
) -> int:
    from flyology_sim.replay.live.at_agent import replay_at_agent

    with counting("Replaying") as progress:
        result = replay_at_agent(
            *files, agent=agent, upgrade=upgrade, reading=with_progress, progress=progress, **options
        )
    _print(view.played(result._replace(races=[]) if quiet else result), options.get("output") == "-")
    return int(not result.ok)


def _as_agent(
    files: tuple[str, ...], upgrade: int | None, started_as: list[str], speed: float = 1.0,
    output: str | None = None, wrapper: str | None = None,
) -> int:  # fmt: skip
    from flyology_scapy.record.launching import Program
    from flyology_scapy.record.tap.image import run_tap
    from flyology_sim.hosts.posix_image import PosixImageHost
    from flyology_sim.replay.live.as_agent import act_as, end_as, recorded_image, write_stand_in

    if "-" in (*files, output):
        raise FlysharkError("-: an image's stdin and stdout are not ours; name a file")
    if output is not None:
        refuse_overwriting(output, files)
    arguments = ["replay", "--as-agent", *map(os.path.abspath, files), f"--speed={speed}"]
    arguments += [f"--upgrade={upgrade}"] * bool(upgrade)
    if wrapper is not None:
        _refuse_sharing(wrapper, output)
        recorded_image(files, upgrade or 1, is_exact=bool(upgrade))
        write_stand_in(wrapper, files, arguments + (["-w", os.path.abspath(output)] if output else []))
        return 0
    try:
        authority = Authority.from_arguments(started_as)
    except ValueError as error:
        raise FlysharkError(
            f"{error}: have a coordinator start this command, or what --write-wrapper PATH writes"
        ) from error
    if output is not None:  # the tap outlives the SIGKILL that ends an image, and shares a file with others
        run_tap(output, Program([sys.executable, "-P", "-m", "flyshark", *arguments, *started_as]))
    host = PosixImageHost(authority)
    track, names = recorded_image(files, upgrade or authority.upgrade, is_exact=bool(upgrade))
    if track.authority != authority:
        click.echo(
            f"flyshark replay: playing image {track.number} ({track.authority}) as {authority}", err=True
        )
    acted = host.clock.run(act_as(host, track, speed))
    if acted.difference:
        _print(view.side_by_side(acted.difference, names), to_stderr=True)
    return end_as(acted.ending)
