"""Give each record to its coordinator's episode, and each finished episode to the tracker."""

from collections.abc import Callable, Iterable
from functools import partial

from flyology_scapy.analysis.check.episode import Episode, Outlook, first_outlook
from flyology_scapy.analysis.check.explanations import explain, explain_nameless
from flyology_scapy.analysis.check.followed import UNKNOWN, Followed, Key, Sighting, key_for, sighting_of
from flyology_scapy.analysis.check.judgement import Judgement
from flyology_scapy.analysis.check.observations import Sign
from flyology_scapy.analysis.check.results import Result
from flyology_scapy.analysis.check.tracker import Belief, follow
from flyology_scapy.analysis.check.twins import Twins
from flyology_scapy.capture.events import (
    Call,
    Event,
    Return,
    Spawn,
    SpawnFailed,
    authority_of,
)
from flyology_scapy.capture.records import Record
from flyology_scapy.errors import FlysharkError
from flyology_scapy.model.beginnings import LONG_PAST, anywhere, as_previous_image
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender

MAXIMUM_BUSY_COORDINATORS = 20_000  # past this the capture is refused
MAXIMUM_IDLE_COORDINATORS = 100_000  # past this the oldest are forgotten, as if the capture began later
MAXIMUM_TWINS = 8
MAXIMUM_NAMELESS_CHANNELS = 2_000
_MAXIMUM_IMAGES = 8  # of one episode. A coordinator holds two

Closed = Callable[[Followed, Episode, Sign], object]

_HELLO = bytes([Kind.Hello])


