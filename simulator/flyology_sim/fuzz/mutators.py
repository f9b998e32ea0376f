"""What is tried on an agent: each boundary once, the likeliest first, and then mixtures at random."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from random import Random

from msgspec.structs import replace

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import (
    DIGEST_LENGTH,
    HEADER,
    HEADER_LENGTH,
    MAGIC,
    MAXIMUM_PAYLOAD,
    PAYLOADS,
    PROVISION,
    U64_MAX,
    Field,
    Kind,
    Role,
    Sender,
    sender_of,
)
from flyology_sim.conform.cases import AUTHORITY
from flyology_sim.fuzz.moves import Case, End, Flaw, Hand, Move, Rest, Say
from flyology_sim.fuzz.paths import (
    ACKNOWLEDGED,
    ACTIVE,
    CANARY,
    PREPARED,
    PROVISIONED,
    STAGES,
    path_to,
)

Moves = tuple[Move, ...]

WIDTHS = (7, 8, 15, 16, 31, 32, 53, 63)
VALUES = (1, *sorted({(1 << bits) + off for bits in WIDTHS for off in (-1, 0, 1)}), U64_MAX - 1, U64_MAX)
# Around each payload's size, the limits on text, each power of two, and a frame of 2,048 bytes in all.
_EDGES = (1, 40, 48, 64, 128, 200, 256, 512, 1024, MAXIMUM_PAYLOAD - HEADER_LENGTH, MAXIMUM_PAYLOAD)
SIZES = tuple(n + off for n in _EDGES for off in (-1, 0, 1) if 0 < n + off <= MAXIMUM_PAYLOAD)
OVERSIZES = (MAXIMUM_PAYLOAD + 1, MAXIMUM_PAYLOAD + HEADER_LENGTH, 4096, 0x7FFF, 0x8000, 0xFFFF)
FILLS = (b"stray", b"\0", b"\xff", MAGIC, b"\n", b"%s{0}\xc3")
CUTS = (*range(1, HEADER_LENGTH + 2), *(HEADER_LENGTH + n for n in (8, 16, 24, 32, 40, 56, 57, 63)))
LONGEST = 1100  # frames in one case

_K = Kind
_FLIPPED = [field for field in HEADER.fields if field.name not in ("kind", "length")]
_PROMOTE, _DRAIN, _CANCEL = Say(_K.Promote_Message), Say(_K.Drain_Message), Say(_K.Cancel_Message)
UPGRADE: Moves = (*path_to(ACTIVE), _DRAIN)
MAIN_LIVES: tuple[Moves, ...] = ((*path_to(ACTIVE), _PROMOTE, _DRAIN), (*path_to(CANARY), _CANCEL))
LIVES: tuple[Moves, ...] = tuple(
    (*path_to(stage), Say(kind))
    for stage in (ACTIVE, CANARY, PREPARED)
    for kind in (_K.Drain_Message, _K.Cancel_Message, _K.Shutdown_Message)
)


def digests(usual: bytes) -> list[bytes]:
    """Flyology's test application reads some first bytes as an order to fail, so those are left out."""
    tails = (b"\0", b"\xff", b"\x80", MAGIC, b"\n", b"\0\x01")
    whole = [bytes([byte]) * DIGEST_LENGTH for byte in (0, 0x80, 0xFF)]
    return [*whole, usual[:-1] + b"\0", *((usual[:1] + tail * 31)[:DIGEST_LENGTH] for tail in tails)]


def flaws_of(field: Field) -> list[Flaw]:
    """Values that the field must not have, on each side of each width."""
    name, bits = field.name, 8 * field.size
    if field.size == 8 or field.status is None:  # it must equal something
        flips = [1 << bit for bit in (8, 16, 31, 32, 53, 63, bits - 1) if bit < bits]
        others = [Flaw(name, flip, "xor") for flip in dict.fromkeys(flips)]
        return [Flaw(name, 1, "add"), Flaw(name, -1, "add"), *others, *[Flaw(name, 0)] * field.is_integer]
    if name == "length":
        return [Flaw(name, size) for size in OVERSIZES]
    if field.names:
        values = (0, field.high + 1, field.high + 2, 0x7F, 0x80, 0xFF)
        return [*(Flaw(name, value) for value in values), Flaw(name, 0x80, "xor"), Flaw(name, 0x20, "xor")]
    flips = [*(1 << bit for bit in range(0, bits, 8)), 1 << bits - 1, (1 << bits) - 1]
    return [*(Flaw(name, flip, "xor") for flip in flips), *[Flaw(name, 1, "add")] * (name == "version")]


