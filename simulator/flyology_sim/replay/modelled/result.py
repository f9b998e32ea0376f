"""Replay a capture along the path that `check` followed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Reading, Report
from flyology_scapy.analysis.check.path import Leg, paths_of
from flyology_scapy.analysis.check.results import Finding, Transaction
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.events import Exit, Task, encode_event
from flyology_scapy.capture.records import Record
from flyology_scapy.errors import DamagedCapture
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.frame import Authority
from flyology_sim.hosts.journal import Fact, Fired, Transition
from flyology_sim.replay.modelled.agents import Agents, InferredImage
from flyology_sim.replay.modelled.divergence import Divergence, expected_for
from flyology_sim.replay.modelled.timeline import Moment, Remark, moments_of
from flyology_sim.replay.reconstruction import Reconstruction
from flyology_sim.replay.source import Source
from flyology_sim.replay.tracks import Track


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


class Replay:
    """The verdict and the outcomes are those of `report`. The rest is worked out on demand."""

    names: Sequence[str] = ("-",)  # of the inputs, by a packet's `file`
    damage: DamagedCapture | None = None

    def __init__(self, records: list[Record], report: Report, paths: Iterable[list[Leg]]) -> None:
        self._records, self.report, self._paths = records, report, paths
        self.packet_count = len(records)

    @cached_property
    def _errors(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity is Severity.error]

    @property
    def ok(self) -> bool:
        return not self._errors

    @property
    def divergence(self) -> Divergence | None:
        """The first in the capture."""
        return self.divergences[0] if self._errors else None

    @cached_property
    def divergences(self) -> list[Divergence]:
        """The first on each image."""
        if not self._errors:
            return []
        courses = self.reconstruction.courses
        legs = {place.order: leg for each in courses for leg in each.legs for place in leg.episode.places}
        firsts: dict[Track, Divergence] = {}
        for finding in self._errors:
            packet = self.reconstruction.packet_at(finding.place)
            if packet.track not in firsts:
                leg = legs.get(packet.order)
                firsts[packet.track] = Divergence(packet, finding, leg and expected_for(packet, leg))
        return list(firsts.values())

    @cached_property
    def reconstruction(self) -> Reconstruction:
        return Reconstruction(self._records, self._paths)

    @cached_property
    def images(self) -> dict[Track, InferredImage]:
        agents = Agents()
        return {track: agents.infer(track) for track in self.reconstruction.tracks if track.authority}

    def outcomes(self) -> list[Transaction]:
        return self.report.transactions

    def moments(self) -> Iterator[Moment]:
        """The packets, and between them what the model did, up to each coordinator's first divergence."""
        ends = {each.packet.track.coordinator: each.packet.order for each in reversed(self.divergences)}
        return moments_of(self.reconstruction, self.images, ends)

    def records(self) -> Iterator[Record]:
        """The model's run as a capture. What is only assumed is left out, and inferred tasks say so."""
        for time_ns, _, sender, item, packet, channel in self.moments():
            if isinstance(item, bytes):
                if packet:
                    yield Record(time_ns, channel, sender, False, item)
            elif not isinstance(item, Remark | Fact | Fired | Transition) and (packet or type(item) is Task):
                yield Record(time_ns, channel, sender, True, encode_event(item))

    def tasks(self) -> list[InferredTask]:
        """Every task, in the order of creation. `last.inferred` is false only if the capture recorded it."""
        authorities = {track.number: track.authority for track in self.reconstruction.tracks}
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


def replay_records(records: Iterable[Record], known: Iterable[Transaction] = ()) -> Replay:
    """`known` has what a longer capture, from which the records were cut, says of their transactions."""
    records = list(records)
    return Replay(records, *paths_of(records, known))


def replay(
    *paths: StrPath,
    upgrade: int | None = None,
    reading: Reading = iter,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Replay:
    """Replay captures or strace logs, merged by time. Raises FlysharkError if there is nothing to replay.

    A file that is cut short is replayed up to the cut, and the result has `damage`.
    """
    source = Source(paths, upgrade, reading)
    if not (records := list(source)):
        raise source.nothing_found()
    known = source.whole.transactions if source.whole else ()
    report, found = paths_of(records, known, lambda done: progress(done, len(records)))
    result = Replay(records, source.whole or report, found)
    result.names, result.damage = source.names, source.damage
    return result
