"""Replay a capture through the model coordinator and the model agent."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from heapq import merge
from operator import attrgetter, itemgetter
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Reading
from flyology_scapy.capture.events import Exit, Task, encode_event
from flyology_scapy.capture.records import Record
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_sim.hosts.journal import Fact, Fired, Transition
from flyology_sim.replay.agents import Agents, Conduct
from flyology_sim.replay.completion import complete
from flyology_sim.replay.damage import damageable_tracks
from flyology_sim.replay.findings import Cause, Divergence, Moment
from flyology_sim.replay.operations import Inferred, infer_operations
from flyology_sim.replay.source import Source
from flyology_sim.replay.tracks import Life, Packet, Track, lives_in

PASTS_TRIED = 6
NEAR_THE_START = 100  # packets

Progress = Callable[[int, int], object]  # packets done, and their total


class InferredTask(NamedTuple):
    """A task's life, on the capture's clock. `last` is its result, or its creation if it published none.

    `ended_ns` is when it published, or else when its image ended, and None if it outlived the capture.
    """

    image: int
    channel: int
    authority: Authority
    began_ns: int
    ended_ns: int | None
    last: Task


class Outcome(NamedTuple):
    """How the model ends a transaction. `began_earlier` is for one that began before the capture."""

    authority: Authority
    possible_phases: tuple[Phase, ...]
    image: int
    began_earlier: bool


class Explained(NamedTuple):
    """One coordinator's part of a replay."""

    life: Life
    operations: list[Inferred]
    conducts: dict[Track, Conduct]
    divergence: Divergence | None

    def has_passed(self, operation: Inferred) -> bool:
        """Did it end before any divergence?"""
        return self.divergence is None or operation.end <= self.divergence.packet.at

    def moments(self) -> Iterator[tuple[int, Moment]]:
        """Each with its place in the capture, up to the divergence."""
        notes = [note for operation in self.operations for note in operation.notes]
        lacks_tasks = not any(track.has_tasks for track in self.life.tracks)
        notes += [note for track, each in self.conducts.items() for note in each.notes(track, lacks_tasks)]
        waiting = sorted(notes, key=attrgetter("before"))[::-1]
        packets = self.life.packets[: self.divergence.packet.at] if self.divergence else self.life.packets
        order = 0
        for packet in packets:
            while waiting and waiting[-1].before <= packet.at:
                moment = waiting.pop().moment
                yield packet.order if moment.time_ns == packet.time_ns else order, moment
            order = packet.order
            yield order, _moment_of(packet)
        yield from ((order, note.moment) for note in waiting[::-1] if note.before <= len(packets))


def _moment_of(packet: Packet) -> Moment:
    track = packet.track
    return Moment(packet.time_ns, track.number, packet.sender, packet.item, packet.number, track.channel)


class Replay(NamedTuple):
    """`divergence` is the first in the capture. Each coordinator is followed up to its own."""

    coordinators: list[Explained]
    divergence: Divergence | None
    names: Sequence[str] = ("-",)  # of the inputs, by a packet's `file`
    damage: DamagedCapture | None = None

    @property
    def ok(self) -> bool:
        return self.divergence is None

    def moments(self) -> Iterator[Moment]:
        """The packets, and between them the model's calls, phases, faults and tasks."""
        return map(itemgetter(1), merge(*(each.moments() for each in self.coordinators), key=itemgetter(0)))

    def records(self) -> Iterator[Record]:
        """The model's run as a capture. What is only assumed is left out, and inferred tasks say so."""
        for time_ns, _, sender, item, packet, channel in self.moments():
            if isinstance(item, bytes):
                if packet:
                    yield Record(time_ns, channel, sender, False, item)
            elif not isinstance(item, Cause | Fact | Fired | Transition) and (packet or type(item) is Task):
                yield Record(time_ns, channel, sender, True, encode_event(item))

    def tasks(self) -> list[InferredTask]:
        """Every task, in the order of creation. `last.inferred` is false only if the capture recorded it."""
        authorities = {t.number: t.authority for each in self.coordinators for t in each.life.tracks}
        images: dict[int, dict[bytes, InferredTask]] = {}
        for time_ns, image, _, item, _, channel in self.moments():
            if type(item) is Task and (authority := authorities[image]):
                tasks = images.setdefault(image, {})
                began_ns = tasks[item.name].began_ns if item.name in tasks else time_ns
                ended_ns = time_ns if item.cause else None
                tasks[item.name] = InferredTask(image, channel, authority, began_ns, ended_ns, item)
            elif type(item) is Exit:
                for name, task in images.get(image, {}).items():
                    if task.ended_ns is None:
                        images[image][name] = task._replace(ended_ns=time_ns)
        return [task for tasks in images.values() for task in tasks.values()]

    def outcomes(self) -> list[Outcome]:
        """Each transaction's first terminal phase that a snapshot could show, else the one it was left in."""
        outcomes: list[Outcome] = []
        for coordinator in self.coordinators:
            decided = 0  # the end of the operation that gave the latest outcome
            for operation in filter(coordinator.has_passed, coordinator.operations):
                authority, phase = operation.snapshot.authority, operation.snapshot.phase
                phases = (Phase.Cancelled, Phase.Failed) if operation.is_uncertain else (phase,)
                if image := operation.image:
                    is_assumed = not any(p.number for p in image.packets if p.at < operation.end)
                    outcomes.append(Outcome(authority, phases, image.number, is_assumed))
                    decided = operation.end
                elif decided and outcomes[-1].authority == authority and phase is not Phase.Stable:
                    if outcomes[-1].possible_phases[0] in TERMINAL and not _finds_dead(operation, decided):
                        continue
                    outcomes[-1], decided = outcomes[-1]._replace(possible_phases=phases), operation.end
        return outcomes


