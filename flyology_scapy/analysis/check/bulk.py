"""Judge each shape of episode once. An episode of a new shape, or with no shape, goes to the checker."""

from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from flyology_scapy.analysis.check.checker import MAXIMUM_BUSY_COORDINATORS, Checker
from flyology_scapy.analysis.check.episode import Episode, Outlook, first_outlook
from flyology_scapy.analysis.check.followed import Followed, Key, Sighting, sighting_of
from flyology_scapy.analysis.check.judgement import Judgement
from flyology_scapy.analysis.check.observations import Sign
from flyology_scapy.analysis.check.repeats import Instance, Pattern, Repeats, rebuilt
from flyology_scapy.analysis.check.seen_image import CHANNEL_SIZE, NAME
from flyology_scapy.analysis.check.shapes import Episodes
from flyology_scapy.analysis.check.tracker import follow
from flyology_scapy.capture.batch import Batch, Ints, spans

ROUND_ROWS = 16_384  # fewer would not pay for the array calls
_MOST_ROUND_ROWS = 5 * MAXIMUM_BUSY_COORDINATORS  # nearly every busy coordinator has a record among these
QUIET_ROWS = 512  # a coordinator with no image left, and no record among this many, is not waited for
SMALL_INPUT_ROWS = 400
MAXIMUM_HELD_ROWS = 20 * MAXIMUM_BUSY_COORDINATORS  # an upgrade has about 20 records
MAXIMUM_SHAPES = 10_000
MAXIMUM_TEXTS = 20_000


class _Known(NamedTuple):
    """What an episode of one shape does to a coordinator of one outlook."""

    outlook_after: int
    keep: Callable[
        [tuple[bytes, ...]], Any
    ]  # picks the identities to keep, from its own and the earlier ones
    other: int  # which of those its other records are of
    other_size: int  # how much of that one's name they show
    at_once: Pattern | None  # if it is judged at once, and no earlier episode was waiting
    judgements: tuple[Judgement, ...]
    patterns: dict[int, Pattern]  # by the id of each judgement that it has got later
    outlook: Outlook
    is_over: bool  # it leaves no image