def bad_frames(kind: Kind) -> Iterator[Moves]:
    """A frame of this kind with each thing wrong in turn. Neither peer may take any of them."""
    for field in HEADER.fields:
        yield from ((Say(kind, flaw),) for flaw in flaws_of(field))
    yield from ((Say(kind, size=size),) for size in OVERSIZES[:3])
    for keep in (1, 4, 40, HEADER_LENGTH - 1):
        yield Say(kind, keep=keep), End("control")
    size = PAYLOADS[kind].size if kind in PAYLOADS else 8
    for keep in {HEADER_LENGTH, HEADER_LENGTH + size - 1}:
        yield Say(kind, size=size, keep=keep), End("control")


def bad_payloads(kind: Kind) -> Iterator[Moves]:
    layout = PAYLOADS[kind]
    for field in layout.fields:
        if layout is not PROVISION or field.size != 8:
            yield from (
                (Say(kind, flaw),) for flaw in flaws_of(field) if field.status or layout is not PROVISION
            )
        else:  # any other number is another valid provision
            yield (Say(kind, Flaw(field.name, 0)),)
    for size in sorted({0, layout.size - 1, layout.size + 1, 2 * layout.size, layout.size + 256, 2048}):
        yield (Say(kind, size=size, fill=b"\0"),)


def _handoffs() -> Iterator[Moves]:
    listener = (Carried.Listener,)
    for carried in (Carried.Not_Listening, Carried.Not_A_Stream, Carried.Not_A_Socket):
        yield (Hand((carried,)),)
        yield (Hand((*listener, carried)),)
    yield from ((Hand(listener * count),) for count in (0, 2, 3, 16))
    yield (Hand(marker=b"\0"),)
    for marker in (b"\x01", b"x", b"\x80", b"\xff", b"FF"):
        yield Hand(marker=marker), *UPGRADE[PREPARED:]
    yield End("control"), Hand()
    yield from ((Say(kind), Hand(), End("control")) for kind in (_K.Hello, _K.Start_Canary_Message))
    yield from ((early, Hand()) for early in (_CANCEL, _DRAIN, Say(_K.Cancel_Message, Flaw("magic", 0))))


def _departures(stage: int) -> Iterator[tuple[bool, Moves]]:
    """What may follow the path to a stage, and whether it is among the likeliest to show a fault."""
    due, onward = STAGES[stage].due, UPGRADE[stage:]
    yield True, (End("both"),)
    yield True, (End("capability"), *onward)
    yield True, (Rest(0.02), *onward)
    if due is None:
        yield from ((True, moves) for moves in _handoffs())
        return
    yield True, (End("control"),)
    yield True, (Hand(), *onward)
    yield False, (Hand((Carried.Not_A_Socket,)), *onward)
    yield from ((True, (Say(kind),)) for kind in Kind if kind is not due)
    if earlier := [move for move in path_to(stage) if isinstance(move, Say)]:
        yield True, (Say(earlier[-1].kind, Flaw("sequence", -1, "add")),)
        yield False, (Say(_K.Hello, Flaw("sequence", 1)),)
    # A provision gets no reply, so only the next frame shows what became of it.
    probe = onward[1:2] if stage == ACKNOWLEDGED else ()
    for index, moves in enumerate(bad_frames(due)):
        likely = index % len(STAGES) in (stage, stage + (stage == PROVISIONED))
        yield likely or "sequence" in str(moves[0]) or "2049" in str(moves[0]), (*moves, *probe)
    if stage == ACKNOWLEDGED:
        yield from ((True, (*moves, *probe)) for moves in bad_payloads(due))
    if stage == PROVISIONED:
        yield from ((size in (1, 256, 2048), (Say(due, size=size),)) for size in SIZES)


def departures() -> Iterator[tuple[bool, Moves]]:
    """Whole cases that leave the healthy path."""
    for stage in range(len(STAGES)):
        yield from ((likely, (*path_to(stage), *moves)) for likely, moves in _departures(stage))
    unready = (*path_to(PREPARED), Say(_K.Start_Canary_Message, joined=True))
    yield from ((True, (*unready, Say(kind))) for kind in Kind)
    yield True, (*unready, End("control"))
    yield True, (*unready, Rest(0.002), _CANCEL)
    for index, moves in enumerate(bad_frames(_K.Cancel_Message)):
        yield index % 8 == 0, (*unready, *moves)
    for stage in (PREPARED, CANARY):
        for index, moves in enumerate(bad_frames(_K.Cancel_Message)):
            if index % 3 == stage % 3:
                yield False, (*path_to(stage), *moves)


