"""flyshark dissect"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import click

from flyology_scapy.analysis.dissection import FIELDS, Dissected, Dissection, Field, Replies, field_named
from flyology_scapy.errors import DamagedCapture
from flyshark.views.packet_cells import in_pieces
from flyshark.views.packet_json import JsonPackets
from flyshark.views.packet_text import FieldOptions, FieldTable, detail_lines, summary_lines
from flyshark.views.progress import with_progress

_PACKETS_A_WRITE = 8192


def _write(text: str) -> None:
    # UTF-8 in every locale, as tshark writes, so that JSON stays JSON.
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def _first_pass(files: tuple[str, ...]) -> Replies:
    if any(
        file == "-" or (os.path.exists(file) and not (os.path.isfile(file) or os.path.isdir(file)))
        for file in files
    ):
        raise click.UsageError("-2 reads its input twice, so it cannot read a pipe")
    replies = Replies(numbers_only=True)
    dissection = Dissection(*files, replies=replies)
    with suppress(DamagedCapture):  # the second pass meets it too
        for _ in dissection.of(with_progress(dissection.capture)):
            pass
    return replies


def _batches(dissection: Dissection, count: int | None) -> Iterator[Dissected]:
    # A bar would be torn by the lines around it.
    for dissected in dissection if sys.stdout.isatty() else dissection.of(with_progress(dissection.capture)):
        if count is not None and dissected.facts["ordinal"][-1] >= count:
            yield dissected.take(dissected.facts["ordinal"] <= count)
            return
        yield dissected
    if not dissection.records:
        from flyology_scapy.analysis.check.checking import no_traffic

        raise no_traffic(dissection.capture.names, dissection.capture.packets)


def _selection(text: str | None) -> tuple[Callable[[Dissected], Dissected], Iterable[Field]]:
    if text is None:
        return lambda dissected: dissected, ()
    from flyology_scapy.analysis.filters import DisplayFilter

    display_filter = DisplayFilter(text)
    return display_filter.apply, display_filter.fields


@click.command("dissect")
@click.argument("files", nargs=-1, metavar="FILE...")
@click.option("-r", "more_files", multiple=True, hidden=True, help="A file, as tshark names it.")
@click.option("-V", "tree", is_flag=True, help="Print each packet's detail tree.")
@click.option("-x", "hex_dumps", is_flag=True, help="Print the bytes of each frame or event.")
@click.option("-Y", "--display-filter", metavar="FILTER", help="Print only the packets that match.")
@click.option(
    "-T", "shape", type=click.Choice(["text", "json", "fields"]), default="text", help="Output shape."
)
@click.option("-e", "names", multiple=True, metavar="FIELD", help="A field for -T fields or json; repeat it.")
@click.option(
    "-E",
    "settings",
    multiple=True,
    metavar="OPTION=VALUE",
    help="For -T fields: header=y, separator=, quote=d|s, occurrence=f|l|a, aggregator=, bom=y.",
)
@click.option("-c", "count", type=click.IntRange(min=1), metavar="N", help="Stop after reading N packets.")
@click.option(
    "-2", "two_passes", is_flag=True, help="Read twice, so that requests have flyology.response_in."
)
@click.option(
    "--no-duplicate-keys", "merge", is_flag=True, help="For -T json: a packet's frames as one list."
)
@click.option("--follow", is_flag=True, help="Keep reading as the file grows, until Ctrl-C.")
def command(
    files: tuple[str, ...],
    more_files: tuple[str, ...],
    tree: bool,
    hex_dumps: bool,
    display_filter: str | None,
    shape: str,
    names: tuple[str, ...],
    settings: tuple[str, ...],
    count: int | None,
    two_passes: bool,
    merge: bool,
    follow: bool,
) -> int:
    """List or decode the packets of captures and strace logs, as tshark does.

    Findings do not change the exit status: use 'flyshark check' for a verdict.

    \b
    Examples:
      flyshark dissect upgrade.pcapng
      flyshark dissect upgrade.pcapng -V -Y 'flyology.kind == Failure_Message'
      flyshark dissect upgrade.pcapng -T fields -e frame.number -e flyology.kind -e flyology.phase
    """
    if (shape == "fields" and not names) or (shape == "text" and names):
        raise click.UsageError("-T fields needs -e, and -e needs -T fields or -T json")
    if two_passes and follow:
        raise click.UsageError("-2 needs the end of the capture, so it cannot go with --follow")
    files += more_files
    select, filtered = _selection(display_filter)
    shown = list(map(field_named, names or FIELDS))
    if not two_passes and FIELDS["flyology.response_in"] in (*filtered, *(shown if names else ())):
        click.echo("flyshark: flyology.response_in is empty without -2", err=True)
    table, as_json = FieldTable(names, FieldOptions.parse(settings)), JsonPackets(names, hex_dumps, merge)
    text = partial(detail_lines, tree=tree, hex_dumps=hex_dumps) if tree or hex_dumps else summary_lines
    lines: Callable[[Dissected], str] = (
        table.lines if shape == "fields" else as_json.lines if shape == "json" else text
    )
    replies = _first_pass(files) if two_passes else None
    dissection = Dissection(*files, fields=[*shown, *filtered], follow=follow, replies=replies)
    _write(table.opening if shape == "fields" else "")
    try:
        for dissected in filter(None, map(select, _batches(dissection, count))):
            for piece in in_pieces(dissected, _PACKETS_A_WRITE * (8 if shape == "fields" else 1)):
                _write(lines(piece))
    finally:
        _write(as_json.closing if shape == "json" else "")
    return 0
