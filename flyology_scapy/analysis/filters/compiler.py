"""Turn a filter into array code. A test is about a packet, which may hold a field several times or never."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from lark import Token, Tree
from numpy.typing import NDArray

from flyology_scapy.analysis.dissection.dissected import Dissected
from flyology_scapy.analysis.dissection.fields import Field, Type, field_named, find_field
from flyology_scapy.analysis.dissection.frames import Column
from flyology_scapy.analysis.filters.literals import pattern_of, value_of
from flyology_scapy.analysis.filters.syntax import MAXIMUM_NESTING, error_at, parse
from flyology_scapy.capture.batch import Ints, Mask, spans
from flyology_scapy.errors import FlysharkError


class _Relation(NamedTuple):
    holds: Callable[[Any, Any], Any]
    for_all: bool = False  # of a packet's values, unless the filter says `any` or `all`


_SPELLINGS = {
    "== eq any_eq": _Relation(operator.eq),
    "=== all_eq": _Relation(operator.eq, for_all=True),
    "!= ne all_ne": _Relation(operator.ne, for_all=True),
    "!== ~= any_ne": _Relation(operator.ne),
    "> gt": _Relation(operator.gt),
    ">= ge": _Relation(operator.ge),
    "< lt": _Relation(operator.lt),
    "<= le": _Relation(operator.le),
}
_RELATIONS = {word: relation for words, relation in _SPELLINGS.items() for word in words.split()}
_INTEGERS = (Type.unsigned, Type.packet)
_SIDES: tuple[Literal["left"], Literal["right"]] = ("left", "right")
_SEARCHABLE = (Type.text, Type.bytes, Type.protocol)


class _Packets:
    """A batch under test. Each column is extracted once."""

    def __init__(self, dissected: Dissected) -> None:
        self.dissected = dissected
        self.column: Callable[[Field], Column] = cache(dissected.column)

    def having(self, rows: Ints) -> Mask:
        found = np.zeros(len(self.dissected.packet_starts), np.bool_)
        found[self.dissected.packet_of[rows]] = True
        return found

    def where(self, rows: Ints, passed: Mask, for_all: bool) -> Mask:
        """A packet without the field passes no test."""
        some = self.having(rows[passed])
        return some & ~self.having(rows[~passed]) if for_all else some


_Test = Callable[[_Packets], Mask]


class DisplayFilter:
    """Raises FilterError. An empty filter selects everything."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: set[Field] = set()  # that it reads
        self._test = self._compile(parse(text), 0) if text.strip() else None

    def mask(self, dissected: Dissected) -> Mask:
        """For each row, whether its packet is selected."""
        if self._test is None:
            return np.ones(len(dissected), np.bool_)
        return self._test(_Packets(dissected))[dissected.packet_of]

    def apply(self, dissected: Dissected) -> Dissected:
        return dissected.take(self.mask(dissected))

    def _compile(self, node: Tree[Token], depth: int) -> _Test:
        if depth > MAXIMUM_NESTING:
            while isinstance(first := next(filter(None, node.children)), Tree):
                node = first
            raise error_at(first, f"a filter nests at most {MAXIMUM_NESTING} deep")
        parts: list[Any] = node.children
        match node.data:
            case "either" | "both":
                tests = [self._compile(part, depth + 1) for part in parts]
                return _joined(operator.or_ if node.data == "either" else operator.and_, tests)
            case "negation":
                return _negated(self._compile(parts[0], depth + 1))
            case "presence":
                field = self._field(parts[0])
                return lambda packets: packets.having(packets.dissected.rows_with(field))
            case "exclusion":
                return _negated(self._membership(parts[0], parts[1], for_all=False))
        quantifier, name, *rest = parts
        for_all = None if quantifier is None else quantifier.children[0] == "all"
        if node.data == "membership":
            return self._membership(name, rest[0], bool(for_all))
        return self._comparison(self._field(name), rest[0].children[0], rest[1], for_all)

    def _field(self, name: Token) -> Field:
        try:
            field = field_named(name)
        except FlysharkError as error:
            raise error_at(name, str(error)) from None
        self.fields.add(field)
        return field

    def _comparison(self, field: Field, word: Token, value: Token, for_all: bool | None) -> _Test:
        if word not in _RELATIONS:
            return _of_values(field, _search(field, word, value), bool(for_all))
        holds, by_default = _RELATIONS[word]
        for_all = by_default if for_all is None else for_all
        if find_field(value):
            return _between_fields(field, self._field(value), value, holds, for_all)
        constant = _constant(value, field)
        return _of_values(field, lambda values: holds(values, constant), for_all)

    def _membership(self, name: Token, members: Any, for_all: bool) -> _Test:
        """To Wireshark 4.0 a set is a test for each member, so `all` wants one member to fit all values."""
        field = self._field(name)

        def within(low: Any, high: Any) -> _Test:
            return _of_values(field, lambda values: (values >= low) & (values <= high), for_all)

        bounds = [[_constant(end, field) for end in member.children] for member in members.children]
        return _joined(operator.or_, [within(ends[0], ends[-1]) for ends in bounds])