def _is_sound(move: Move) -> bool:
    return isinstance(move, Say) and not move.defect


def _each_frame(moves: Moves, **changes: object) -> Moves:
    """Change each frame that stays sound by it."""
    changed = (replace(move, **changes) if _is_sound(move) else move for move in moves)
    return tuple(new if _is_sound(new) else old for old, new in zip(moves, changed, strict=True))


def _with_strays(moves: Moves, size: int, fill: bytes) -> Moves:
    strays = _each_frame(moves, size=size, fill=fill)
    return tuple(
        new if isinstance(new, Say) and new.is_stray else old for old, new in zip(moves, strays, strict=True)
    )


def _joined(moves: Moves) -> Moves:
    """As few writes as reach the same states."""
    waits = Say(_K.Start_Canary_Message)
    return tuple(
        old if old == waits else new for old, new in zip(moves, _each_frame(moves, joined=True), strict=True)
    )


def _promoted(moves: Moves, again: Sequence[Move]) -> Moves:
    return (*moves[:ACTIVE], *again, *moves[ACTIVE:]) if moves[:ACTIVE] == path_to(ACTIVE) else moves


def _valued(index: int, provision: Provision, moves: Moves) -> Case:
    """Over `len(VALUES)` indexes, each field gets each value."""
    *ids, epoch = (VALUES[(index + 3 * field) % len(VALUES)] for field in range(4))
    return Case(Authority(*ids), provision._replace(topology_epoch=epoch), moves)


def _odd_lives(provision: Provision) -> Iterator[tuple[bool, Case | Moves]]:
    roles = [provision._replace(role=role) for role in Role]
    yield from ((True, Case(AUTHORITY, other, life)) for other, life in product(roles, LIVES))
    commands = [Say(kind) for kind in Kind if sender_of(kind) is Sender.Coordinator]
    for other, stage, command in product(roles, (PREPARED, CANARY, ACTIVE), commands):
        if other != provision and (moves := (*path_to(stage), command)) not in LIVES:
            yield False, Case(AUTHORITY, other, moves)
    for index, life in product(range(len(VALUES)), MAIN_LIVES):
        yield True, _valued(index, provision, life)
    for index, (value, life) in enumerate(zip(VALUES, cycle(MAIN_LIVES), strict=False)):
        # Apart, since an application may well decline any of these.
        for name in Provision._fields[:2]:
            yield index % 3 == 0, Case(AUTHORITY, provision._replace(**{name: value}), life)  # type: ignore[arg-type]
        yield index % 3 == 0, Case(Authority(value, value, value), provision, life)
    for digest, life in product(digests(provision.digest), MAIN_LIVES):
        yield True, Case(AUTHORITY, provision._replace(digest=digest), life)
    for (size, life), fill in zip(product(SIZES, MAIN_LIVES), cycle(FILLS[:5]), strict=False):
        yield True, _with_strays(life, size, fill)
    for cut, life in zip(CUTS, cycle(MAIN_LIVES), strict=False):
        yield True, _each_frame(life, cuts=(cut,))
    yield True, _each_frame(UPGRADE, cuts=tuple(range(1, HEADER_LENGTH + PROVISION.size)))
    yield True, _each_frame(UPGRADE, cuts=(20,), gap_s=0.12)
    yield True, tuple(each for move in UPGRADE for each in (Rest(0.12), move))
    yield False, (*path_to(CANARY), Rest(1.1), replace(_PROMOTE, size=8, cuts=(50,), gap_s=0.6), _DRAIN)
    yield from ((True, _joined(_promoted(life, [_PROMOTE]))) for life in LIVES)
    for cut in (1, 47):  # a frame and a part of the next, in one write
        yield True, _each_frame(_joined(MAIN_LIVES[0]), cuts=(cut,))
    for times, life in product((2, 3, 17, 300), LIVES[:2]):
        yield True, _promoted(life, [replace(_PROMOTE, times=times)])
    yield True, _promoted(UPGRADE, [replace(_PROMOTE, times=LONGEST, joined=True)])
    yield True, _promoted(UPGRADE, [replace(_PROMOTE, times=40, size=MAXIMUM_PAYLOAD, joined=True)])
    for first in range(1, 9):  # every length
        sizes = range(first, MAXIMUM_PAYLOAD + 1, 8)
        yield False, _promoted(UPGRADE, [replace(_PROMOTE, size=size, joined=size % 5 > 0) for size in sizes])
    for number, (index, life) in enumerate(product(range(len(SIZES)), LIVES[1:])):
        if life not in MAIN_LIVES:
            moves = _with_strays(life, SIZES[index], FILLS[number % len(FILLS)])
            yield False, _valued(index, roles[(index + number) % len(roles)], moves)


