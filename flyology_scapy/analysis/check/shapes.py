"""Cut a batch into episodes, and give each a shape. Array code only: nothing here makes a finding.

A shape is a token per record, with the ids, pids, provision and texts taken out, and a time kept only as
whether a silence came before. An episode has a shape only if what was taken out agrees with itself, so that
two episodes of one shape must get the same judgement.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.analysis.check.followed import Key
from flyology_scapy.analysis.check.observations import UNTIMED_KINDS, Sign
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.seen_image import CHANNEL_SIZE, NAME
from flyology_scapy.capture.batch import Batch, Ints, Mask, gather, spans
from flyology_scapy.capture.columns import Columns, changes
from flyology_scapy.capture.events import (
    EVENT_LAYOUTS,
    FORMAT_VERSION,
    PREFIX_LENGTH,
    EventType,
    decode_event,
)
from flyology_scapy.capture.records import ORIGIN_SHIFT, RECORDER_SHIFT, Record
from flyology_scapy.model.beginnings import LONG_PAST
from flyology_scapy.model.silence import SECOND_NS, SILENCE_NS
from flyology_scapy.protocol.wire import (
    AUTHORITY_BYTES,
    HEADER,
    HEADER_LENGTH,
    PAYLOADS,
    PROOF,
    PROVISION,
    Kind,
    Sender,
)

Words = NDArray[np.uint64]

MAXIMUM_EPISODE_ROWS = 512
_MOST_RECORDS = 100_000  # that are made into objects at once
TOKEN_SIZE = 8
AUTHORITY_SIZE = NAME.size - CHANNEL_SIZE
EXECUTABLE_OFFSET = EVENT_LAYOUTS[EventType.Spawn].struct.size + 2
TANGLED = 0  # the coordinator id of a group that must go through the scalar checker in its given order

# How an episode ends.
PAUSES, ENDS, CONTINUES, RESTARTS = range(4)
_SIGNS = np.array([Sign.Pause, Sign.End, Sign.Next, Sign.End], object)

_AUTHORITY = f"V{AUTHORITY_SIZE}"
_PAST_AUTHORITY = PREFIX_LENGTH + AUTHORITY_SIZE
_UNREAD_LENGTH = EVENT_LAYOUTS[EventType.Unread].struct.size
_SHORT_EVENT = 8  # an event this short is its own token


def _is_among(codes: NDArray[np.uint8], *members: int) -> Mask:
    table = np.zeros(256, np.bool_)
    table[list(members)] = True
    return table.take(codes)


def _stable_order(*keys: NDArray[Any]) -> Ints:
    """As np.lexsort, but runs of equal rows, which are the usual case, are sorted as one."""
    firsts = np.flatnonzero(changes(*keys))
    order = np.lexsort([key[firsts] for key in keys])
    return spans(firsts[order], np.diff(firsts, append=len(keys[0]))[order])


class _Heads:
    """What the first bytes of each record say."""

    def __init__(self, batch: Batch) -> None:
        self.header = header = Columns(batch.buffer, batch.start, HEADER)
        self.first_word = header.at(0, "<u8", 8).copy()
        is_current = batch.is_event & (self.first_word.astype(np.uint8) == FORMAT_VERSION)
        self.event_type = (self.first_word >> 8).astype(np.uint8) * (
            is_current & (batch.length >= PREFIX_LENGTH)
        )
        self.is_frame = (
            header.are_valid() & ~batch.is_event & (batch.length - HEADER_LENGTH == header["length"])
        )
        self.kind = header["kind"] * self.is_frame
        self.sequence = header["sequence"].astype(np.uint64)

        has_authority = batch.length >= _PAST_AUTHORITY
        self.is_spawn = _is_among(self.event_type, EventType.Spawn, EventType.Spawn_Failed) & has_authority
        self._drop_damaged_spawns(batch)
        self.is_operator = _is_among(self.event_type, EventType.Call, EventType.Return) & has_authority
        is_named_event = (
            self.is_spawn | self.is_operator | (self.event_type == EventType.Running) & has_authority
        )
        self.is_named = self.is_frame | is_named_event
        self.is_hello = (
            (self.kind == Kind.Hello) & (self.sequence == 1) & (batch.sender == Sender.Coordinator)
        )

        # An event's authority goes where a frame has it. Its words stay big-endian: most are only compared.
        offset = AUTHORITY_BYTES.start
        events = np.flatnonzero(is_named_event)
        authority = header.at(offset, _AUTHORITY, AUTHORITY_SIZE)
        authority[events] = gather(batch.buffer, batch.start[events] + PREFIX_LENGTH, _AUTHORITY)
        self.words = [header.at(offset + at, "u8", 8).copy() for at in range(0, AUTHORITY_SIZE, 8)]

    def _drop_damaged_spawns(self, batch: Batch) -> None:
        """The checker begins no transaction at one, so no episode may."""
        rows = np.flatnonzero(self.is_spawn)
        declared = gather(batch.buffer, batch.start[rows] + EXECUTABLE_OFFSET - 2, ">u2")
        is_plain = (self.event_type[rows] == EventType.Spawn) & (
            batch.length[rows] - EXECUTABLE_OFFSET == declared
        )
        if len(rows := rows[~is_plain]):
            self.is_spawn[rows] = [decode_event(record.data) is not None for record in batch.take(rows)]

    def reorder(self, order: Ints) -> None:
        del self.header
        self.words = [word[order] for word in self.words]
        vars(self).update({name: v[order] for name, v in vars(self).items() if isinstance(v, np.ndarray)})


def _coordinators(batch: Batch, heads: _Heads, key_of: Callable[[int], Key | None]) -> Words:
    """The id of each record's coordinator, big-endian. It is its channel's, whatever a frame claims."""
    claimed: Words = heads.words[0] * heads.is_named
    highest = claimed.max()
    if np.all((claimed == highest) | ~heads.is_named):
        return np.full(len(batch), highest)
    order = _stable_order(batch.channel)
    firsts = np.flatnonzero(changes(batch.channel[order]))
    named = np.where(heads.is_named[order], np.arange(len(order)), len(order))
    of_channel = np.append(claimed[order], np.uint64(TANGLED))[np.minimum.reduceat(named, firsts)]
    is_start = heads.is_spawn | heads.is_hello
    older = np.flatnonzero(~heads.is_spawn[order[firsts]])
    for index, channel in zip(older.tolist(), batch.channel[order[firsts[older]]].tolist(), strict=True):
        if key := key_of(channel):
            of_channel.view(">u8")[index] = key[1]
    coordinators = np.empty_like(claimed)
    coordinators[order] = np.repeat(of_channel, np.diff(firsts, append=len(order)))
    coordinators[heads.is_operator] = claimed[heads.is_operator]
    # A channel id has passed between two coordinators, or a frame claims to be another's that is here too.
    strays = np.flatnonzero(heads.is_named & (coordinators != claimed))
    strays = strays[is_start[strays] | np.isin(claimed[strays], np.append(of_channel, claimed[is_start]))]
    if len(strays):
        coordinators[np.isin(coordinators, np.append(coordinators[strays], claimed[strays]))] = TANGLED
    return coordinators


class Episodes:
    """`batch` and `orders` are sorted by coordinator. The lists have one entry per episode."""

    def __init__(
        self,
        batch: Batch,
        orders: Ints,
        key_of: Callable[[int], Key | None],
        texts: dict[bytes, int],
        is_final: bool,
    ) -> None:
        heads, self.first_order = _Heads(batch), int(orders[0])
        origins, coordinators = batch.channel >> ORIGIN_SHIFT, _coordinators(batch, heads, key_of)
        opens_group = changes(origins, coordinators)
        if opens_group[1:].any():
            order = _stable_order(coordinators, origins)
            batch, orders, origins, coordinators = (
                batch.take(order),
                orders[order],
                origins[order],
                coordinators[order],
            )
            heads.reorder(order)
            opens_group = changes(origins, coordinators)
        self.batch, self.orders, self._heads = batch, orders, heads

        is_start = self._starts(opens_group) & (coordinators != TANGLED)
        self.firsts = firsts = np.flatnonzero(is_start | opens_group)
        self._sizes = np.diff(firsts, append=len(batch))
        self._episode = np.repeat(np.arange(len(firsts)), self._sizes)
        self._dirty = ~is_start[firsts] | (self._sizes > MAXIMUM_EPISODE_ROWS)
        self.names = self._names_at(firsts)
        is_last = np.append(opens_group[firsts[1:]], True)

        tokens = self._tokens(texts)
        silences = self._silences()
        endings = self._endings(is_last, is_final, silences)
        self.endings: list[Sign] = _SIGNS[endings & np.uint64(3)].tolist()
        self.restarts = endings & np.uint64(3) == RESTARTS
        silences[firsts] = 0  # that one belongs to the episode before
        tokens[self._timed(np.flatnonzero(silences))] |= np.uint64(8)
        tokens[firsts] |= endings << 48 | batch.channel[firsts] >> RECORDER_SHIFT << 56
        identities = np.concatenate([self.names, self._provisions()], axis=1)
        next_hello = np.roll(self.names[:, 0] * heads.is_hello[firsts], -1) * ~is_last

        groups = firsts[opens_group[firsts]]
        self.keys: list[Key] = list(
            zip(origins[groups].tolist(), coordinators[groups].view(">u8").tolist(), strict=True)
        )
        self.group_ends: list[int] = (np.flatnonzero(is_last) + 1).tolist()
        self.bounds: list[int] = [*firsts.tolist(), len(batch)]
        self.channels: list[int] = batch.channel[firsts].tolist()
        self.upgrades: list[int] = self.names[:, 2].view(">u8").tolist()
        self.identities = _as_bytes(identities)
        self.other_names = _as_bytes(self.others)
        self.next_hello_channels = _as_bytes(next_hello[:, None]) if next_hello.any() else [b""] * len(firsts)
        self._records: list[Record] | None = None
        self._asked = 0
        everything, bounds = tokens.tobytes(), (np.append(firsts, len(batch)) * TOKEN_SIZE).tolist()
        self.shapes: list[bytes | None] = [everything[a:b] for a, b in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007
        for index in np.flatnonzero(self._dirty).tolist():
            self.shapes[index] = None

    def orders_of(self, index: int) -> list[int]:
        orders: list[int] = self.orders[self.bounds[index] : self.bounds[index + 1]].tolist()
        return orders

    def start(self, index: int) -> Place:
        row, batch = self.bounds[index], self.batch
        return Place(*(int(column[row]) for column in (self.orders, batch.time_ns, batch.file, batch.number)))

    def records(self, index: int) -> tuple[list[Record], list[int]]:
        """An episode's records, and their orders."""
        rows = slice(*self.bounds[index : index + 2])
        self._asked += 1
        is_cheaper_at_once = len(self.batch) < min(self._asked * 40, _MOST_RECORDS)
        if self._records is None and is_cheaper_at_once:
            self._records = list(self.batch)
        records = list(self.batch.take(rows)) if self._records is None else self._records[rows]
        return records, self.orders_of(index)

    def _silences(self) -> NDArray[np.uint8]:
        """Before each record: 0 for none, 1 for a silence, 2 where no clock tells. See model/silence.py."""
        is_timed = self._heads.event_type != EventType.Task
        rows = slice(None) if is_timed.all() else np.flatnonzero(is_timed)
        time_ns = self.batch.time_ns[rows]
        gaps = np.diff(time_ns, prepend=time_ns[:1])
        found = (gaps >= SILENCE_NS).astype(np.uint8)
        whole = np.flatnonzero((gaps == 0) | (np.abs(gaps) >= SECOND_NS))
        found[whole[(gaps[whole] % SECOND_NS == 0) & (time_ns[whole] % SECOND_NS == 0)]] = 2
        silences = np.zeros(len(self.batch), np.uint8)
        silences[rows] = found
        return silences

    def _timed(self, rows: Ints) -> Ints:
        kind, heads = self._heads.kind[rows], self._heads
        is_greeting = (kind == Kind.Acknowledgment) & (heads.sequence[rows] == 1)
        is_untimed = (
            _is_among(kind, *UNTIMED_KINDS) | is_greeting | (heads.event_type[rows] == EventType.Descriptor)
        )
        return np.extract(~is_untimed, rows)

    def _starts(self, opens_group: Mask) -> Mask:
        """A spawn; or a first Hello, unless it follows its channel's spawn."""
        heads = self._heads
        is_start: Mask = heads.is_spawn | heads.is_hello
        rows = np.flatnonzero(is_start | opens_group)
        follows = heads.is_spawn[rows[:-1]] & (self.batch.channel[rows[1:]] == self.batch.channel[rows[:-1]])
        is_start[rows[1:][follows & heads.is_hello[rows[1:]]]] = False
        return is_start

    def _names_at(self, rows: Ints) -> Words:
        """Channel and authority, as big-endian words."""
        channels = self.batch.channel[rows].astype(">u8").view(np.uint64)
        return np.stack([channels, *(word[rows] for word in self._heads.words)], axis=1)

    def _spoil(self, rows: Ints | Mask) -> None:
        self._dirty[self._episode[rows]] = True

    def _tokens(self, texts: dict[bytes, int]) -> Words:
        batch, heads = self.batch, self._heads
        is_own = batch.channel == np.repeat(batch.channel[self.firsts], self._sizes)
        has_own_authority = np.ones(len(batch), np.bool_)
        for word in heads.words:
            has_own_authority &= word == np.repeat(word[self.firsts], self._sizes)
        self._spoil(heads.is_named & is_own & ~has_own_authority)
        self._spoil(~batch.is_event & (~heads.is_frame | (heads.sequence > 0xFF)))
        self._find_others(np.flatnonzero(~is_own & ~heads.is_operator))

        length = batch.length.astype(np.uint64) * (heads.kind != Kind.Failure_Message)
        tokens: Words = heads.kind.astype(np.uint64) << 8 | heads.sequence << 16 | length << 24
        results = np.flatnonzero(heads.kind == Kind.Compensation_Message)
        tokens[results] |= batch.buffer[batch.start[results] + HEADER_LENGTH].astype(np.uint64) << 40
        events = np.flatnonzero(batch.is_event)
        tokens[events] = self._event_tokens(events, texts)
        is_this_upgrade = np.where(heads.is_operator, has_own_authority, is_own)
        tokens |= batch.sender | batch.is_event * np.uint8(2) | is_this_upgrade * np.uint8(4)
        return tokens

    def _event_tokens(self, events: Ints, texts: dict[bytes, int]) -> Words:
        batch, heads = self.batch, self._heads
        length, event_type, start = batch.length[events], heads.event_type[events], batch.start[events]
        is_short = length <= _SHORT_EVENT
        size = (np.maximum(length, 1) * is_short).astype(np.uint64)
        mask = np.uint64(2**64 - 1) >> (64 - 8 * size)
        # The first byte, the version, gives way to the size. Longer events keep only their type.
        tokens: Words = np.where(is_short, heads.first_word[events] & mask, event_type.astype(np.uint64) << 8)
        tokens &= ~np.uint64(0xFF)
        tokens |= size << np.uint64(4)

        # Only whether any byte was unread counts, not how many.
        unread = np.flatnonzero((event_type == EventType.Unread) & (length == _UNREAD_LENGTH))
        tokens[unread] = (
            tokens[unread] & np.uint64(0xFFFF) | (tokens[unread] >> 16 > 0).astype(np.uint64) << 16
        )

        is_task, is_operator = event_type == EventType.Task, heads.is_operator[events]
        self._spoil(events[~(is_short | is_task | is_operator | heads.is_spawn[events]) | (event_type == 0)])
        returns = np.flatnonzero(is_operator & (event_type == EventType.Return))
        snapshots = gather(batch.buffer, start[returns] + _PAST_AUTHORITY, "<u4") & 0xFF_FFFF
        tokens[returns] |= snapshots.astype(np.uint64) << 16

        tasks = np.flatnonzero(is_task & ~is_short)
        view, bounds = (
            batch.buffer.data,
            zip(start[tasks].tolist(), (start + length)[tasks].tolist(), strict=True),
        )
        numbers = [texts.setdefault(view[a:b].tobytes(), len(texts)) for a, b in bounds]
        tokens[tasks] |= np.array(numbers, np.uint64) << 16
        return tokens

    def _find_others(self, rows: Ints) -> None:
        """Records of another image must all be one image's. Its name stays zero where none shows it."""
        self.others = np.zeros_like(self.names)
        names, episodes, is_named = self._names_at(rows), self._episode[rows], self._heads.is_named[rows]
        self.others[episodes, 0] = names[:, 0]
        self.others[episodes[is_named]] = names[is_named]
        differs = self.others[episodes] != names
        self._spoil(rows[differs[:, 0] | is_named & (differs[:, 1] | differs[:, 2] | differs[:, 3])])

    def _provisions(self) -> Words:
        """Each episode's provision. Its payloads must be valid, and its proofs must match."""
        batch, kind = self.batch, self._heads.kind
        rows = np.flatnonzero(kind == Kind.Provision)
        found = Columns(batch.buffer, batch.start[rows] + HEADER_LENGTH, PROVISION)
        self._spoil(rows[~found.are_valid()])
        provisions = np.zeros((len(self.firsts), PROVISION.size // 8), np.uint64)
        provisions[self._episode[rows]] = found.rows.view(np.uint64).reshape(-1, PROVISION.size // 8)

        rows = np.flatnonzero(_is_among(kind, *(k for k, layout in PAYLOADS.items() if layout is PROOF)))
        proofs = gather(batch.buffer, batch.start[rows] + HEADER_LENGTH, f"V{PROOF.size}").view(np.uint64)
        first = PROVISION.by_name["topology_epoch"].offset // 8
        wanted = provisions[self._episode[rows], first : first + PROOF.size // 8].ravel()
        self._spoil(rows[np.flatnonzero(proofs != wanted) // (PROOF.size // 8)])
        return provisions

    def _endings(self, is_last: Mask, is_final: bool, silences: NDArray[np.uint8]) -> Words:
        """What the checker needs of the next start to close this episode, and whether it has a clock."""
        upgrades = self.names[:, 2].view(">u8").astype(np.uint64)
        following, next_rows = np.roll(upgrades, -1), np.roll(self.firsts, -1)
        restarts = following <= upgrades
        self._dirty |= ~is_last & ~restarts & (following - upgrades > 1)
        past = np.minimum(following - np.uint64(1), LONG_PAST).astype(np.int64) * restarts
        ending = np.where(restarts, RESTARTS, CONTINUES) | past << 3 | silences[next_rows] << 5
        ending = np.where(is_last, ENDS if is_final else PAUSES, ending)
        if silences.max() == 2:
            inner = silences.copy()
            inner[self.firsts] = 0
            has_gaps, lacks_clock = (np.logical_or.reduceat(inner == each, self.firsts) for each in (1, 2))
            self._dirty |= has_gaps & lacks_clock
            ending |= lacks_clock << 7
        return ending.astype(np.uint64)


def _as_bytes(words: Words) -> list[bytes]:
    rows: list[bytes] = np.ascontiguousarray(words).view(f"V{words.shape[1] * 8}")[:, 0].tolist()
    return rows
