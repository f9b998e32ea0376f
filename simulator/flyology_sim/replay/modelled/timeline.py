"""The lines of a replay: packets, and between them the model's calls, phases, causes, faults and tasks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from heapq import merge
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from flyology_scapy.analysis.check.causes import phrase
from flyology_scapy.capture.events import Call, Return, Task
from flyology_scapy.model.steps import Label, Mark
from flyology_scapy.protocol.wire import Sender
from flyology_sim.hosts.journal import Item, Transition
from flyology_sim.replay.modelled.agents import InferredImage
from flyology_sim.replay.narration import AT, Rank
from flyology_sim.replay.reconstruction import Course, Reconstruction
from flyology_sim.replay.tracks import Track, TrackPacket

_HAZARDS = frozenset(label for label in Label if Label.Slot_Poisoned <= label <= Label.Orphaned)
# The others are told by a packet, a call, a return or the verdict.
_CAUSES = frozenset(
    {
        *(Label.Withdrew, Label.Lane_Ended, Label.Send_Failed, Label.Deadline_Passed, Label.Token_Fired),
        *(Label.Refused_Reply, Label.Bad_Exit, Label.Lane_Gone, Label.Found_Dead, Label.Drain_Skipped),
        *(Label.Finalized, Label.Initialized, Label.Lost),
    }
)


class Remark(NamedTuple):
    """A labelled step of the model, in the checker's words."""

    label: Label
    text: str

    @property
    def is_hazard(self) -> bool:
        return self.label in _HAZARDS


class Moment(NamedTuple):
    """One line of a replay, on the capture's clock. `packet` is its number, and 0 for what is inferred.

    `image` counts the capture's images from 1, and is 0 for the coordinator.
    """

    time_ns: int
    image: int
    sender: Sender
    item: Item | Remark
    packet: int
    channel: int


def moments_of(
    reconstruction: Reconstruction, images: Mapping[Track, InferredImage], ends: Mapping[tuple[int, int], int]
) -> Iterator[Moment]:
    """`ends` has the order at which a coordinator's lines stop."""
    packets = reconstruction.packets
    with_calls = {packet.track.coordinator for packet in packets if type(packet.item) is Call}
    with_tasks = {packet.track.coordinator for packet in packets if type(packet.item) is Task}
    before: dict[TrackPacket, list[Item]] = defaultdict(list)
    after: dict[TrackPacket, list[Item]] = defaultdict(list)
    for track, inferred in images.items():
        lacks_tasks = track.coordinator not in with_tasks
        for index, is_before, item in inferred.unseen:
            if lacks_tasks or type(item) is not Task:
                (before if is_before else after)[track.packets[index]].append(item)
    told = (
        _told(course, ends.get(key := course.first.coordinator), key in with_calls)
        for course in reconstruction.courses
    )
    shown = (
        each for each in packets if not ends or each.order < ends.get(each.track.coordinator, each.order + 1)
    )
    recorded = (((packet.order, AT), packet) for packet in shown)
    for _, line in merge(recorded, sorted(chain.from_iterable(told), key=itemgetter(0)), key=itemgetter(0)):
        if isinstance(line, Moment):
            yield line
            continue
        time_ns, number, channel = line.time_ns, line.track.number, line.track.channel
        for unseen in before.get(line, ()):
            yield Moment(time_ns, number, Sender.Agent, unseen, 0, channel)
        yield Moment(time_ns, number, line.sender, line.item, line.number, channel)
        for unseen in after.get(line, ()):
            yield Moment(time_ns, number, Sender.Agent, unseen, 0, channel)


def _told(course: Course, end: int | None, has_calls: bool) -> Iterator[tuple[Rank, Moment | TrackPacket]]:
    origin = course.first.coordinator[0]
    for happening in course.happenings:
        rank, time_ns, what, track, state, episode = happening
        if end is not None and rank[0] >= end:
            continue
        if type(what) is Mark and what.label is Label.Refused_Reply and state.slot.has_given_up:
            continue  # its Failure_Message says as much
        if type(what) is TrackPacket:
            yield rank, what
        elif type(what) is Transition or (not has_calls and isinstance(what, Call | Return)):
            yield rank, Moment(time_ns, 0, Sender.Coordinator, what, 0, origin)
        elif type(what) is Mark and (what.label in _CAUSES or what.label in _HAZARDS):
            number, channel = (track.number, track.channel) if track else (0, origin)
            who = f"image {number}" if track else "an image that is not in the capture"
            remark = Remark(what.label, phrase(episode, what, who))
            yield rank, Moment(time_ns, number, Sender.Coordinator, remark, 0, channel)
