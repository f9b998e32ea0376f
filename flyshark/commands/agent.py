"""flyshark agent"""

from typing import Any

import click

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import AUTHORITY_FLAGS, Compensation
from flyology_sim.images import SITUATIONS, Fault, HookFault, Image, TaskFault
from flyology_sim.real_agent import be_agent

_SECONDS: dict[str, Any] = {"type": click.FloatRange(0, 86400), "metavar": "SECONDS"}


def _fault(name: str) -> Fault:
    if ":" in name:
        from flyology_scapy.record.tap.fault_flags import parse_fault

        return parse_fault(name)
    if name not in SITUATIONS:
        raise FlysharkError(f"no fault is named '{name}'; see 'flyshark agent --list-faults'")
    return SITUATIONS[name]


def _refuse_clashes(faults: tuple[Fault, ...]) -> None:
    targets = [fault[0] for fault in faults if isinstance(fault, HookFault | TaskFault)]
    for target in targets:
        if targets.count(target) > 1:
            raise FlysharkError(f"two faults are for '{target}', which can have only one")


def _image_of(scenario: str, name: str) -> Image:
    from flyology_sim.scenarios.files import load_scenario

    images = load_scenario(scenario).images_by_name()
    if name not in images:
        raise FlysharkError(f"{scenario}: no image is named '{name}'; it has {', '.join(images)}")
    return images[name]


@click.command("agent", context_settings={"ignore_unknown_options": True})
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="NAME",
    help="A fault from --list-faults, or a wire fault as tap takes it. May be repeated.",
)
@click.option("--list-faults", is_flag=True, help="List the faults that have a name.")
@click.option("--never-ready", is_flag=True, help="The same as --fault never-ready.")
@click.option(
    "--compensation", type=click.Choice(Compensation, False), metavar="RESULT", help="What Compensate gives."
)
@click.option("--ready-timeout", "ready_timeout_s", **_SECONDS, help="The readiness deadline. Default: 30.")
@click.option("--drain-timeout", "drain_timeout_s", **_SECONDS, help="The drain deadline. Default: 30.")
@click.option("--control-timeout", "control_timeout_s", **_SECONDS, help="For each command. Default: none.")
@click.option("--scenario", metavar="SCENARIO", help="Be an image of this scenario, with its faults.")
@click.option("--image", "image_name", default="app", metavar="NAME", help="Which one. Default: app.")
@click.option("--witness", type=int, hidden=True)
@click.argument("authority", nargs=-1, type=click.UNPROCESSED, metavar="")
def command(
    faults: tuple[str, ...],
    list_faults: bool,
    never_ready: bool,
    compensation: Compensation | None,
    scenario: str | None,
    image_name: str,
    witness: int | None,
    authority: tuple[str, ...],
    **timeouts: Any,
) -> int:
    """Be an agent, for any coordinator, which starts this command as its image.

    Its server answers each client with the image's generation. It accepts every provision: only these
    options choose its faults. It exits as Flyology's agent does.

    \b
    Example:
      flyshark run healthy-upgrade -- flyshark agent --fault promoted-raises
    """
    if list_faults:
        click.echo("\n".join(SITUATIONS))
        return 0
    for argument in authority:
        if not argument.startswith(AUTHORITY_FLAGS):
            raise click.UsageError(f"No such option: {argument}", click.get_current_context())
    given = {name: seconds for name, seconds in timeouts.items() if seconds is not None}
    if any(seconds != seconds for seconds in given.values()):
        raise click.UsageError("A timeout must be a number.", click.get_current_context())
    image = Image() if scenario is None else _image_of(scenario, image_name)
    chosen = (*image.faults, *map(_fault, dict.fromkeys([*faults, *["never-ready"] * never_ready])))
    if compensation is not None:
        chosen += (HookFault("compensate", result=compensation),)
    _refuse_clashes(chosen)
    return be_agent(image._replace(faults=chosen, **given), authority, witness)
