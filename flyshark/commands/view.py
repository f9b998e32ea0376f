"""flyshark view"""

import os
import sys

import click

from flyology_scapy.errors import FlysharkError
from flyshark.commands.options import input_files

_NO_TERMINAL = "view needs a terminal; without one, use 'flyshark dissect', 'check' or 'report'"


def _take_keys_from_the_terminal() -> None:
    """Textual reads them from `sys.__stdin__`, and a capture is read from descriptor 0."""
    if os.isatty(0):
        raise FlysharkError("stdin: is the terminal; pipe a capture in, or name a file")
    try:
        sys.__stdin__ = open("/dev/tty")  # type: ignore[misc]  # noqa: SIM115
    except OSError as error:
        raise FlysharkError(_NO_TERMINAL) from error


@click.command("view")
@input_files
def command(files: tuple[str, ...]) -> int:
    """Browse packets, transactions and findings in the terminal. Press ? for the keys.

    FILEs are as for 'flyshark check'. Findings do not change the exit status.

    \b
    Example:
      flyshark view upgrade.pcapng
    """
    if not (sys.stdout.isatty() and sys.stderr.isatty() and ("-" in files or os.isatty(0))):
        raise FlysharkError(_NO_TERMINAL)
    if "-" in files:
        _take_keys_from_the_terminal()
    # Textual draws on stderr, whose escapes for what its encoding lacks would each take six columns.
    sys.stderr.reconfigure(errors="replace")  # type: ignore[union-attr]
    from flyshark.views.tui.app import view

    view(*files)
    return 0