def systematic(provision: Provision, random: Random) -> list[Case | Moves]:
    """Bare moves are played under any authority and provision that the agent has handled well."""
    tiers: dict[bool, list[Case | Moves]] = {True: [], False: []}
    for likely, entry in (*_odd_lives(provision), *departures()):
        tiers[likely].append(entry)
    for tier in tiers.values():
        random.shuffle(tier)
    return [*(Case(AUTHORITY, provision, life) for life in LIVES), *tiers[True], *tiers[False]]


def random_value(random: Random) -> int:
    return random.choice(VALUES) if random.random() < 0.7 else random.getrandbits(random.randint(1, 64)) or 1


def revalued(case: Case, random: Random) -> Case:
    """Under another authority, or with one field of the provision changed."""
    name = random.choice((*Authority._fields, *Provision._fields, "topology_epoch", "role"))
    value: object = random_value(random)
    if name in Authority._fields:
        return replace(case, authority=case.authority._replace(**{name: random_value(random)}))
    if name == "role":
        value = random.choice(list(Role))
    elif name == "digest":
        usual = case.provision.digest
        noise = bytes([random.randrange(0x50, 0xF0)]) + random.randbytes(DIGEST_LENGTH - 1)
        value = random.choice([noise, random.choice(digests(usual))])
    return replace(case, provision=case.provision._replace(**{name: value}))  # type: ignore[arg-type]


def _flipped(kind: Kind, field: Field, random: Random) -> Say:
    return Say(kind, Flaw(field.name, 1 << random.randrange(8 * field.size), "xor"))


def _mutated(moves: Moves, random: Random) -> Moves:
    """One random change of order, repetition, timing or value."""
    at = random.randrange(len(moves))
    before, move, after = moves[:at], moves[at], moves[at + 1 :]
    match random.randrange(5), move:
        case 0, _:
            return (*before, *after[:1], move, *after[1:])
        case 1, _:
            return (*before, move, move, *after)
        case 2, Say(kind=kind) if _is_sound(move):
            return (*before, _flipped(kind, random.choice(_FLIPPED), random))
        case 3, Say(kind=kind) if _is_sound(move):
            return (*before, Say(kind, keep=random.randrange(1, HEADER_LENGTH)), End("control"))
    return (*before, Rest(random.choice((0.001, 0.006, 0.03))), move, *after)


def embellished(moves: Moves, random: Random, mutate: bool) -> Moves:
    """Each oddity is left out of most cases, so that a fault in one does not hide the others."""
    if mutate:
        moves = _mutated(moves, random)
    if random.random() < 0.3:
        times = random.choice((1, 2, 3, random.randrange(1, 20), random.randrange(1, 20)))
        times = random.choice((122, 123, 124, 250, 251, 252, 300)) if random.random() < 0.06 else times
        moves = _promoted(moves, [replace(_PROMOTE, times=times, joined=random.random() < 0.3)])
    if random.random() < 0.25:
        size = random.choice((random.choice(SIZES), random.randint(1, MAXIMUM_PAYLOAD)))
        moves = _with_strays(moves, size, random.choice((*FILLS, random.randbytes(16))))
    if random.random() < 0.2 and len(moves) < 20:
        at = random.randrange(len(moves))
        if isinstance(move := moves[at], Say) and move.times < 20:
            cuts = tuple(sorted(random.sample(CUTS, random.randint(1, 3))))
            moves = (*moves[:at], replace(move, cuts=cuts), *moves[at + 1 :])
    return _joined(moves) if random.random() < 0.15 else moves


def random_misreply(kind: Kind, random: Random) -> Moves:
    """What a stand-in image may send in place of this reply."""
    match random.randrange(4):
        case 0:
            return (Say(kind, cuts=tuple(sorted(random.sample(CUTS, random.randint(1, 4))))),)
        case 1:
            size, fill = random.randint(0, MAXIMUM_PAYLOAD), random.randbytes(8)
            return (Say(random.choice((kind, _K.Failure_Message)), size=size, fill=fill),)
        case 2:
            return Say(kind, keep=random.randrange(1, HEADER_LENGTH)), End("control")
    proof = PAYLOADS[kind].fields if kind in (_K.Prepared_Message, _K.Ready_Message) else ()
    return (_flipped(kind, random.choice([*_FLIPPED, *proof]), random),)
