"""Judge each shape of episode once. Whatever is new, or gives a finding, goes to the scalar checker."""

from itertools import count
from typing import NamedTuple

import numpy as np

from flyology_scapy.analysis.check.checker import MAXIMUM_BUSY_COORDINATORS, Checker, Key
from flyology_scapy.analysis.check.episodes import Episodes
from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.repeats import Model, Repeats
from flyology_scapy.analysis.check.resting import CHANNEL_SIZE, NAME, Rest, Shape
from flyology_scapy.capture.batch import Batch, Ints, spans
from flyology_scapy.capture.events import decode_event
from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.conversation import DONE
from flyology_scapy.protocol.wire import PROVISION

ROUND_ROWS = 16_384  # fewer would not pay for the array calls
SMALL_INPUT_ROWS = 400
MAXIMUM_HELD_ROWS = 200_000
MAXIMUM_EPISODE_ROWS = 512
MAXIMUM_SHAPES = 10_000
MAXIMUM_TEXTS = 20_000


class _Known(NamedTuple):
    """What an episode of one shape does to a coordinator of one shape."""

    number: int  # of its model
    shape_after: int
    # Where each is taken from: (nothing, this episode, the active image, the retained, the retired).
    active_from: int
    retained_from: int
    retired_from: int
    restarts: bool
    other_size: int  # how much of the active image's name its records show


