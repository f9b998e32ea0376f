"""A coordinator as a target. Its stand-in image misreplies once; the wire and its exit judge it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.rules import (
    AUTHORITY_MISMATCH,
    SEQUENCE_GAP,
    SEQUENCE_REPEAT,
    Scope,
    Severity,
)
from flyology_scapy.capture.events import Descriptor, Exit
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.conversation import START, Position, State, step
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import HEADER, MAXIMUM_PAYLOAD, PAYLOADS, Kind, Sender, Status
from flyology_scapy.text import shown
from flyology_sim.conform.oracle import Judgement, Verdict, summary
from flyology_sim.fuzz import mutators
from flyology_sim.fuzz.moves import End, Flaw, Misreply, Rest, Say
from flyology_sim.fuzz.mutators import CUTS, FILLS, SIZES, Moves
from flyology_sim.fuzz.paths import stimuli_of
from flyology_sim.fuzz.stand_ins import StandIns
from flyology_sim.fuzz.trials import Cell, Steering, Trial, patience_for, side_by_side
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix import records_of
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_process import PosixProcess, cannot_run
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.kernel.core import NS_PER_S

PLACEHOLDER = "{}"
MOST_FUZZED_IMAGES = 3
_LOOK_S = 0.02
_RECOVERY = "ready-raises"
_SITUATIONS = (
    "prepare-raises", "promoted-raises", "request-stop-raises", "server-raises-draining", "ready-once",
    "killed-in-prepare", "killed-in-ready", "killed-in-promoted", "killed-in-request-stop",
)  # fmt: skip
# What a coordinator sends only if it took the reply before.
_PROGRESS = (Kind.Provision, Kind.Start_Canary_Message, Kind.Promote_Message)
_ALWAYS_WRONG = (AUTHORITY_MISMATCH, SEQUENCE_GAP, SEQUENCE_REPEAT)
_FAILURE: Moves = (Say(Kind.Failure_Message, size=20, fill=b"the stand-in gave up"),)
_TRACEBACK = b"Traceback (most recent call last)"


class Ran(NamedTuple):
    """`exit` is None if it hung."""

    stand_ins: StandIns
    exit: Exit | None
    stderr: bytes
    slowest_s: float


class Point(NamedTuple):
    """A reply that the coordinator waits for. `fails` says that a Failure_Message here shows in its exit."""

    place: Misreply
    state: State
    kind: Kind
    earlier: Kind | None
    fails: bool = False


class CoordinatorTarget(NamedTuple):
    """`unwinds` is set for a command that reports any failed upgrade with a Python traceback."""

    argv: list[str]
    points: tuple[Point, ...] = ()
    unwinds: bool = False
    patience_s: float = 0.0

    @property
    def remark(self) -> str:
        silent = not any(point.fails for point in self.points)
        return (
            "its exit status does not tell a failed upgrade from a good one, so only the wire is judged"
            * silent
        )

    def cells(self) -> frozenset[Cell]:
        return _cells(self.points)

    def _point(self, case: Misreply) -> Point | None:
        place = replace(case, moves=())
        return next((point for point in self.points if point.place == place), None)

    def _cells_of(self, case: Misreply) -> list[Cell]:
        if (point := self._point(case)) is None:
            return [(State.Spawned.name, case.situation or "healthy")]
        return [(point.state.name, name) for move in case.moves for name in stimuli_of(move)]

    def plan(self, seed: int, numbers: range, steering: Steering, random: Random) -> Iterator[Misreply]:
        cases = _systematic(self.points, seed)
        for number in numbers:
            if number < len(cases) or not self.points:
                yield cases[number % len(cases)]
                continue
            point = min(random.choices(self.points, k=2), key=lambda p: steering.tried.get(p.state.name, 0))
            yield replace(point.place, moves=mutators.random_misreply(point.kind, random))

    def learn(self, case: Misreply, trial: Trial, steering: Steering) -> None:
        for state, _, _ in trial.responses[:1]:
            steering.tried[state] = steering.tried.get(state, 0) + 1

    async def play(self, case: Misreply, clock: RealClock, patience_s: float) -> Trial:
        point = self._point(case)
        healthy = case.situation is None and (point is None or _is_legal(case.moves, point.kind))
        ran = await _run(self.argv, case, clock, patience_s, healthy)
        verdict = Verdict(*self._judge(case, point, healthy, ran))
        reached = point is None or ran.stand_ins.departed is not None
        cells = self._cells_of(case) if reached else []
        traits = {_cause(name, point) for _, name in cells} - {""}
        # What it sends wrongly is the same fault whatever the stand-in did.
        detail = verdict.message.partition(":")[0] if verdict.judgement is Judgement.WRONG_REPLY else ""
        symptom = f"{verdict.judgement}/{detail}"
        return Trial(
            verdict,
            tuple((*cell, verdict.judgement.value) for cell in cells),
            symptom=f"{symptom}/{min(traits, default='')}",
            family=symptom,
            traits=frozenset([detail] if detail else traits),
            slowest_s=ran.slowest_s,
            timed_out=ran.exit is None,
            journal=ran.stand_ins.journal,
            stderr=ran.stderr,
        )

    def _judge(self, case: Misreply, point: Point | None, healthy: bool, ran: Ran) -> tuple[Judgement, str]:
        how, departed = ran.exit, ran.stand_ins.departed
        what = ", then ".join(map(str, case.moves)) if departed is not None else "an image that does no wrong"
        what += f" in place of {point.kind.name}" if point and departed is not None and not healthy else ""
        if complaint := ran.stand_ins.complaint or _wire_fault(
            ran.stand_ins.journal, None if healthy else departed
        ):
            return Judgement.WRONG_REPLY, complaint
        if how and (how.signal or how.code > 128 or (_TRACEBACK in ran.stderr and not self.unwinds)):
            return Judgement.CRASH, f"crashed ({summary([], how)}) on {what}"
        invalid = point and departed is not None and not _is_legal(case.moves, point.kind)
        outlived = point and case.moves[:1] == (Say(point.kind),)  # the reply was right, and then it died
        if invalid and not outlived and (sent := _progress(ran.stand_ins.journal, case.image, departed or 0)):
            return Judgement.ACCEPTED_INVALID, f"went on with {sent} after {what}"
        if how is None:
            return Judgement.HANG, f"neither went on nor exited after {what}"
        if healthy and how.code:
            if any(isinstance(move, Say) and move.is_stray for move in case.moves):
                return Judgement.STRICTER, "refused a stray payload, which the real coordinator lets pass"
            judgement = Judgement.WRONG_EXIT if departed is None else Judgement.REFUSED_VALID
            return judgement, f"exited with {how.code} after {what}"
        shows = point and point.fails and (not outlived or point.kind is Kind.Drained_Message)
        if invalid and shows and not how.code:
            lied = (
                isinstance(case.moves[0], Say)
                and case.moves[0].kind is not Kind.Failure_Message
                and not outlived
            )
            judgement = Judgement.ACCEPTED_INVALID if lied else Judgement.WRONG_EXIT
            return judgement, f"exited with 0, as after a good upgrade, after {what}"
        return Judgement.CONFORMS, ""

    def shrink(self, case: Misreply, still_fails: Callable[[Misreply], bool]) -> None:
        point = self._point(case)
        if point is None or still_fails(Misreply()):
            return
        for earlier in self.points[: self.points.index(point)]:
            if (moved := _moved(case.moves, point, earlier)) and still_fails(
                replace(earlier.place, moves=moved)
            ):
                case, point = replace(earlier.place, moves=moved), earlier
                break
        if len(case.moves) > 1 and isinstance(case.moves[-1], Say):
            still_fails(replace(case, moves=case.moves[:1]))

    def describe(self, case: Misreply) -> list[str]:
        lines = [f"image {case.image} has the fault {case.situation}"] if case.situation else []
        if point := self._point(case):
            lines += [f"image {case.image} owes {point.kind.name} (reply {case.at})", *map(str, case.moves)]
        return lines or ["every image is faithful"]

    def exact(self, case: Misreply) -> Misreply:
        return case


def probe_coordinator(argv: list[str], patience_s: float) -> CoordinatorTarget:
    """See which replies the command waits for, and how it ends when an image fails at each."""

    def run_all(cases: list[Misreply]) -> list[Ran]:
        found = side_by_side(
            lambda case, clock: _run(argv, case, clock, patience_s, case == Misreply()), cases
        )
        return [found[index] for index in range(len(cases))]

    recovery = Misreply(1, situation=_RECOVERY)
    healthy, recovered = run_all([Misreply(), recovery])
    if not (healthy.stand_ins.images or healthy.stand_ins.complaint):
        said = "".join(f': "{shown(line[:200])}"' for line in healthy.stderr.strip().splitlines()[-1:])
        raise FlysharkError(
            f"{argv[0]}: never started the stand-in image ({summary([], healthy.exit)}){said}"
        )
    points = list(_points(healthy.stand_ins.journal, None))
    controls = run_all([replace(point.place, moves=_FAILURE) for point in points])
    reports = [healthy.exit == Exit(0) and bool(ran.exit and ran.exit.code) for ran in controls]
    for index, point in enumerate(points):
        # A command that reports one failure of its first upgrade owes it for any other.
        first = point.place.image == 1 and point.state <= State.Promoting
        points[index] = point._replace(fails=reports[index] or (first and reports[0]))
    known = {point.state for point in points}
    points += (
        p
        for p in _points(recovered.stand_ins.journal, _RECOVERY)
        if p.state not in known and p.place.image == 1
    )
    unwinds = bool(controls) and _TRACEBACK in controls[0].stderr
    return CoordinatorTarget(argv, tuple(points), unwinds, patience_for(healthy.slowest_s))


async def _run(argv: list[str], case: Misreply, clock: RealClock, patience_s: float, healthy: bool) -> Ran:
    """A coordinator may rightly wait long for a faulty image, so at the first silence that image exits."""
    kernel = clock.kernel
    with ExitStack() as owned:
        with interrupts.held():
            stand_ins = StandIns(clock, case, owned)
            words = argv if any(PLACEHOLDER in word for word in argv[1:]) else [*argv, PLACEHOLDER]
            command = [argv[0], *(word.replace(PLACEHOLDER, str(stand_ins.path)) for word in words[1:])]
            try:
                process = PosixProcess(clock, Journal(kernel), 0, command)
            except OSError as error:
                raise cannot_run(argv[0], error) from error
            owned.callback(process.release)
        clock.tick()
        entries, patience_ns, chances = stand_ins.journal.entries, round(patience_s * NS_PER_S), 2 - healthy
        heard, since_ns, starved_ns, slowest_ns = 0, kernel.now_ns, 0, 0
        while chances and process.poll() is None:
            process.watch()
            await kernel.park(kernel.deadline(_LOOK_S))
            silent_ns = kernel.now_ns - since_ns
            if len(entries) > heard or process.poll():
                slowest_ns = max(slowest_ns, silent_ns)
            elif silent_ns < patience_ns or silent_ns < process.stretched_ns(patience_ns, starved_ns):
                continue
            elif chances := chances - 1:
                for image in stand_ins.images:
                    image.end(1)
            heard, since_ns, starved_ns = len(entries), kernel.now_ns, process.starved_ns()
        stand_ins.catch_up()
        return Ran(stand_ins, process.poll(), process.stderr, slowest_ns / NS_PER_S)


def _points(journal: Journal, situation: str | None) -> Iterator[Point]:
    positions: dict[int, Position | None] = {}
    replies: dict[int, list[Kind]] = {}
    for _, image, sender, item in journal.framed():
        position = positions.get(image, START)
        if not isinstance(item, bytes) or image > MOST_FUZZED_IMAGES or position is None:
            continue
        status, frame = decode(item)
        moved = step(position, sender, frame.kind) if status is Status.Decoded else None
        positions[image] = moved[0] if moved else None
        if sender is Sender.Agent:
            said = replies.setdefault(image, [])
            place = Misreply(image, len(said) + 1, situation=situation)
            yield Point(place, position.state, frame.kind, said[-1] if said else None)
            said.append(frame.kind)


def _cause(stimulus: str, point: Point | None) -> str:
    """Stimuli that one missing test would let through count as one."""
    if point is None or stimulus == point.kind.name:
        return "" if point or stimulus == "healthy" else stimulus
    if stimulus.startswith(("end of", "unfinished")):
        return "end"
    if stimulus.startswith("bad ") and stimulus.removeprefix("bad ") not in HEADER.by_name:
        return f"bad payload of {point.kind.name}"
    return "wrong kind" if stimulus in Kind.__members__ and stimulus != "Failure_Message" else stimulus


def _is_legal(moves: Moves, kind: Kind) -> bool:
    sent = [move for move in moves if not isinstance(move, Rest)]
    return len(sent) == 1 and isinstance(sent[0], Say) and sent[0].kind is kind and not sent[0].defect


def _wire_fault(journal: Journal, departed: int | None) -> str:
    """The first rule that the coordinator broke. Once it has been lied to, order is not held against it."""
    records = list(records_of(journal))
    for finding in check_records(records).findings:
        record, rule = records[finding.place.packet - 1], finding.rule
        before = departed is None or record.time_ns < journal.entries[departed - 1][0]
        counts = before or rule.scope is Scope.frame or rule in _ALWAYS_WRONG
        if rule.severity is Severity.error and record.sender is Sender.Coordinator and counts:
            return f"broke {rule.id}: {finding.message}"
    return ""


def _progress(journal: Journal, image: int, departed: int) -> str:
    for _, number, sender, item in journal.entries[departed:]:
        if number == image and sender is Sender.Coordinator:
            if isinstance(item, Descriptor):
                return "the listener"
            for data in StreamDecoder().feed(item) if isinstance(item, bytes) else ():
                if (kind := decode(data)[1].kind) in _PROGRESS:
                    return kind.name
    return ""


def _moved(moves: Moves, point: Point, to: Point) -> Moves:
    """The same misreply at another point, or nothing if it has no meaning there."""
    frames = [move for move in moves if isinstance(move, Say)]
    typed = any(frame.flaw and frame.flaw.field not in HEADER.by_name for frame in frames)
    if to.kind is not point.kind and (typed or any(frame.kind is to.kind for frame in frames)):
        return ()
    return tuple(
        replace(m, kind=to.kind) if isinstance(m, Say) and m.kind is point.kind else m for m in moves
    )


def _misreplies(point: Point) -> Iterator[tuple[str, Moves]]:
    """Each with its class, so that every class is tried at every point before any is tried again."""
    right, failure = Say(point.kind), Kind.Failure_Message
    yield "failure", _FAILURE
    for lane in ("control", "both"):
        yield lane, (End(lane),)
        yield "after", (right, End(lane))
    yield "late", (Rest(0.05), right)
    if point.earlier:
        yield "repeat", (Say(point.earlier, Flaw("sequence", -1, "add")), right)
    for kind in Kind:
        crossing = kind is Kind.Ready_Message and point.kind is Kind.Admission_Revoked_Message
        if kind is not point.kind and not crossing:
            yield "kind", (Say(kind),)
            yield "extra", (Say(kind), right)
    for moves in (
        *mutators.bad_frames(point.kind),
        *(mutators.bad_payloads(point.kind) if point.kind in PAYLOADS else ()),
    ):
        yield stimuli_of(moves[0])[0], moves
    yield from (("split", (replace(right, cuts=(cut,)),)) for cut in CUTS[::3])
    for size, fill in zip((0, 1, 200, 256, 257, MAXIMUM_PAYLOAD), FILLS, strict=True):
        yield "text", (Say(failure, size=size, fill=fill),)
    if point.kind not in PAYLOADS:
        yield from (("stray", (replace(right, size=size),)) for size in SIZES[::-6])


@lru_cache(maxsize=1)
def _cells(points: tuple[Point, ...]) -> frozenset[Cell]:
    target = CoordinatorTarget([], points)
    return frozenset(cell for case in _systematic(points, 0) for cell in target._cells_of(case))


@lru_cache(maxsize=2)
def _systematic(points: tuple[Point, ...], seed: int) -> list[Misreply]:
    """A run takes a coordinator's whole life, so each class comes once before it comes at each point."""
    random = Random(seed)
    entries = [(name, point, moves) for point in points for name, moves in _misreplies(point)]
    random.shuffle(entries)
    counts: dict[object, int] = {}
    ranked = []
    for name, point, moves in entries:
        keys = (name, point.state), name, moves
        ranks = [counts.get(key, 0) for key in keys]
        counts |= {key: rank + 1 for key, rank in zip(keys, ranks, strict=True)}
        hidden = point.place.situation is not None  # the upgrade has failed already
        ranked.append(
            ((min(ranks[0], ranks[2] + 1) + 2 * hidden, ranks[1] > 2), replace(point.place, moves=moves))
        )
    ranked += (((0, True), Misreply(1, situation=name)) for name in _SITUATIONS)
    return [Misreply(), *(case for _, case in sorted(ranked, key=lambda pair: pair[0]))]
