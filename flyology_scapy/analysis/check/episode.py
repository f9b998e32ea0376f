"""One coordinator's records, from the start of a transaction up to the start of its next."""

from functools import cache
from typing import NamedTuple

from flyology_scapy.analysis.check.observations import ENDINGS, Observation, Sign
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.seen_image import ImageShape, SeenImage
from flyology_scapy.analysis.check.tracker import Belief, Evidence, Progress, Snapshot, passage
from flyology_scapy.capture.events import Event, Operation, Return, Task, authority_of
from flyology_scapy.capture.records import Record, Recorder
from flyology_scapy.model.beginnings import LONG_PAST, before_spawn
from flyology_scapy.model.sight import ABILITIES, FILTERABLE, Sight
from flyology_scapy.model.silence import has_clock, may_be_silence
from flyology_scapy.model.state import LATEST
from flyology_scapy.model.steps import Deed
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.wire import Kind

# Several times what real peers can give. Later frames meet only the channel's rules.
MAXIMUM_OBSERVATIONS = 400

_SHOWS = {Sign.Close: Deed.Close, Sign.Handoff: Deed.Handoff}
_ONCE_EACH = frozenset({Sign.Close, Sign.Crash, *ENDINGS})
_SILENCES = (Observation(Sign.No_Clock), Observation(Sign.Silence))


class Outlook(NamedTuple):
    """All that a coordinator's next episode is judged by, apart from who its images are.

    An image that is only retained has no shape. `unshown` has what its recorder may have been told to skip.
    """

    belief: Belief
    shapes: tuple[ImageShape | None, ...] = ()
    unshown: frozenset[Deed] = FILTERABLE
    met_late: tuple[int, ...] = ()

    @property
    def may_roll_back(self) -> bool:
        return any(state.is_rolling_back for state in self.belief.states)


def first_outlook(upgrade: int) -> Outlook:
    """As this upgrade begins, with nothing known of those before it."""
    return _after_unseen(min(upgrade - 1, LONG_PAST))


@cache
def _after_unseen(earlier: int) -> Outlook:
    return Outlook(Belief(before_spawn(earlier)))


