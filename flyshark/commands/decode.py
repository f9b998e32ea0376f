"""flyshark decode"""

import sys
from collections.abc import Iterator
from io import BufferedIOBase
from typing import cast

import click

from flyology_scapy.analysis.classify import classify
from flyology_scapy.analysis.hex_input import is_one_split_frame, parse_each, read_hex_lines
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.wire import MAXIMUM_FRAME, Status
from flyshark.views.classification import json_line, text_line


def _from_arguments(arguments: tuple[str, ...]) -> Iterator[list[bytes]]:
    for pieces in parse_each(arguments, "argument"):
        if not is_one_split_frame(pieces):
            yield pieces
        elif len(pieces) == len(arguments):  # otherwise an error follows, and half a frame is no result
            click.echo(f"flyshark: took the {len(pieces)} short arguments as one frame", err=True)
            yield [b"".join(pieces)]


def _from_stdin() -> Iterator[list[bytes]]:
    if sys.stdin is None:
        raise FlysharkError("stdin is closed; give the frames as arguments")
    if sys.stdin.isatty():
        click.echo("Paste hex, one frame a line. End with Ctrl-D.", err=True)
    first_lines: list[bytes] = []
    for lines in read_hex_lines(cast(BufferedIOBase, sys.stdin.buffer), "stdin"):
        first_lines += (line[:MAXIMUM_FRAME] for line in lines[: MAXIMUM_FRAME - len(first_lines)])
        yield lines
    if not first_lines:
        raise FlysharkError("stdin: is empty")
    if sum(map(bool, first_lines)) > 1 and decode(b"".join(first_lines))[0] is Status.Decoded:
        click.echo("flyshark: together these lines are one frame; give it on one line", err=True)


@click.command("decode")
@click.argument("frames", nargs=-1, metavar="[HEX]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def command(frames: tuple[str, ...], as_json: bool) -> int:
    """Classify frames given as hex, as Flyology's own decoder would.

    Each argument is one frame; with none, each line of stdin is. Spaces, colons, commas, quotes, brackets,
    0x and \\x are ignored. Exit status 1 means that a frame or its payload is invalid.

    \b
    Examples:
      flyshark decode "464c5955 0001 01 00 0000000000000011 0000000000000005
        0000000000000009 0000000000000001 0000 000000000000"
      flyshark decode --json < frames.txt
    """
    line_of = json_line if as_json else text_line
    all_valid = True
    for batch in _from_arguments(frames) if frames else _from_stdin():
        results = list(map(classify, batch))
        all_valid = all_valid and all(result.is_valid for result in results)
        sys.stdout.write("".join(map(line_of, results)))
        sys.stdout.flush()
    return 0 if all_valid else 1
