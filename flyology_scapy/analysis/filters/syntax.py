"""The grammar of display filters. Whatever Wireshark has beyond it is a syntax error here."""

from functools import cache

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from flyology_scapy.errors import FlysharkError

MAXIMUM_LENGTH = 65_536  # characters
MAXIMUM_NESTING = 100

_GRAMMAR = r"""
?either: both (("or" | "||") both)*
?both: test (("and" | "&&") test)*
?test: ("not" | "!") test -> negation
     | "(" either ")"
     | WORD -> presence
     | [quantifier] WORD relation _value -> comparison
     | [quantifier] WORD "in" members -> membership
     | WORD "not" "in" members -> exclusion

!quantifier: "any" | "all"
!relation: "==" | "eq" | "any_eq" | "===" | "all_eq" | "!=" | "ne" | "all_ne" | "!==" | "~=" | "any_ne"
         | ">" | "gt" | ">=" | "ge" | "<" | "lt" | "<=" | "le" | "contains" | "matches" | "~"
members: "{" member ("," member)* "}"
member: _value (".." _value)?
_value: WORD | STRING | CHARACTER

STRING.2: /[rR]?"(?:[^"\\]|\\.)*"/s
CHARACTER: /'(?:[^'\\]|\\.)*'/s
WORD: /[-+]?[A-Za-z0-9_:][A-Za-z0-9_:-]*(?:\.[A-Za-z0-9_][A-Za-z0-9_:-]*)*/
%ignore /[ \t\r\n]+/
"""

_HINTS = {
    "=": "to compare, write ==",
    '"': "this string has no closing quote",
    "[": "slices are not supported",
    "#": "layer operators are not supported",
    "$": "macros and field references are not supported",
    "&": "bitwise operators are not supported; for 'and', write &&",
    "(": "functions are not supported",
    **dict.fromkeys("+-*/%", "arithmetic is not supported"),
}


class FilterError(FlysharkError):
    """`column` counts the filter's characters from 1."""

    def __init__(self, column: int, cause: str) -> None:
        super().__init__(f"filter, column {column}: {cause}")
        self.column, self.cause = column, cause


def error_at(token: Token, cause: str) -> FilterError:
    return FilterError((token.start_pos or 0) + 1, cause)


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="either", parser="lalr", lexer="basic")


def parse(text: str) -> Tree[Token]:
    if len(text) > MAXIMUM_LENGTH:
        raise FilterError(MAXIMUM_LENGTH + 1, f"a filter has at most {MAXIMUM_LENGTH:,} characters")
    try:
        return _parser().parse(text)
    except UnexpectedCharacters as error:
        raise FilterError((error.pos_in_stream or 0) + 1, _unexpected(error.char)) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise FilterError(len(text.rstrip()) + 1, "the filter ends too early") from None
        hint = "; separate the members of a set with commas" if "COMMA" in error.expected else ""
        raise error_at(error.token, _unexpected(error.token) + hint) from None


def _unexpected(text: str) -> str:
    return f"'{text[:40]}' is unexpected here" + (f": {_HINTS[text]}" if text in _HINTS else "")