class Episode:
    """`images` has them by their numbers in the model."""

    began: Place | None = None  # None if the capture lacks the start of the transaction
    snapshot: tuple[Place, Return] | None = None
    skipped = range(0)  # the upgrade ids before it that left no trace

    def __init__(self, recorder: Recorder, outlook: Outlook, identities: tuple[bytes, ...]) -> None:
        self.recorder, self.outlook = recorder, outlook
        remembered = enumerate(zip(identities, outlook.shapes, strict=True), 1)
        self.images = {number: SeenImage.recalled(*each, number) for number, each in remembered}
        self.by_channel = {
            image.id: image
            for image, shape in zip(self.images.values(), outlook.shapes, strict=True)
            if shape
        }
        self.met_late = list(outlook.met_late)
        self.observations: list[Observation] = []
        self.places: list[Place] = []  # of each observation
        self.first: Place | None = None
        self.last: Place | None = None
        self._time_ns: int | None = None

    def begin(self, channel: int, place: Place, has_spawn: bool) -> None:
        self.began = place
        self.images[LATEST] = self.by_channel[channel] = SeenImage(channel, LATEST)
        if not has_spawn:
            self._observe(Observation(Sign.Spawn), place)

    def miss_start(self, place: Place) -> None:
        """The first frames of the transaction are not in the capture."""
        self._observe(Observation(Sign.Commands_Missed), place)
        self._observe(Observation(Sign.Replies_Missed), place)

    def meet(self, channel: int, is_latest: bool) -> None:
        """An image whose start the capture lacks."""
        number = max(self.images, default=0) + 1
        if is_latest and (earlier := self.images.get(LATEST)):
            earlier.number, self.images[number] = number, earlier
            self.observations = [
                each._replace(image=number) if each.image == LATEST and each not in _SILENCES else each
                for each in self.observations
            ]
        if not is_latest or LATEST in self.images:
            self.met_late.append(number)
        number = LATEST if is_latest else number
        self.images[number] = self.by_channel[channel] = SeenImage(channel, number)

    def add(self, record: Record, event: Event | None, place: Place) -> None:
        self.first, self.last = self.first or place, place
        seen = None
        if type(event) is Return:
            self._returned(place, event)
        elif image := self.by_channel.get(record.channel):
            if record.is_event:
                seen = image.event(place, record.sender, event)
            else:
                seen = image.frame(place, record.sender, record.data)
            if seen and seen.kind is Kind.Provision and self.outlook.may_roll_back:
                alike = (
                    each.number for each in self.images.values() if each.provision in (b"", image.provision)
                )
                seen = seen._replace(alike=tuple(sorted(alike)))
        if type(event) is not Task:  # tasks come and go while the coordinator waits
            self.pass_time(place, is_timed=seen is None or seen.is_timed)
        if seen and seen.sign is Sign.Anyones_Kill and ABILITIES[self.recorder].is_inside_images:
            self._allow_for_a_stalled_tap(seen.image)
        if seen:
            self._observe(seen, place)

    def _allow_for_a_stalled_tap(self, image: int) -> None:
        """A tap that is stopped with its image, or slow to start, records no command before the kill."""
        own = [
            at for at, each in enumerate(self.observations) if each.image == image and each not in _SILENCES
        ]
        if own and (len(own) == 1 or _SILENCES[True] in self.observations[own[-1] :]):
            self.observations.insert(own[-1] + 1, Observation(Sign.Commands_Missed, image))
            self.places.insert(own[-1] + 1, self.places[own[-1]])

    def pass_time(self, place: Place, is_timed: bool = True) -> None:
        earlier_ns, self._time_ns = self._time_ns, place.time_ns
        if earlier_ns is None:
            if self.began is None and LATEST not in self.images:  # it has been paused
                self._observe(_SILENCES[False], place)
        elif is_timed and may_be_silence(earlier_ns, place.time_ns) and self._follows_a_record:
            self._observe(_SILENCES[has_clock(earlier_ns, place.time_ns)], place)

    @property
    def _follows_a_record(self) -> bool:
        return bool(self.observations) and self.observations[-1] not in _SILENCES

    def _observe(self, seen: Observation, place: Place) -> None:
        if len(self.observations) < MAXIMUM_OBSERVATIONS or seen.sign in _ONCE_EACH:
            at = len(self.observations) - 2 * self._is_late_death(seen)
            self.observations.insert(at, seen)
            self.places.insert(at, place)

    def _is_late_death(self, seen: Observation) -> bool:
        """The coordinator kills at once after a close, so another's signal came first. No clock says so."""
        if seen.sign is not Sign.Signal:
            return False
        before = [each[:2] for each in self.observations[-2:]]
        return before == [(Sign.Close, seen.image), (Sign.No_Clock, LATEST)]

    def _returned(self, place: Place, snapshot: Return) -> None:
        """Our own coordinator records its snapshots. The first terminal one counts, or else the last."""
        image = self.images.get(LATEST)
        is_settled = self.snapshot and self.snapshot[1].phase in TERMINAL
        is_ours = image and authority_of(snapshot) == image.channel.authority
        if is_ours and not is_settled and snapshot.phase is not Phase.Stable:
            self.snapshot = place, snapshot

    @property
    def unshown(self) -> frozenset[Deed]:
        unshown = self.outlook.unshown
        if not ABILITIES[self.recorder].may_be_filtered:
            return frozenset()
        return unshown and unshown - {_SHOWS[each.sign] for each in self.observations if each.sign in _SHOWS}

    @property
    def sight(self) -> Sight:
        unwatched = frozenset(each.number for each in self.by_channel.values() if not each.is_watched)
        return Sight(self.recorder, self.unshown, unwatched)

    def evidence(self, ending: Sign) -> Evidence:
        snapshot = None
        if self.snapshot and (shown := self.snapshot[1]).phase in TERMINAL:
            snapshot = Snapshot(
                shown.phase, shown.compensation, shown.operation is Operation.Rollback_To_Previous
            )
        observations = (*self.observations, Observation(ending))
        sight = self.sight
        if sight.abilities.is_inside_images:
            sight = sight._replace(misses_upgrade={Sign.Gap: True, Sign.Next: False}.get(ending))
        return Evidence(sight, observations, tuple(self.met_late), snapshot)

    def live_images(self) -> list[SeenImage]:
        return [image for image in self.by_channel.values() if image.channel.authority and not image.is_over]

    def may_pause(self) -> bool:
        """It has an outcome, and no image is left that could settle a doubt, or no doubt is left."""
        belief = self.outlook.belief
        if not belief.states:
            return False
        through = passage(belief.states, self.evidence(Sign.Pause))
        if any(state.is_undecided for state in through.exits):
            return False
        return not through.held or (through.judged(through.exits)[1] and not belief.pending)

    def handed_on(self, progress: Progress) -> tuple[Outlook, tuple[bytes, ...]]:
        """What the next episode starts from."""
        through = progress.passage
        images = [self.images[number] for number in through.kept]
        shapes = tuple(image.shape if image.number in through.held else None for image in images)
        return Outlook(progress.belief, shapes, self.unshown), tuple(image.identity for image in images)
