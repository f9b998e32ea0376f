"""Arguments that several commands share."""

import click

from flyology_scapy.protocol.wire import U64_MAX

input_files = click.argument("files", nargs=-1, required=True, metavar="FILE...")
upgrade_option = click.option(
    "--upgrade",
    type=click.IntRange(1, U64_MAX),
    metavar="N",
    help="Only the transaction with this upgrade id, and the previous image's drain.",
)
