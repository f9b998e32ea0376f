"""Hex as people paste it."""

import codecs
import re
from collections.abc import Iterator, Sequence
from io import BufferedIOBase, IncrementalNewlineDecoder
from string import hexdigits

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import HEADER_LENGTH, MAGIC

MAXIMUM_LINE_CHARACTERS = 1 << 20  # the longest frame, spelled "0x46, 0x4c", takes 12,576
LONGEST_GROUP_BYTES = 16  # what hex dumps put between spaces
_READ_BYTES = 1 << 16

# Each is replaced by as many spaces, so that an error can still name its column.
_COMMON_FILLERS = [(filler, " " * len(filler)) for filler in (":", ",", "0x", "0X", "\\x", '"', "'")]
_RARE_FILLER = re.compile(r"""[][{};\s\ufeff`\u2018\u2019\u201c\u201d]|^b(?=['"]\\x)""")
_ONE_DIGIT_BYTE = re.compile(r"\b0[xX]([0-9a-fA-F])\b")
# An offset of zero, then the magic as bytes or as little-endian words, on a line too short for a header.
_FIRST_ROW_OF_DUMP = re.compile(r"\s*(?:0x)?0{4,8}:?\s+(?:46 ?4[cC] ?59 ?55|4c46 5559).{0,80}$", re.MULTILINE)
_WHOLE_BYTES = re.compile(r"(?: |[0-9a-fA-F]{2})*+")


def _blanked(text: str) -> str:
    for filler, spaces in _COMMON_FILLERS:
        text = text.replace(filler, spaces)
    return text


def parse_hex(text: str) -> bytes:
    """Raises FlysharkError, naming the column, for anything but whole bytes and what usually parts them."""
    if _FIRST_ROW_OF_DUMP.match(text):
        raise FlysharkError(
            "column 1: looks like a hex dump; give only the bytes, with each frame on one line"
        )
    try:
        return bytes.fromhex(text)
    except ValueError:
        pass
    try:
        return bytes.fromhex(_blanked(text))
    except ValueError:
        plain = _blanked(_ONE_DIGIT_BYTE.sub(r" 0\1", _RARE_FILLER.sub(" ", text)))
    good = _WHOLE_BYTES.match(plain)
    at = good.end() if good else 0
    if at == len(plain):
        return bytes.fromhex(plain)
    if plain[at] in hexdigits:
        if not plain[at + 1 : at + 2].strip():
            raise FlysharkError(f"column {at + 1}: odd number of hex digits; a byte takes two")
        at += 1
    cause = "the text is not UTF-8" if plain[at] in "\0\ufffd" else f"{plain[at]!r} is not a hex digit"
    raise FlysharkError(f"column {at + 1}: {cause}")


def parse_each(texts: Sequence[str], place: str, first_number: int = 1) -> Iterator[list[bytes]]:
    """Yields one list, with all that comes before the first error, and then raises that error."""
    parsed = []
    try:
        for text in texts:
            parsed.append(parse_hex(text))
    except FlysharkError as error:
        yield parsed
        raise FlysharkError(f"{place} {first_number + len(parsed)}, {error}") from None
    yield parsed


def read_hex_lines(stream: BufferedIOBase, name: str) -> Iterator[list[bytes]]:
    """The bytes of each line, in batches of as many lines as have arrived."""
    decoder = IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("replace"), translate=True)
    number, unfinished, more = 1, "", True
    while more:
        chunk = stream.read1(_READ_BYTES)
        more = bool(chunk)
        *lines, unfinished = (unfinished + decoder.decode(chunk, final=not more)).split("\n")
        if len(lines[0] if lines else unfinished) > MAXIMUM_LINE_CHARACTERS:
            limit = f"{MAXIMUM_LINE_CHARACTERS:,} characters"
            raise FlysharkError(f"{name}, line {number}: longer than {limit}; give one frame a line")
        if unfinished and not more:
            lines.append(unfinished)
        yield from parse_each(lines, f"{name}, line", number)
        number += len(lines)


def is_one_split_frame(pieces: Sequence[bytes]) -> bool:
    """Whether these arguments are the groups of one frame, which was pasted without quotes."""
    if len(pieces) < 2 or not all(0 < len(piece) <= LONGEST_GROUP_BYTES for piece in pieces):
        return False
    if any(piece.startswith(MAGIC) for piece in pieces[1:]):
        return False
    joined = b"".join(pieces)
    return len(joined) >= HEADER_LENGTH or (len(pieces[0]) < len(MAGIC) and joined.startswith(MAGIC))
