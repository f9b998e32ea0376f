"""flyshark wireshark"""

import os

import click

import flyology_wireshark
from flyology_scapy.text import printable

_folder_option = click.option(
    "--folder", metavar="DIR", help="This plugin folder, with no colouring rules. Needs no tshark."
)


@click.group("wireshark")
def command() -> None:
    """Find, install or remove the Wireshark plugin.

    \b
    Examples:
      flyshark wireshark install && wireshark upgrade.pcapng
      tshark -X lua_script:"$(flyshark wireshark path)" -r upgrade.pcapng
      tail -c +1 -f growing.pcapng | wireshark -k -i -
    """


@command.command()
@click.option("--colours", "--colors", is_flag=True, help="The colouring rules instead, to import by hand.")
def path(colours: bool) -> int:
    """Print the plugin's path, for tshark's -X lua_script:PATH."""
    click.echo(os.fsencode(flyology_wireshark.COLOURING_RULES if colours else flyology_wireshark.PLUGIN))
    return 0


@command.command()
@_folder_option
@click.option("--no-colours", "--no-colors", is_flag=True, help="Leave Wireshark's colouring rules alone.")
def install(folder: str | None, no_colours: bool) -> int:
    """Install or update the plugin and its colouring rules, for this user."""
    for file in flyology_wireshark.install(folder, colours=not no_colours):
        click.echo(f"Installed in {printable(str(file))}")
    return 0


@command.command()
@_folder_option
def uninstall(folder: str | None) -> int:
    """Remove the plugin and its colouring rules. Your own rules stay."""
    removed = [f"Removed from {printable(str(file))}" for file in flyology_wireshark.uninstall(folder)]
    click.echo("\n".join(removed) or "The plugin was not installed")
    return 0