class BulkChecker:
    """Feed batches, then `finish`. Repeated transactions appear in `repeats`, others in the checker."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.repeats: list[Repeats] = []
        self._waiting: list[Batch] = []
        self._fresh_rows = self._rows_seen = 0
        self._held_orders: Ints = np.zeros(0, np.int64)
        self._forget_shapes()

    def feed(self, batch: Batch) -> None:
        is_sparse = len(batch) < ROUND_ROWS and batch.length.sum() * 4 < len(batch.buffer)
        self._waiting.append(batch.compact() if is_sparse else batch)
        self._fresh_rows += len(batch)
        if self._fresh_rows >= max(ROUND_ROWS, len(self._held_orders)):
            self._round(is_final=False)

    def finish(self) -> None:
        if self._rows_seen == 0 and self._fresh_rows < SMALL_INPUT_ROWS:
            self.checker.feed_all((record for batch in self._waiting for record in batch), count())
        elif self._waiting:
            self._round(is_final=True)
        self.checker.finish()

    def _forget_shapes(self) -> None:
        self._known: dict[tuple[int, int, bytes], _Known | None] = {}
        self._models: list[Model] = []
        self._shapes: list[Shape] = []
        self._shape_numbers: dict[Shape, int] = {}
        self._texts: dict[bytes, int] = {}

    def _round(self, is_final: bool) -> None:
        if len(self._known) > MAXIMUM_SHAPES or len(self._texts) > MAXIMUM_TEXTS:
            self._forget_shapes()
        first_fresh, self._rows_seen = self._rows_seen, self._rows_seen + self._fresh_rows
        orders = np.concatenate([self._held_orders, np.arange(first_fresh, self._rows_seen)])
        self._episodes = episodes = Episodes(
            Batch.concatenate(self._waiting), orders, self.checker.routes, self._texts
        )
        self._records: list[Record] | None = None
        self._scalar_episodes = 0
        self._hits: list[tuple[int, int, bytes]] = []
        # An unfinished last episode waits for the next round, as long as it is still growing.
        is_crowded = (
            len(orders) >= 2 * MAXIMUM_HELD_ROWS or len(episodes.keys) > 2 * MAXIMUM_BUSY_COORDINATORS
        )
        may_hold = not (is_final or is_crowded)
        is_growing = (
            episodes.orders[np.take(episodes.bounds, episodes.group_ends) - 1] >= first_fresh
        ) & may_hold
        groups = zip(
            episodes.keys, [0, *episodes.group_ends], episodes.group_ends, is_growing.tolist(), strict=False
        )
        held = np.array([group[2] - 1 for group in groups if self._walk(*group)], np.int64)

        bounds = np.array(episodes.bounds)
        rows = spans(bounds[held], bounds[held + 1] - bounds[held])
        rows = rows[np.argsort(episodes.orders[rows])]
        self._waiting = [episodes.batch.take(rows).compact()] if len(rows) else []
        self._held_orders, self._fresh_rows = episodes.orders[rows], 0
        self._collect_repeats()

    def _collect_repeats(self) -> None:
        by_model: dict[int, tuple[list[int], list[bytes]]] = {
            n: ([], []) for n in {hit[0] for hit in self._hits}
        }
        for number, index, active in self._hits:
            indices, actives = by_model[number]
            indices.append(index)
            actives.append(active)
        self.repeats += (Repeats(self._models[n], self._episodes, *lists) for n, lists in by_model.items())

    def _walk(self, key: Key, index: int, end: int, may_hold: bool) -> bool:
        """Go through one coordinator's episodes. True if its last one is held back."""
        episodes = self._episodes
        while index < end:
            is_clean = episodes.shapes[index] is not None
            rest = self._rest_before(key, index) if is_clean else None
            situation = None
            if rest is not None:
                index, rest, situation = self._skip_known(index, end, rest)
                self.checker.put_to_rest(key, rest)
                if index == end:
                    break
            is_short = episodes.bounds[index + 1] - episodes.bounds[index] <= MAXIMUM_EPISODE_ROWS
            if index == end - 1 and may_hold and is_short and episodes.shapes[index] is not None:
                return True
            if rest is not None and situation and is_short and situation not in self._known:
                self._known[situation] = self._learn(key, index, index == end - 1, rest)
            else:
                self._feed(episodes.bounds[index], episodes.bounds[index + 1])
            index += 1
        return False

    def _rest_before(self, key: Key, index: int) -> Rest | None:
        checker, episodes = self.checker, self._episodes
        upgrade = episodes.upgrades[index]
        if checker.awake(key) is None and (rest := checker.rest_of(key)) and rest.shape.is_ready:
            channel = episodes.channels[index]
            if (
                upgrade > rest.latest_upgrade
                and channel not in checker.routes
                and channel not in checker.nameless
            ):
                return rest
        if not self._begins(index):
            return None
        checker.settle_before(key, upgrade)
        return checker.rest_of(key)

    def _begins(self, index: int) -> bool:
        first = self._episodes.bounds[index]
        (record,) = self._rows(first, first + 1)
        return (
            self.checker.begun_by(record, decode_event(record.data) if record.is_event else None) is not None
        )

    def _skip_known(
        self, start: int, end: int, rest: Rest
    ) -> tuple[int, Rest, tuple[int, int, bytes] | None]:
        """Pass over episodes already judged. Gives the first other one, the state before it, and its key."""
        episodes, known, note = self._episodes, self._known, self._hits.append
        shapes, identities, upgrades = episodes.shapes, episodes.identities, episodes.upgrades
        other_names, next_hellos = episodes.other_names, episodes.next_hello_channels
        shape, (_, active, retained, retired, latest) = self._number_of(rest.shape), rest
        channels, routes, nameless = episodes.channels, self.checker.routes, self.checker.nameless
        situation, handed_on = None, rest.channel
        for index in range(start, end):
            tokens, own, upgrade = shapes[index], identities[index], upgrades[index]
            is_taken = (channel := channels[index]) in nameless or (
                channel in routes and channel != handed_on
            )
            if tokens is None or is_taken or active.startswith((own[:CHANNEL_SIZE], next_hellos[index])):
                situation = None
                break
            entry = (upgrade - latest == 1) + 2 * (latest > 0)
            if not active and retained:  # only then can it be a rollback
                entry += 4 + 4 * own.endswith(retained[-PROVISION.size :])
            situation = (shape, entry, tokens)
            step = known.get(situation)
            if step is None or not active.startswith(other_names[index][: step.other_size]):
                break
            note((step.number, index, active))
            _, shape, active_from, retained_from, retired_from, restarts, _ = step
            sources = (None, own, active, retained, retired)
            active, retained, retired = (
                sources[active_from] or b"",
                sources[retained_from],
                sources[retired_from],
            )
            latest = 0 if restarts else upgrade
        else:
            index = end
        provisions = (provision and provision[-PROVISION.size :] for provision in (retained, retired))
        return index, Rest(self._shapes[shape], active, next(provisions), next(provisions), latest), situation

    def _learn(self, key: Key, index: int, is_last: bool, before: Rest) -> _Known | None:
        """Have the checker judge an episode, and keep its answer if every such episode must get the same."""
        checker, episodes, results = self.checker, self._episodes, self.checker.results
        first, end = episodes.bounds[index : index + 2]
        transactions, findings = len(results.transactions), len(results.findings)
        self._feed(first, first + 1)
        lineage = checker.awake(key)
        attempt = lineage and lineage.attempt
        self._feed(first + 1, end)
        if not attempt or not (is_last or self._begins(index + 1)):
            return None
        if not is_last:
            checker.settle_before(key, episodes.upgrades[index + 1])
        after = checker.rest_of(key)
        if after is None or len(results.findings) > findings or len(results.transactions) != transactions + 1:
            return None
        image, previous, transaction = attempt.image, attempt.previous, results.transactions[-1]
        other = episodes.other_names[index]
        other_size = NAME.size if any(other[CHANNEL_SIZE:]) else CHANNEL_SIZE if any(other) else 0
        rows = {order: row for row, order in enumerate(episodes.orders[first:end].tolist())}
        is_general = (
            transaction.start == image.first
            and not transaction.troubled
            and before.active.startswith(other[:other_size])
            and not any(map(_was_cut_short, filter(None, (image, previous))))
            and not (previous and previous.generation == image.generation)
            and transaction.decided.order in rows
        )
        if not is_general:
            return None
        # By identity, since equal provisions would hide which one was taken.
        held = (None, image.provision, previous and previous.provision, *before[2:4])
        sources = {id(provision): source for source, provision in reversed(list(enumerate(held)))}
        self._models.append(Model(transaction, rows))
        return _Known(
            len(self._models) - 1,
            self._number_of(after.shape),
            (b"", episodes.identities[index], before.active).index(after.active),
            sources[id(after.retained_provision)],
            sources[id(after.retired_provision)],
            after.latest_upgrade == 0,
            other_size,
        )

    def _number_of(self, shape: Shape) -> int:
        if (number := self._shape_numbers.setdefault(shape, len(self._shapes))) == len(self._shapes):
            self._shapes.append(shape)
        return number

    def _feed(self, first: int, end: int) -> None:
        self.checker.feed_all(self._rows(first, end), self._episodes.orders[first:end].tolist())

    def _rows(self, first: int, end: int) -> list[Record]:
        batch = self._episodes.batch
        self._scalar_episodes += 1
        if self._records is None and self._scalar_episodes * 40 > len(batch):  # now cheaper to make them all
            self._records = list(batch)
        return list(batch.take(slice(first, end))) if self._records is None else self._records[first:end]


def _was_cut_short(image: Image) -> bool:
    """The verdicts on such an image are the only ones that read the clock, which a shape leaves out."""
    return image.gone is not None and (image.was_killed or image.state not in DONE)
