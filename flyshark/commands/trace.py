from contextlib import suppress

import click

from flyology_scapy.capture.tracing import trace_command, trace_process
from flyology_scapy.record.procfs import initial_environment
from flyology_scapy.text import counted, printable
from flyshark.cli import EXIT_UNUSABLE

SIGNAL_STATUS_BASE = 128


def _notify(message: str) -> None:
    with suppress(OSError):  # a closed stderr must not cost the recording, or the program's status
        click.echo(f"flyshark: {printable(message)}", err=True)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-w", "capture", required=True, metavar="OUT", help="The capture to write.")
@click.option("-p", "pid", type=click.IntRange(1), metavar="PID", help="Attach to a running coordinator.")
@click.argument("coordinator", nargs=-1, metavar="[-- COORDINATOR...]")
def command(capture: str, pid: int | None, coordinator: tuple[str, ...]) -> int:
    """Record a whole coordinator and its images, through strace.

    Only the lanes, spawns and exits are kept. OUT can be read while it grows. Ending the recording never
    stops the coordinator: with -p, Ctrl-C detaches and leaves everything running.

    The exit status is COORDINATOR's (128 + N for signal N), or 2 if that is 0 and the recording failed.

    \b
      flyshark trace -w upgrade.pcapng -- ./coordinator --config site.toml
      flyshark trace -w upgrade.pcapng -p 4211
    """
    if (pid is None) == (not coordinator):
        raise click.UsageError("give either -p PID or -- COORDINATOR...")
    if pid:
        traced = trace_process(pid, capture, _notify)
        status = 0
    else:
        traced = trace_command(coordinator, capture, _notify, initial_environment())
        status = -traced.stopped_by if traced.status is None else traced.status
    if not traced.failure:
        hint = "" if traced.records else ": no image was started or spoken to"
        _notify(f"{capture}: {counted(traced.records, 'packet')}{hint}")
    return SIGNAL_STATUS_BASE - status if status < 0 else status or (EXIT_UNUSABLE if traced.failure else 0)
