"""A path of the model as what happened: calls, phases, causes, and the packets that the recorder missed."""

from typing import NamedTuple

from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.analysis.check.path import Leg
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.capture.events import Call, Descriptor, Event, Return, Spawn
from flyology_scapy.model.state import LATEST, CoordinatorState
from flyology_scapy.model.steps import Act, Deed, Label, Mark
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import Command, Operation, Phase
from flyology_scapy.protocol.wire import Compensation, Kind, Sender
from flyology_sim.hosts.journal import Transition
from flyology_sim.replay.cues import Anchor, cues_of
from flyology_sim.replay.past import operation_in, past_of
from flyology_sim.replay.tracks import Track, TrackPacket

BEFORE, AT, AFTER = range(3)
Rank = tuple[int, int]  # a record's order, and BEFORE, AT or AFTER
Unrecorded = Call | Return | Transition | Mark | Deed | TrackPacket

_BEGUN_BY: dict[int, Operation] = {
    Kind.Start_Canary_Message: Operation.Begin_Canary,
    Kind.Cancel_Message: Operation.Cancel,
    Kind.Promote_Message: Operation.Promote,
}


class Happening(NamedTuple):
    """Something that no record shows. `state` is the coordinator's after it.

    `Deed.Spawn` says which image an operation starts, and a packet is an assumed one.
    """

    rank: Rank
    time_ns: int
    what: Unrecorded
    track: Track | None
    state: CoordinatorState
    episode: Episode


class Narrator:
    """Takes one path, a leg at a time. `spawned` has the images whose start is recorded or assumed."""

    def __init__(self, authority: Authority, spawned: set[Track]) -> None:
        self.happenings: list[Happening] = []
        self._authority, self._spawned = authority, spawned
        self._operation: Operation | None = None

    def tell(self, leg: Leg, images: dict[int, Track], following: Place | None) -> None:
        episode, route = leg
        assert episode.first and episode.last
        self._episode, self._images = episode, images
        self._place, self._side, self._state = episode.began or episode.first, BEFORE, route.entry
        own = images.get(LATEST)
        self._authority = (own and own.authority) or self._authority
        # Where the recorder sees no spawn, the observation of it has the place of the Hello that follows.
        lacks_spawn = bool(episode.began) and own not in self._spawned
        if not self.happenings:
            self._tell_past(leg)
        if own and episode.began:
            self._start(own)
        places = (*episode.places, following or episode.last)
        for anchor, what, self._state in cues_of(route):
            self._place, self._side = places[anchor.observation], AFTER if anchor.is_after else BEFORE
            if lacks_spawn and anchor == Anchor(0, True):
                self._side = BEFORE
            elif following is None and anchor.observation == len(episode.places):
                self._side = AFTER
            if what is None:
                self._return()
            elif type(what) is Transition:
                self._add(what)
            elif type(what) is Mark:
                self._mark(what)
            elif type(what) is Act:
                self._assume(what)

    def _tell_past(self, leg: Leg) -> None:
        """Each earlier image's start in turn, then any drain under way, then the operation in progress."""
        episode, entry = leg.episode, leg.route.entry
        first = next((step for stretch in leg.route.stretches for step in stretch.steps), None)
        drains: list[Act] = []
        in_progress = operation_in(entry)
        for track in set(self._images.values()) - self._spawned:
            earliest = track.packets[0]
            self._place = min(self._place, Place(earliest.order, earliest.time_ns, earliest.file, 0))
        for number, track in sorted(self._images.items(), key=lambda item: item[1].authority or ()):
            if track in self._spawned or (number == LATEST and episode.began):
                continue
            self._call(Operation.Start_Upgrade)
            self._start(track)
            slot = entry.slot_of(number)
            for act in past_of(number, None if slot is None else entry.slots[slot]):
                if first and act == first.act:  # the entry is already past the route's first step
                    continue
                if act.kind == Kind.Drain_Message or (drains and drains[-1].image == number):
                    drains.append(act)
                else:
                    is_inner = act.kind == Kind.Cancel_Message and in_progress is Operation.Begin_Canary
                    self._call(_BEGUN_BY.get(act.kind) if not is_inner else None)
                    self._assume(act)
        if episode.began:
            self._place = episode.began
            self._call(Operation.Rollback_To_Previous if entry.is_rolling_back else Operation.Start_Upgrade)
            self._add(Transition(Phase.Stable, Command.Start_Upgrade, Phase.Starting))
        elif entry.is_closed:  # the route begins with a crash
            self._operation = None
        elif entry.plan is None:
            self._return()
        elif in_progress is not self._operation:
            self._call(in_progress)
        for act in drains:
            self._assume(act)

    def _add(self, what: Unrecorded, track: Track | None = None) -> None:
        rank = self._place.order, self._side
        self.happenings.append(Happening(rank, self._place.time_ns, what, track, self._state, self._episode))

    def _call(self, operation: Operation | None) -> None:
        if operation:
            self._operation, self._called_in = operation, self._state
            self._add(Call(*self._authority, operation))

    def _return(self) -> None:
        if self._operation:
            # A Shutdown leaves the compensation as it was, which the model has no need to remember.
            shown = self._called_in if self._operation is Operation.Shutdown else self._state
            compensation = shown.compensation or Compensation.Compensation_Pending
            self._add(Return(*self._authority, self._operation, self._state.phase, compensation))
        self._operation = None

    def _mark(self, mark: Mark) -> None:
        if mark.label is Label.Found_Dead and self._operation is None:
            self._call(Operation.Snapshot)
        elif mark.label is Label.Initialized and self._operation is Operation.Rollback_To_Previous:
            self._take_back_rollback(mark)
            return
        if mark.label is Label.Called:
            self._call(Operation(mark.detail))
        else:
            self._add(mark, self._images.get(mark.image))

    def _take_back_rollback(self, initialized: Mark) -> None:
        """Its provision shows that it was a Shutdown, an Initialize and a first start."""
        happenings, self._operation = self.happenings, Operation.Start_Upgrade
        start = called = len(happenings) - 1
        while type(happenings[called].what) is not Call:
            called -= 1
            if type(what := happenings[called].what) is Transition and what.after is Phase.Starting:
                start = called
        happenings[called] = happenings[called]._replace(what=Call(*self._authority, Operation.Shutdown))
        shut = Return(*self._authority, Operation.Shutdown, Phase.Stable, Compensation.Not_Required)
        happenings[start:start] = (
            happenings[start]._replace(what=each, state=CoordinatorState())
            for each in (shut, initialized, Call(*self._authority, Operation.Start_Upgrade))
        )

    def _start(self, track: Track) -> None:
        assert track.authority
        if self._operation not in (Operation.Start_Upgrade, Operation.Rollback_To_Previous):
            self._call(Operation.Start_Upgrade)
        self._add(Deed.Spawn, track)
        if track not in self._spawned:
            self._spawned.add(track)
            self._add_packet(track, Sender.Coordinator, Spawn(*track.authority, 0, b""))

    def _assume(self, act: Act) -> None:
        if track := self._images.get(act.image):
            item = track.healthy_frame(Kind(act.kind), act.sequence) if act.kind else Descriptor()
            self._add_packet(track, Sender.Agent if act.deed is Deed.Reply else Sender.Coordinator, item)

    def _add_packet(self, track: Track, sender: Sender, item: bytes | Event) -> None:
        order, time_ns, file, _ = self._place
        self._add(TrackPacket(order, time_ns, file, 0, sender, item, track), track)
