"""The checker: give each record to its image, and each image to its coordinator. It alone makes findings."""

from collections.abc import Iterable

from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.lineage import Lineage, Results
from flyology_scapy.analysis.check.resting import Rest, freeze, thaw
from flyology_scapy.analysis.check.results import Finding, Place
from flyology_scapy.capture.events import (
    Call,
    Event,
    Hole,
    Return,
    Running,
    Spawn,
    SpawnFailed,
    authority_of,
    decode_common_event,
)
from flyology_scapy.capture.records import ORIGIN_SHIFT, Record
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender

# Past these, the one heard from longest ago is judged as if the capture had ended for it.
MAXIMUM_BUSY_COORDINATORS = 20_000
MAXIMUM_IDLE_COORDINATORS = 100_000
MAXIMUM_LOOSE_CHANNELS = 2_000

Key = tuple[int, int]  # a coordinator: its process's origin, and its id

_HELLO = bytes([Kind.Hello])
_OPERATORS, _SPAWNS = (Call, Return), (Spawn, SpawnFailed)


class Checker:
    """Feed records in order, then `finish`. Results appear in `results` as they are settled."""

    def __init__(self) -> None:
        self.results = Results()
        self.routes: dict[int, Key] = {}
        self.idle: dict[Key, Rest] = {}
        self._busy: dict[Key, Lineage] = {}
        self._images: dict[int, tuple[Image, Lineage]] = {}
        # Channels that have not shown an authority yet, and candidates that a later upgrade overlapped.
        self.nameless: dict[int, Image] = {}
        self._overlapped: dict[int, Lineage] = {}

    def feed_all(self, records: Iterable[Record], orders: Iterable[int]) -> None:
        for record, order in zip(records, orders, strict=False):
            self.feed(record, order)

    def feed(self, record: Record, order: int) -> None:
        time_ns, channel, sender, is_event, data, number, file = record
        place = tuple.__new__(Place, (order, time_ns, file, number))
        event = decode_common_event(data) if is_event else None
        if event and isinstance(event, _OPERATORS):
            self._operator(place, channel, event)
            return
        if authority := self.begun_by(record, event):
            self._begin(place, channel, authority)
        known = self._images.get(channel) or self._known(channel)
        if known is None:
            self._unplaced(place, record, event)
            return
        image, lineage = known
        if is_event:
            image.event(place, sender, event)
        else:
            image.frame(place, sender, data)
        if lineage.attempt:
            lineage.attempt.end = place
            if image.state is State.Drained:
                self._settle_if_shut_down(lineage)

    def finish(self) -> None:
        for lineage in (*self._overlapped.values(), *self._busy.values()):
            self._end(lineage)
        for image in self.nameless.values():
            self._report_nameless(image)

    def begun_by(self, record: Record, event: Event | None) -> Authority | None:
        """The transaction that this record begins, if it begins one."""
        if record.is_event:
            return authority_of(event) if isinstance(event, _SPAWNS) else None
        if not record.data.startswith(_HELLO, KIND_OFFSET):
            return None
        status, hello = decode(record.data)
        if status or hello.sequence != 1 or record.sender is not Sender.Coordinator:
            return None
        if known := self._known(record.channel):
            image = known[0]
            is_reused = image.is_over and (Kind.Hello in image.sent or not image.spawned)
            if not is_reused and (image.spawned or image.channel.authority == hello.authority):
                return None
        return None if record.channel in self.nameless else hello.authority

    def settle_before(self, key: Key, upgrade: int) -> Lineage:
        """Close the books as this upgrade begins. Ids only rise, so a lower one means a restart."""
        lineage = self._lineage(key)
        if upgrade <= lineage.latest_upgrade:
            self._end(lineage)
            self._busy[key] = lineage = Lineage(self.results)
            return lineage
        if attempt := lineage.attempt:
            attempt.image.assume_promotion_was_missed()
            if _may_be_running(attempt.image):
                self._set_aside(lineage)
        before = lineage.images
        lineage.settle(continued=True)
        self._forget(before, lineage)
        return lineage

    def awake(self, key: Key) -> Lineage | None:
        return self._busy.get(key)

    def rest_of(self, key: Key) -> Rest | None:
        """Put a coordinator to rest, if it is between transactions and still owns its channel."""
        lineage = self._busy.get(key)
        rest = freeze(lineage) if lineage else self.idle.get(key, Rest())
        if rest is None or (rest.channel is not None and self.routes.get(rest.channel) != key):
            return None
        if lineage:
            for image in lineage.images:
                self._unroute(image)
            del self._busy[key]
            self.put_to_rest(key, rest)
        return rest

    def put_to_rest(self, key: Key, rest: Rest) -> None:
        self._drop_rest(key)
        self.idle[key] = rest
        if (channel := rest.channel) is not None:
            self.routes[channel] = key
        if len(self.idle) > MAXIMUM_IDLE_COORDINATORS:
            for oldest in list(self.idle)[: len(self.idle) // 8]:
                self._drop_rest(oldest)

    def _drop_rest(self, key: Key) -> Rest | None:
        rest = self.idle.pop(key, None)
        if rest and (channel := rest.channel) is not None and self.routes.get(channel) == key:
            del self.routes[channel]
        return rest

    def _lineage(self, key: Key) -> Lineage:
        """The coordinator, awake, and now the one heard from last."""
        lineage = self._busy.pop(key, None)
        if lineage is None:
            if len(self._busy) >= MAXIMUM_BUSY_COORDINATORS:
                self._make_room()
            rest = self.idle.get(key, Rest())
            still_routed = self.routes.get(rest.channel or 0) == key
            self._drop_rest(key)
            lineage = thaw(rest, self.results)
            if lineage.active and still_routed:
                self._route(lineage.active, key, lineage)
        self._busy[key] = lineage
        return lineage

    def _make_room(self) -> None:
        for oldest in list(self._busy)[: len(self._busy) // 8]:
            if self.rest_of(oldest) is None:
                self._end(self._busy.pop(oldest))

    def _known(self, channel: int) -> tuple[Image, Lineage] | None:
        if channel not in self._images and channel in self.routes:
            self._lineage(self.routes[channel])
        return self._images.get(channel)

    def _begin(self, place: Place, channel: int, authority: Authority) -> None:
        key = (channel >> ORIGIN_SHIFT, authority.coordinator)
        lineage = self.settle_before(key, authority.upgrade)
        image = Image(channel, place)
        lineage.begin(authority, image)
        self._route(image, key, lineage)

    def _operator(self, place: Place, channel: int, event: Call | Return) -> None:
        lineage = self._busy.get((channel >> ORIGIN_SHIFT, event.coordinator))
        if lineage and isinstance(event, Return):
            lineage.returned(place, event)

    def _unplaced(self, place: Place, record: Record, event: Event | None) -> None:
        """A record on a channel whose beginning is not in the capture, or whose image is long gone."""
        image = self.nameless.pop(record.channel, None)
        if image is None:
            if event is not None and not isinstance(event, Hole | Running):
                return
            image = Image(record.channel, place)
        if record.is_event:
            image.event(place, record.sender, event)
        else:
            image.frame(place, record.sender, record.data)
        # Only its next record tells a running candidate from the serving image.
        if (authority := image.channel.authority) is None or isinstance(event, Running):
            self.nameless[record.channel] = image
            if len(self.nameless) > MAXIMUM_LOOSE_CHANNELS:
                self._report_nameless(self.nameless.pop(next(iter(self.nameless))))
            return
        key = (record.channel >> ORIGIN_SHIFT, authority.coordinator)
        lineage = self._lineage(key)
        if authority.upgrade > lineage.latest_upgrade > 0 and not image.is_retiring:
            lineage = self.settle_before(key, authority.upgrade)
        before = lineage.images
        lineage.join(authority, image)
        self._route(image, key, lineage)
        self._forget(before, lineage)

    def _set_aside(self, lineage: Lineage) -> None:
        """Its candidate ended unseen, or will prove that two upgrades overlap: judge it later, alone."""
        alone = lineage.split_off()
        image = alone.images[0]
        if self._images.get(image.id, (None,))[0] is image:
            self._images[image.id] = image, alone
        self._overlapped[image.first.order] = alone
        if len(self._overlapped) > MAXIMUM_LOOSE_CHANNELS:
            self._end(self._overlapped.pop(next(iter(self._overlapped))))

    def _settle_if_shut_down(self, lineage: Lineage) -> None:
        before = lineage.images
        lineage.settle_if_shut_down()
        if not lineage.attempt:
            self._forget(before, lineage)

    def _end(self, lineage: Lineage) -> None:
        before = lineage.images
        lineage.finish()
        self._forget(before, lineage)

    def _report_nameless(self, image: Image) -> None:
        self.results.findings += (
            Finding(p, breach.rule, None, breach.message) for p, breach in image.breaches
        )

    def _route(self, image: Image, key: Key, lineage: Lineage) -> None:
        self._images[image.id], self.routes[image.id] = (image, lineage), key

    def _unroute(self, image: Image) -> None:
        if self._images.get(image.id, (None,))[0] is image:  # else a later image has taken its channel id
            del self._images[image.id], self.routes[image.id]

    def _forget(self, before: list[Image], lineage: Lineage) -> None:
        remaining = lineage.images
        for image in before:
            if image not in remaining:
                self._unroute(image)


def _may_be_running(image: Image) -> bool:
    return not (
        image.is_over or image.refusal or image.failure or image.drains or image.state is State.Active
    )