def _joined(join: Callable[[Mask, Mask], Mask], tests: list[_Test]) -> _Test:
    return lambda packets: reduce(join, (test(packets) for test in tests))


def _negated(test: _Test) -> _Test:
    return lambda packets: ~test(packets)


def _ordered(field: Field, value: Any) -> Any:
    """Wireshark orders bytes by their number first."""
    return (len(value), value) if field.type is Type.bytes else value


def _constant(token: Token, field: Field) -> Any:
    if field.type is Type.protocol:
        raise error_at(
            token, f"{field.name} is a protocol: test it with contains or matches, or name a field"
        )
    if find_field(token):
        raise error_at(token, "a field is not supported here")
    return _ordered(field, value_of(token, field))


def _search(field: Field, word: Token, value: Token) -> Callable[[Any], Any]:
    if field.type not in _SEARCHABLE:
        raise error_at(word, f"{word} needs text or bytes, and {field.name} is neither")
    if find_field(value):
        raise error_at(value, "a field is not supported here; put text in double quotes")
    wanted = value_of(value, field) if word == "contains" else None
    test: Callable[[bytes], Any] = (
        pattern_of(value).search if wanted is None else lambda data: wanted and wanted in data
    )
    return (lambda sized: test(sized[1])) if field.type is Type.bytes else test


def _of_values(field: Field, test: Callable[[Any], Any], for_all: bool) -> _Test:
    """`test` takes a whole array of integers, or one value of another type."""

    def of_one(value: str | bytes) -> bool:
        return bool(test(_ordered(field, value.encode() if isinstance(value, str) else value)))

    def run(packets: _Packets) -> Mask:
        rows, values = packets.column(field)
        if values.dtype == object:
            return packets.where(
                rows, np.fromiter(map(cache(of_one), values), np.bool_, len(values)), for_all
            )
        return packets.where(rows, test(values), for_all)

    return run


def _between_fields(
    left: Field,
    right: Field,
    place: Token,
    holds: Callable[[NDArray[Any], NDArray[Any]], Mask],
    for_all: bool,
) -> _Test:
    if not ({left.type, right.type} <= set(_INTEGERS) or left.type is right.type is Type.seconds):
        raise error_at(place, "two fields can be compared only if both are integers, or both are times")

    def run(packets: _Packets) -> Mask:
        ours, theirs, packet_of = packets.column(left), packets.column(right), packets.dissected.packet_of
        # Every value on the left meets every value on the right in its packet.
        firsts, ends = (packet_of[theirs.rows].searchsorted(packet_of[ours.rows], side) for side in _SIDES)
        counts = ends - firsts
        passed = holds(np.repeat(ours.values, counts), theirs.values[spans(firsts, counts)])
        return packets.where(np.repeat(ours.rows, counts), passed, for_all)

    return run
