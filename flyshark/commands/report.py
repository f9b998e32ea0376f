"""flyshark report"""

import click

from flyology_scapy.text import printable
from flyshark.commands.options import input_files, upgrade_option
from flyshark.views import check_text
from flyshark.views.progress import with_progress
from flyshark.views.report import write_report


@click.command("report")
@input_files
@click.option("-o", "--output", required=True, metavar="OUT.html", help="The page to write; - is stdout.")
@upgrade_option
def command(files: tuple[str, ...], output: str, upgrade: int | None) -> int:
    """Write one HTML file with the verdict, its cause, and a diagram of each upgrade.

    The page needs no network. FILEs and the exit status are as for 'flyshark check'.

    \b
    Example:
      flyshark report upgrade.pcapng -o incident.html
    """
    survey = write_report(*files, output=output, upgrade=upgrade, reading=with_progress)
    verdict = check_text.verdict(survey.totals, survey.names)
    click.echo("\n".join(verdict), err=output == "-")
    if output != "-":
        click.echo(f"wrote {printable(output)}", err=True)
    if survey.damage:
        raise survey.damage
    return int(survey.totals.fails())