class Checker:
    """Feed records in order, then `finish`. Results appear in `results` as they are settled."""

    def __init__(self, closed: Closed | None = None) -> None:
        """`closed` is told of each episode as it goes to the tracker."""
        self.results: list[Result] = []
        self.routes: dict[int, Followed] = {}
        self.nameless: dict[int, list[Sighting]] = {}  # channels that have not shown an authority yet
        self._coordinators: dict[Key, list[Followed]] = {}  # several where they share an id
        self._busy: dict[Followed, None] = {}
        self._twins = Twins(self.routes, partial(self._take, is_held=True))
        self.key_of = self._twins.key_of
        self._closed = closed

    def feed_all(self, records: Iterable[Record], orders: Iterable[int]) -> None:
        for sighting in map(sighting_of, records, orders):
            if not (self._twins.waiting and self._twins.holds(sighting)):
                self._take(sighting)

    def finish(self) -> None:
        self._twins.release_all()
        for followed in list(self._busy):
            self.end(followed)
        self.results += map(explain_nameless, self.nameless.values())

    def _take(self, sighting: Sighting, is_held: bool = False) -> None:
        record, event, place = sighting
        if isinstance(event, Call | Return):
            twins = self._coordinators.get(key_for(record, event.coordinator), ())
            followed = twins[-1] if twins and twins[-1].episode else None
        elif authority := self.begun_by(record, event):
            if not (is_held or self.is_alone(key := key_for(record, authority.coordinator))):
                self._twins.hold_start(key, sighting)
                return
            followed = self._begin(sighting, authority)
        else:
            followed = self.routes.get(record.channel) or self._meet(sighting)
        if followed:
            (followed.episode or self._wake(followed)).add(record, event, place)
            followed.file = record.file

    def begun_by(self, record: Record, event: Event | None) -> Authority | None:
        """The transaction that this record begins, if it begins one."""
        if record.is_event:
            return authority_of(event) if isinstance(event, Spawn | SpawnFailed) else None
        if not record.data.startswith(_HELLO, KIND_OFFSET):
            return None
        status, hello = decode(record.data)
        if status or hello.sequence != 1 or record.sender is not Sender.Coordinator:
            return None
        if followed := self.routes.get(record.channel):
            image = self._wake(followed).by_channel[record.channel]
            is_reused = image.is_over and (
                image.channel.expected[Sender.Coordinator] != 1 or not image.is_watched
            )
            if not is_reused and (image.is_watched or image.channel.authority == hello.authority):
                return None
        return hello.authority

    def is_alone(self, key: Key) -> bool:
        return len(self._coordinators.get(key, ())) <= 1

    def open(self, key: Key, upgrade: int, start: Callable[[], Sighting]) -> Followed:
        """The coordinator that begins this upgrade, with its last episode closed."""
        if not (twins := self._coordinators.get(key)):
            return _opened(self._new(key), upgrade, first_outlook(upgrade))
        if twins[-1].is_opened:
            return twins[-1]
        followed = self._twins.owner(twins, upgrade, start()) if len(twins) > 1 else None
        continues = followed is not None
        if followed is None:
            earlier = [each for each in twins if each.latest_upgrade < upgrade]
            followed = max(earlier[::-1], key=lambda each: each.latest_upgrade, default=None)
            continues = followed is not None and followed.latest_upgrade + 1 == upgrade
        if followed and continues and not followed.is_only_announced:
            self._wake(followed).pass_time(start().place)
            self._close(followed, Sign.Next)
        else:
            followed = self._restart(key, followed, upgrade)
            followed.outlook = followed.outlook._replace(belief=first_outlook(upgrade).belief)
        twins.remove(followed)
        twins.append(followed)
        return _opened(followed, upgrade, followed.outlook)

    def _new(self, key: Key) -> Followed:
        self._forget_idle()
        self._coordinators.setdefault(key, []).append(followed := Followed(key))
        return followed

    def _restart(self, key: Key, followed: Followed | None, upgrade: int) -> Followed:
        """Follow a coordinator afresh: it is new, or its ids skipped ahead, or they went back."""
        twins = self._coordinators.get(key, [])
        skipped, kept = range(0), (UNKNOWN, tuple[bytes, ...]())
        if followed:
            # With its images all gone, a coordinator may have been initialized again, with any ids.
            may_be_new = not followed.live_images() and followed.current().sight.sees_every_start
            if not (followed.began_late or may_be_new):
                skipped = range(followed.latest_upgrade + 1, upgrade)
            kept = self._close_before_gap(followed)
        elif followed := next((each for each in twins if not each.live_images()), None):
            self.end(followed)
        else:
            followed = self._new(key)
            if len(twins) > MAXIMUM_TWINS:
                self.end(twins.pop(0))
        followed.skipped = skipped
        self.rest(followed, *kept)
        return followed

    def _close_before_gap(self, followed: Followed) -> tuple[Outlook, tuple[bytes, ...]]:
        """All that outlasts the gap is the active image."""
        active = followed.live_images()[:1]
        if not followed.is_only_announced:
            self._wake(followed)
            self._close(followed, Sign.Gap)
            states = followed.outlook.belief.states
            numbers = {state.slots[state.active].image for state in states if state.active is not None}
            active = [image for image in followed.live_images() if image.number in numbers][:1]
        outlook = UNKNOWN._replace(shapes=tuple(image.shape for image in active), met_late=(1,) * len(active))
        return outlook, tuple(image.identity for image in active)

    def _begin(self, sighting: Sighting, authority: Authority) -> Followed:
        record, _, place = sighting
        followed = self.open(key_for(record, authority.coordinator), authority.upgrade, lambda: sighting)
        episode = self._wake(followed)
        episode.skipped, followed.skipped, followed.is_opened = followed.skipped, range(0), False
        episode.begin(record.channel, place, has_spawn=record.is_event)
        self.routes[record.channel] = followed
        for earlier in () if record.is_event else self.nameless.pop(record.channel, ()):
            episode.add(*earlier)
        return followed

    def _meet(self, sighting: Sighting) -> Followed | None:
        """A record on a channel whose beginning is not in the capture, or whose image is long gone."""
        record, authority = sighting.record, sighting.authority
        twins = self._coordinators.get(key := key_for(record, authority.coordinator), []) if authority else []
        followed = twins[-1] if twins else None
        if authority is None or (followed and len(followed.current().images) > _MAXIMUM_IMAGES):
            if len(kept := self.nameless.setdefault(record.channel, [])) < _MAXIMUM_IMAGES:
                kept.append(sighting)
            if len(self.nameless) > MAXIMUM_NAMELESS_CHANNELS:
                self.results.append(explain_nameless(self.nameless.pop(next(iter(self.nameless)))))
            return None
        is_next = followed and not followed.began_late and authority.upgrade == followed.latest_upgrade + 1
        if is_next and not record.is_event and record.channel not in self.nameless:
            followed = self._begin(sighting, authority)
            followed.current().miss_start(sighting.place)
            return followed
        is_latest = followed is None or authority.upgrade > followed.latest_upgrade
        if followed is None or (
            is_latest and not (followed.began_late and len(followed.current().images) == 1)
        ):
            followed = self._restart(key, followed, authority.upgrade)
            self._wake(followed).skipped, followed.skipped = followed.skipped, range(0)
        episode = self._wake(followed)
        episode.meet(record.channel, is_latest)
        if is_latest:
            followed.latest_upgrade = authority.upgrade
        self.routes[record.channel] = followed
        for earlier in self.nameless.pop(record.channel, ()):
            episode.add(*earlier)
        return followed

    def _wake(self, followed: Followed) -> Episode:
        self._busy[followed] = None
        if len(self._busy) > MAXIMUM_BUSY_COORDINATORS:
            for each in list(self._busy):
                if each is not followed:
                    self.pause(each)
            if len(self._busy) > MAXIMUM_BUSY_COORDINATORS * 0.9:
                raise too_many_coordinators()
        followed.episode = followed.current()
        return followed.episode

    def pause_all(self, key: Key) -> None:
        for followed in self._coordinators.get(key, ()):
            self.pause(followed)

    def pause(self, followed: Followed) -> None:
        """Close its episode early, to save memory, if nothing later can change what it shows."""
        if followed.episode and followed.episode.may_pause():
            self._close(followed, Sign.Pause)

    def end(self, followed: Followed) -> None:
        if followed.episode and not followed.is_only_announced:
            self._close(followed, Sign.End)
        self.rest(followed, UNKNOWN, ())

    def _close(self, followed: Followed, ending: Sign) -> None:
        episode = followed.current()
        if not episode.outlook.belief.states:  # it began in the middle of a transaction
            states = anywhere(min(followed.latest_upgrade - 1, LONG_PAST))
            if len(episode.images) == 1:
                states |= as_previous_image(min(followed.latest_upgrade, LONG_PAST))
            episode.outlook = episode.outlook._replace(belief=Belief(states))
        if self._closed:
            self._closed(followed, episode, ending)
        progress = follow(episode.outlook.belief, episode.evidence(ending))
        pending = (*followed.pending, episode)
        for judged, judgement in zip(pending, progress.judgements, strict=False):
            self.report(followed.key, judged, judgement)
        followed.pending = pending[len(progress.judgements) :]
        self.rest(followed, *episode.handed_on(progress))

    def report(self, key: Key, episode: Episode, judgement: Judgement) -> None:
        self._twins.require_fit(key, judgement)
        self.results.append(explain(episode, judgement))

    def rest(self, followed: Followed, outlook: Outlook, identities: tuple[bytes, ...]) -> None:
        """It is between two episodes, and only the images that it may still hold are routed to it."""
        for channel in followed.channels():
            if self.routes.get(channel) is followed:
                del self.routes[channel]
        followed.episode, followed.outlook, followed.identities = None, outlook, identities
        for channel in followed.channels():
            self.routes.setdefault(channel, followed)  # else a later image has taken its channel id
        self._busy.pop(followed, None)

    def _forget_idle(self) -> None:
        if len(self._coordinators) > MAXIMUM_IDLE_COORDINATORS + MAXIMUM_BUSY_COORDINATORS:
            for key in list(self._coordinators)[: MAXIMUM_IDLE_COORDINATORS // 8]:
                if not any(each.episode or each.is_opened for each in self._coordinators[key]):
                    for followed in self._coordinators.pop(key):
                        self.end(followed)


def too_many_coordinators() -> FlysharkError:
    return FlysharkError(
        f"over the limit of {MAXIMUM_BUSY_COORDINATORS:,} coordinators in the middle of a transaction at "
        "once; check each host's capture by itself"
    )


def _opened(followed: Followed, upgrade: int, outlook: Outlook) -> Followed:
    followed.is_opened, followed.latest_upgrade, followed.outlook = True, upgrade, outlook
    return followed