def _finds_dead(operation: Inferred, since: int) -> bool:
    """Does it find an image that had already exited by then, so that no snapshot could have missed it?"""
    dead = (each.track for each in operation.incidents if each.cause is Cause.Death_Noticed)
    return any(type(packet.item) is Exit and packet.at < since for track in dead for packet in track.packets)


def replay_records(
    records: Iterable[Record], progress: Progress = lambda done, total: None, rollbacks: Container[int] = ()
) -> Replay:
    """`rollbacks` has the channels of rollbacks that were cut out of a longer capture."""
    lives, nameless = lives_in(records)
    agents, done = Agents(), 0
    for life in lives:
        life.opens_with_rollback = any(track.channel in rollbacks for track in life.tracks[:1])
        complete(life, agents)
    total = sum(len(life.packets) for life in lives)

    def advance(packets: int) -> None:
        nonlocal done
        progress(done := done + packets, total)

    explained = [_explain(life, agents, advance) for life in lives if life.packets]
    divergences = [each.divergence for each in explained if each.divergence]
    junk = (packet for track in nameless for packet in track.packets if type(packet.item) is bytes)
    divergences += [Divergence(packet, packet.sender, None) for packet in junk]
    return Replay(explained, min(divergences, key=lambda each: each.packet.order, default=None))


def _explain(life: Life, agents: Agents, advance: Callable[[int], object]) -> Explained:
    """Damage on the wire, or a less likely past, is believed only if it accounts for all that follows."""
    explained = _follow(life, agents, frozenset(), advance)
    if life.began_earlier and explained.divergence and explained.divergence.packet.at < NEAR_THE_START:
        for guess in (*range(1, PASTS_TRIED), 0):
            complete(life, agents, guess)
            if (explained := _follow(life, agents, frozenset(), lambda packets: None)).divergence is None:
                break
    if explained.divergence and (damageable := damageable_tracks(life)):
        damaged = _follow(life, agents, damageable, lambda packets: None)
        return explained if damaged.divergence else damaged
    return explained


def _follow(
    life: Life, agents: Agents, damageable: frozenset[Track], advance: Callable[[int], object]
) -> Explained:
    operations, first = infer_operations(life, damageable, advance)
    conducts = {}
    for track in life.tracks:
        if first is None or track.packets[0].at < first.packet.at:
            conducts[track], divergence = agents.infer(track, track in damageable)
            if divergence and (first is None or divergence.packet.at <= first.packet.at):
                first = divergence
    return Explained(life, operations, conducts, first)


def replay(
    *paths: StrPath,
    upgrade: int | None = None,
    reading: Reading = iter,
    progress: Progress = lambda done, total: None,
) -> Replay:
    """Replay captures or strace logs, merged by time. Raises FlysharkError if there is nothing to replay.

    A file that is cut short is replayed up to the cut, and the result has `damage`.
    """
    source = Source(paths, upgrade, reading)
    result = replay_records(source, progress, source.rollbacks)
    if not (result.coordinators or result.divergence):
        raise source.nothing_found()
    return result._replace(names=source.names, damage=source.damage)