class BulkChecker:
    """Feed batches, then `finish`. Repeated episodes appear in `repeats`, others in the checker's results."""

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
        if self._fresh_rows >= max(ROUND_ROWS, min(len(self._held_orders), _MOST_ROUND_ROWS)):
            self._round(is_final=False)

    def finish(self) -> None:
        if self._rows_seen == 0 and self._fresh_rows < SMALL_INPUT_ROWS:
            self.checker.feed_all((record for batch in self._waiting for record in batch), count())
        elif self._waiting:
            self._round(is_final=True)
        self.checker.finish()

    def _forget_shapes(self) -> None:
        self._known: dict[tuple[object, ...], _Known | None] = {}
        self._patterns: list[Pattern] = []
        self._outlooks: list[Outlook] = []
        self._outlook_numbers: dict[Outlook, int] = {}
        self._may_roll_back: list[bool] = []
        self._texts: dict[bytes, int] = {}

    def _round(self, is_final: bool) -> None:
        if len(self._known) > MAXIMUM_SHAPES or len(self._texts) > MAXIMUM_TEXTS:
            self._forget_shapes()
        first_fresh, self._rows_seen = self._rows_seen, self._rows_seen + self._fresh_rows
        orders = np.concatenate([self._held_orders, np.arange(first_fresh, self._rows_seen)])
        batch = Batch.concatenate(self._waiting)
        self._episodes = episodes = Episodes(batch, orders, self.checker.key_of, self._texts, is_final)
        # A last episode waits for the next round, as long as it is still growing.
        is_crowded = (
            len(self._held_orders) > MAXIMUM_HELD_ROWS or len(episodes.keys) > MAXIMUM_BUSY_COORDINATORS
        )
        last_orders = episodes.orders[np.take(episodes.bounds, episodes.group_ends) - 1]
        may_hold = (last_orders >= first_fresh) & (not (is_final or is_crowded))
        is_quiet = last_orders < self._rows_seen - QUIET_ROWS
        starts = [0, *episodes.group_ends]
        groups = zip(
            episodes.keys, starts, episodes.group_ends, may_hold.tolist(), is_quiet.tolist(), strict=False
        )
        held = np.array([group[2] - 1 for group in groups if self._walk(*group)], np.int64)

        bounds = np.array(episodes.bounds)
        rows = spans(bounds[held], bounds[held + 1] - bounds[held])
        rows = rows[np.argsort(episodes.orders[rows])]
        self._waiting = [episodes.batch.take(rows).compact()] if len(rows) else []
        self._held_orders, self._fresh_rows = episodes.orders[rows], 0
        self.repeats += (pattern.take(episodes) for pattern in self._patterns if pattern.instances)

    def _walk(self, key: Key, index: int, end: int, may_hold: bool, is_quiet: bool) -> bool:
        """Go through one coordinator's episodes. True if its last one is held back."""
        episodes = self._episodes
        may_hold = may_hold and episodes.shapes[end - 1] is not None
        while index < end:
            if followed := self._opened(key, index):
                index = self._skip_known(followed, index, end, may_hold, is_quiet)
                if index == end:
                    return False
            if may_hold and index == end - 1:
                return True
            self.checker.feed_all(*episodes.records(index))
            index += 1
        if is_quiet and episodes.endings[end - 1] is not Sign.End:
            self.checker.pause_all(key)
        return False

    def _opened(self, key: Key, index: int) -> Followed | None:
        """The coordinator, just before this episode's first record, if the episode has a shape."""
        checker, episodes = self.checker, self._episodes
        if episodes.shapes[index] is None or not checker.is_alone(key):
            return None
        channel, upgrade = episodes.channels[index], episodes.upgrades[index]
        if channel in checker.nameless or (channel in checker.routes and not self._begins(index)):
            return None
        followed = checker.open(key, upgrade, lambda: self._start(index))
        return followed if checker.is_alone(key) and not followed.skipped else None

    def _start(self, index: int) -> Sighting:
        return sighting_of(*next(zip(*self._episodes.records(index), strict=True)))

    def _begins(self, index: int) -> bool:
        record, event, _ = self._start(index)
        return self.checker.begun_by(record, event) is not None

    def _skip_known(self, followed: Followed, start: int, end: int, may_hold: bool, is_quiet: bool) -> int:
        """Pass over episodes that need no checker, and give the first that does, or that is held back."""
        episodes, known, may_roll_back = self._episodes, self._known, self._may_roll_back
        shapes, own_identities, other_names = episodes.shapes, episodes.identities, episodes.other_names
        channels, next_hellos = episodes.channels, episodes.next_hello_channels
        routes, nameless = self.checker.routes, self.checker.nameless
        outlook, identities = self._number_of(followed.outlook), followed.identities
        held = end - 1 if may_hold else end
        pending: list[tuple[_Known, Instance]] = []
        for index in range(start, end - (may_hold and not is_quiet)):
            shape, images, channel = shapes[index], (own_identities[index], *identities), channels[index]
            is_taken = channel in nameless or (channel in routes and routes[channel] is not followed)
            if shape is None or is_taken or ((hello := next_hellos[index]) and hello in b"".join(images)):
                break
            situation: tuple[object, ...] = (outlook, shape)
            if may_roll_back[outlook]:
                situation += tuple([images[0].endswith(each[NAME.size :]) for each in identities])
            if (step := known.get(situation)) is None and situation not in known:
                step = known[situation] = self._learn(self._outlooks[outlook], (index, identities))
            if step is None or not images[step.other].startswith(other_names[index][: step.other_size]):
                break
            if index == held and not step.is_over:
                break
            if step.at_once:
                step.at_once.instances.append((index, identities))
            else:
                pending.append((step, (index, identities)))
                self._settle(followed, pending, step.judgements)
            outlook, identities = step.outlook_after, step.keep(images)
        else:
            index = end - (may_hold and not is_quiet)
        if index > start:
            if pending:
                followed.pending += tuple(rebuilt(episodes, step.outlook, each) for step, each in pending)
            followed.is_opened, followed.latest_upgrade = index < end, episodes.upgrades[min(index, end - 1)]
            self.checker.rest(followed, self._outlooks[outlook], identities)
        return index

    def _settle(
        self, followed: Followed, pending: list[tuple[_Known, Instance]], judgements: tuple[Judgement, ...]
    ) -> None:
        for judgement in judgements:
            if followed.pending:
                self.checker.report(followed.key, followed.pending[0], judgement)
                followed.pending = followed.pending[1:]
                continue
            step, instance = pending.pop(0)
            if id(judgement) not in step.patterns:
                episode = rebuilt(self._episodes, step.outlook, instance)
                step.patterns[id(judgement)] = self._pattern(episode, judgement, instance)
            step.patterns[id(judgement)].instances.append(instance)

    def _learn(self, outlook: Outlook, instance: Instance) -> _Known | None:
        """What the checker would do with this episode, if it must do the same with every one like it."""
        episodes, index = self._episodes, instance[0]
        other, ending = episodes.other_names[index], episodes.endings[index]
        other_size = NAME.size if any(other[CHANNEL_SIZE:]) else CHANNEL_SIZE if any(other) else 0
        episode = rebuilt(episodes, outlook, instance)
        routed = [
            each for each in episode.by_channel.values() if each.identity.startswith(other[:other_size])
        ]
        if not routed or len(episode.by_channel) <= sum(map(bool, outlook.shapes)):
            return None
        restarts = ending is Sign.End and episodes.restarts[index]
        if (ending is Sign.Pause and not episode.may_pause()) or (restarts and episode.live_images()):
            return None
        if ending is Sign.Next:
            episode.pass_time(episodes.start(index + 1))
        progress = follow(outlook.belief, episode.evidence(ending))
        after = first_outlook(episodes.upgrades[index + 1]) if restarts else episode.handed_on(progress)[0]
        kept = progress.passage.kept
        keep = (
            itemgetter(*kept)
            if len(kept) > 1
            else itemgetter(slice(kept[0], kept[0] + 1) if kept else slice(0))
        )
        is_at_once = len(progress.judgements) == 1 and not (outlook.belief.pending or progress.belief.pending)
        at_once = self._pattern(episode, progress.judgements[0], instance) if is_at_once else None
        other_number = routed[0].number if other_size else 0
        return _Known(
            self._number_of(after), keep, other_number, other_size, at_once, progress.judgements, {}, outlook,
            not progress.passage.held,
        )  # fmt: skip

    def _pattern(self, episode: Episode, judgement: Judgement, instance: Instance) -> Pattern:
        self._patterns.append(pattern := Pattern(episode, judgement, self._episodes.orders_of(instance[0])))
        return pattern

    def _number_of(self, outlook: Outlook) -> int:
        if (number := self._outlook_numbers.setdefault(outlook, len(self._outlooks))) == len(self._outlooks):
            self._outlooks.append(outlook)
            self._may_roll_back.append(outlook.may_roll_back)
        return number
