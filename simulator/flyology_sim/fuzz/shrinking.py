"""Cut a failing case down to the moves and values that the fault needs."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import fields, replace

from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import HEADER, Kind
from flyology_sim.fuzz.moves import Case, End, Hand, Move, Say
from flyology_sim.fuzz.mutators import VALUES
from flyology_sim.fuzz.paths import STAGES, path_to

UNEXPECTED = Say(Kind.Activate)  # stands for any kind that is out of place
_PLAIN = {field.name: field.default for field in fields(Say)[2:]}


class Shrinker:
    """`plain` has the authority and provision that need no mention."""

    def __init__(self, case: Case, plain: Case, still_fails: Callable[[Case], bool]) -> None:
        self._case, self._plain, self._still_fails = case, plain, still_fails

    def run(self) -> None:
        self._take(replace(self._plain, moves=self._case.moves))
        before = None
        while before != self._case:
            before = self._case
            for name, value in _PLAIN.items():
                self._take_moves(*(_with(move, name, value) for move in self._case.moves))
            self._drop_moves()
            self._move_earlier()
            self._plain_values("authority", Authority._fields)
            self._plain_values("provision", Provision._fields)
            for index in range(len(self._case.moves)):
                self._plain_move(index)

    def _take(self, case: Case) -> bool:
        if case != self._case and not self._still_fails(case):
            return False
        self._case = case
        return True

    def _take_moves(self, *moves: Move) -> bool:
        return self._take(replace(self._case, moves=moves))

    def _least(self, values: Sequence[Any], build: Callable[[Any], Case]) -> None:
        """Most faults begin at some value, so halving finds it."""
        if values and not self._take(build(values[0])) and self._take(build(values[-1])):
            bisect_left(values, True, 1, len(values) - 1, key=lambda value: self._take(build(value)))

    def _drop_moves(self) -> None:
        width = len(self._case.moves)
        while width := width // 2:
            end = len(self._case.moves)
            while end > 0:
                moves = self._case.moves
                self._take_moves(*moves[: max(0, end - width)], *moves[end:])
                end -= width

    def _move_earlier(self) -> None:
        """A fault of the decoder shows in every state, and is reported in the first."""
        moves = self._case.moves
        depth = next((n for n, stage in enumerate(STAGES) if moves[n : n + 1] != (stage.move,)), len(STAGES))
        rest = moves[depth:]
        for stage in range(depth if rest else 0):
            if any(self._take_moves(*path_to(stage), *moved) for moved in _moved(rest, stage)):
                break
        moves = self._case.moves
        if moves and isinstance(last := moves[-1], Say) and last == Say(last.kind):
            self._take_moves(*moves[:-1], UNEXPECTED)

    def _plain_values(self, part: str, names: Sequence[str]) -> None:
        def build(name: str, value: object) -> Case:
            return replace(self._case, **{part: getattr(self._case, part)._replace(**{name: value})})

        for name in names:
            value = getattr(getattr(self._case, part), name)
            if not self._take(build(name, getattr(getattr(self._plain, part), name))) and type(value) is int:
                self._least([less for less in VALUES if less < value], partial(build, name))

    def _plain_move(self, index: int) -> None:
        def build(name: str, value: object) -> Case:
            moves = list(self._case.moves)
            moves[index] = _with(moves[index], name, value)
            return replace(self._case, moves=tuple(moves))

        if isinstance(self._case.moves[index], Hand):
            self._take(build("marker", Hand().marker))
        for name, value in _PLAIN.items():
            self._take(build(name, value))
        if isinstance(move := self._case.moves[index], Say):
            self._least(range(2, move.times), partial(build, "times"))
            self._least(range(1, move.size or 0), partial(build, "size"))
            self._least(range(1, move.keep or 0), partial(build, "keep"))
            any(self._take(build("cuts", (cut,))) for cut in move.cuts[: 48 * (len(move.cuts) > 1)])


def _with(move: Move, name: str, value: object) -> Move:
    return replace(move, **{name: value}) if hasattr(move, name) else move


def _moved(rest: Sequence[Move], stage: int) -> Iterator[Sequence[Move]]:
    first, due = rest[0], STAGES[stage].due
    if isinstance(first, Say) and due and first != Say(first.kind):
        if not first.flaw or first.flaw.field in HEADER.by_name:
            yield replace(first, kind=due), *(move for move in rest[1:] if isinstance(move, End))
    elif due or not isinstance(first, Say):
        yield rest
