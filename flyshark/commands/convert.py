"""flyshark convert"""

import sys

import click

from flyology_scapy.analysis.convert import convert
from flyology_scapy.text import counted, printable
from flyshark.commands.options import input_files, upgrade_option
from flyshark.views.progress import with_progress


@click.command("convert")
@input_files
@click.option(
    "-w", "--write", "output", required=True, metavar="OUT", help="The capture to write; - is stdout."
)
@upgrade_option
def command(files: tuple[str, ...], output: str, upgrade: int | None) -> None:
    """Write any input in the capture format, which Wireshark opens.

    Only Flyology's frames and events are kept, so the result is fit to share: an strace log's other calls,
    and a network capture's other traffic, are left out.

    \b
    Example:
      flyshark convert upgrade.strace -w upgrade.pcapng
    """
    if output == "-" and sys.stdout.isatty():
        raise click.UsageError("a capture is binary: give -w a file, or redirect stdout")
    count = convert(*files, output=output, upgrade=upgrade, reading=with_progress)
    click.echo(f"wrote {counted(count, 'packet')} to {printable(output)}", err=True)
