"""flyshark view"""

import os
import sys

import click

from flyology_scapy.errors import FlysharkError
from flyshark.commands.options import input_files

_NO_TERMINAL = "view needs a terminal; without one, use 'flyshark dissect', 'check' or 'report'"


def _moved_from_stdin() -> str:
    """The UI reads its keys from stdin, so the capture gets another descriptor."""
    capture = os.dup(0)
    try:
        with open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)
    except OSError as error:
        raise FlysharkError(_NO_TERMINAL) from error
    return f"/dev/fd/{capture}"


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
        if os.isatty(0):
            raise FlysharkError("stdin: is the terminal; pipe a capture in, or name a file")
        moved = _moved_from_stdin()
        files = tuple(moved if file == "-" else file for file in dict.fromkeys(files))
    from flyshark.views.tui.app import view

    view(*files)
    return 0
