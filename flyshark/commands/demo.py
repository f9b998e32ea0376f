"""flyshark demo"""

import click

from flyshark.views.demo import FOLDER, demo


@click.command("demo")
@click.option("-o", "folder", default=FOLDER, metavar="DIR", help=f"Where its files go. Default: {FOLDER}.")
def command(folder: str) -> int:
    """Check and replay a real recording, simulate a faulty upgrade, explore, and write a report.

    The upgrades fail on purpose, so the exit status is 0. It changes no existing file.
    """
    for line in demo(folder):
        click.echo(line)
    return 0
