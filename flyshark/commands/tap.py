import click

from flyology_scapy.capture.tap.wrapper import write_wrapper
from flyology_scapy.errors import FlysharkError
from flyology_scapy.record.launching import Program
from flyology_scapy.record.procfs import initial_environment
from flyology_scapy.record.sockets import has_lanes
from flyology_scapy.record.tap.fault_flags import parse_fault
from flyology_scapy.record.tap.image import run_tap


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-w", "capture", required=True, metavar="OUT", help="The capture to append to.")
@click.option("--write-wrapper", "wrapper", metavar="PATH", help="Write an executable that does the same.")
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="ACTION:KIND[,NAME=VALUE]",
    help="Damage a frame: delay, split, corrupt, repeat, cut or drop. "
    "The names are occurrence, offset, mask and seconds. May be repeated.",
)
@click.argument("agent", nargs=-1, required=True, metavar="-- AGENT...")
def command(capture: str, wrapper: str | None, faults: tuple[str, ...], agent: tuple[str, ...]) -> None:
    """Record by standing in as the image.

    A coordinator starts the tap, which starts AGENT, relays both lanes and ends as AGENT does. The taps of
    successive images append to one file. It needs neither strace nor privileges.

    \b
      flyshark tap -w upgrade.pcapng --write-wrapper server-tapped -- ./server
      flyshark tap -w slow.pcapng --write-wrapper server-slow --fault delay:Ready,seconds=2 -- ./server
    """
    if capture == "-":
        raise click.UsageError("the capture cannot go to stdout, which stays the agent's")
    if wrapper is not None:
        write_wrapper(wrapper, capture, agent, faults)
        return
    wire_faults = [parse_fault(fault) for fault in faults]
    if not has_lanes():
        raise FlysharkError(
            "descriptors 3 and 4 are not a coordinator's lanes: have a coordinator start this command, "
            "or the executable that --write-wrapper PATH writes"
        )
    run_tap(capture, Program(agent, initial_environment()), wire_faults)
