"""Read a filter's literal as a value of the field that it is compared with."""

import re
import warnings
from difflib import get_close_matches

from lark import Token

from flyology_scapy.analysis.dissection.fields import Field, Type
from flyology_scapy.analysis.filters.syntax import error_at
from flyology_scapy.capture.pcap.packets import NANOSECONDS

_INTEGER = re.compile(
    r"\+?(?:0[xX](?P<x>[0-9a-fA-F]+)|0[bB](?P<b>[01]+)|(?P<o>0[0-7]*)|(?P<d>[1-9][0-9]{0,30}))"
)
_BASES = {"x": 16, "b": 2, "o": 8, "d": 10}
_SECONDS = re.compile(r"(-?)([0-9]{1,10})(?:\.([0-9]{1,9}))?")
_BYTES = re.compile(
    r"0[xX][0-9a-fA-F]{2}|(?:[0-9a-fA-F]{2})+|[0-9a-fA-F]{2}([:.-])[0-9a-fA-F]{2}(?:\1[0-9a-fA-F]{2})*"
)
_BARE_TEXT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*")
_ESCAPE = re.compile(
    rb"\\(?:x([0-9a-fA-F]{1,2})|([0-7]{1,3})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL
)
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\'\"", b"\a\b\f\n\r\t\v\\'\"", strict=True))
# Python's `re` accepts these, and reads them otherwise than Wireshark's PCRE2.
_READ_OTHERWISE = re.compile(rb"\[[:.=][^\]]*[:.=]\]|\\[vZ]|\{,|\(\?[a-zA-Z]*[aLx]")


def value_of(token: Token, field: Field) -> int | bytes:
    """Times are nanoseconds, and text is UTF-8."""
    if field.type in (Type.unsigned, Type.packet):
        return _unsigned(token, field)
    if field.type is Type.seconds:
        return _nanoseconds(token)
    if field.type is Type.date:
        raise error_at(token, "dates are not supported; compare frame.time_epoch")
    if token.type == "STRING":
        return _unquoted(token)
    if field.type is Type.text:
        if not _BARE_TEXT.fullmatch(token):
            raise error_at(token, "put this text in double quotes")
        return token.encode()
    if not _BYTES.fullmatch(token):
        raise error_at(token, f'{field.name} holds bytes: write them as 46:4c:59, or as "text"')
    return bytes.fromhex(re.sub(r"0[xX]|[:.-]", "", token))


def pattern_of(token: Token) -> re.Pattern[bytes]:
    """As in Wireshark 4.0, it matches bytes, and ignores the case of ASCII letters."""
    if token.type != "STRING":
        raise error_at(token, "matches needs a pattern in double quotes")
    source = _unquoted(token)
    if found := _READ_OTHERWISE.search(source.replace(b"\\\\", b"__")):
        raise error_at(token, f"{found[0].decode(errors='replace')} is not supported in a pattern")
    try:
        with warnings.catch_warnings(action="ignore"):  # of what a later Python may read otherwise
            return re.compile(source, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise error_at(token, f"this pattern is wrong or not supported: {error}") from None


def _unsigned(token: Token, field: Field) -> int:
    if token.type == "CHARACTER":
        if len(character := _unquoted(token)) != 1:
            raise error_at(token, "single quotes hold one character; put a name in double quotes")
        return character[0]
    if (number := _INTEGER.fullmatch(token)) and (base := number.lastgroup):
        if (value := int(number[base], _BASES[base])) >> 8 * field.size:
            raise error_at(token, f"{field.name} is at most {256**field.size - 1}")
        return value
    if field.names is None:
        raise error_at(token, f"{field.name} needs an unsigned integer, not {token[:40]}")
    name = (_unquoted(token).decode(errors="replace") if token.type == "STRING" else str(token)).lower()
    members = {member.name.lower(): member for member in field.names}
    if name in members:
        return int(members[name])
    nearest = [each for each in members if each.startswith(name)] or get_close_matches(name, members, 1)
    hint = f"did you mean {members[nearest[0]].name}?" if nearest else "'flyshark fields' lists its values"
    raise error_at(token, f"{token[:40]} is not a value of {field.name}; {hint}")


def _nanoseconds(token: Token) -> int:
    if not (parts := _SECONDS.fullmatch(token)):
        raise error_at(token, f"{token[:40]} is not a time in seconds, such as 0.25")
    sign, whole, fraction = parts.groups("")
    return (int(whole) * NANOSECONDS + int(fraction.ljust(9, "0"))) * (-1 if sign else 1)


def _unquoted(token: Token) -> bytes:
    text = token.encode("utf-8", "surrogateescape")
    if text[:1] in b"rR":
        return re.sub(rb'(\\\\)|\\(")', rb"\1\2", text[2:-1])

    def unescaped(escape: re.Match[bytes]) -> bytes:
        hexadecimal, octal, short, long, other = escape.groups()
        try:
            if short or long:
                return chr(int(short or long, 16)).encode()
            return bytes(
                [_SIMPLE_ESCAPES[other[0]] if other else int(hexadecimal or octal, 8 if octal else 16)]
            )
        except (KeyError, ValueError, OverflowError):
            shown = escape[0].decode(errors="replace")
            raise error_at(
                token, f'{shown} is not an escape; double the backslash, or write r"..."'
            ) from None

    return _ESCAPE.sub(unescaped, text[1:-1])
