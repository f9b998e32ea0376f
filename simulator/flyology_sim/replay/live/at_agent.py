"""Play the coordinator's side of a capture at a live agent. Every image is the user's command."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Reading
from flyology_scapy.capture.events import Carried, Close, Closing, Descriptor, Event, Exit, Killer, Spawn
from flyology_scapy.files import StrPath, refuse_overwriting, replacing
from flyology_scapy.protocol.conversation import DONE, START, Position, State, step
from flyology_scapy.protocol.frame import Authority, Frame
from flyology_scapy.protocol.payloads import decode_payload, encode_payload
from flyology_scapy.protocol.wire import MAXIMUM_DESCRIPTORS, Kind, Sender
from flyology_sim.hosts.interface import Listener
from flyology_sim.hosts.journal import Journal
from flyology_sim.hosts.posix import PosixHost, write_journal
from flyology_sim.hosts.posix_process import PosixProcess, resolve_command
from flyology_sim.images import Image, Send, SendDescriptors, Shut
from flyology_sim.kernel.core import NS_PER_S
from flyology_sim.peers.script import PATIENCE_S, Player
from flyology_sim.replay.live.comparison import (
    FULL_SPEED,
    ComparedStep,
    Difference,
    Pace,
    moved,
    recorded_images,
    rewritten,
)
from flyology_sim.replay.reconstruction import Reconstruction
from flyology_sim.replay.tracks import Track, TrackPacket, frame_of

LONGEST_RECORDED_WAIT_S = 60.0  # twice the agent's default deadlines

_AT_REST = (State.Prepared, State.Canary, State.Active)


class Played(NamedTuple):
    """`races` has each legal difference. `matched` counts the agent's frames that were as recorded."""

    difference: Difference | None
    images: int
    matched: int
    races: list[ComparedStep]
    journal: Journal
    names: list[str]

    @property
    def ok(self) -> bool:
        return self.difference is None


class _Differs(Exception):
    def __init__(self, difference: Difference) -> None:
        self.difference = difference


class _LiveImage:
    def __init__(
        self, host: PosixHost, process: PosixProcess, listener: Listener, track: Track,
        ids: tuple[Authority, Authority], patience_s: float, races: list[ComparedStep],
    ) -> None:  # fmt: skip
        self._kernel, self._process, self._track, self._ids = host.kernel, process, track, ids
        self._player, self._patience_s, self._races = (
            Player(host.kernel, process, listener),
            patience_s,
            races,
        )
        self._rows: list[ComparedStep] = []
        self._recorded: Position | None = START  # None once the capture has left what real peers say
        self._heard = self._skipped = self._previous_ns = self.matched = 0
        self._is_closed = self._has_failed = self._has_crossed = False

    async def play(self, packet: TrackPacket) -> None:
        item, is_ours = packet.item, packet.sender is Sender.Coordinator
        if type(item) is bytes:
            await (self._send(packet, item) if is_ours else self._expect(packet, item))
            if self._recorded:
                frame = packet.frame
                moves = step(self._recorded, packet.sender, frame.kind) if frame else None
                self._recorded = moves[0] if moves else None
        elif type(item) is Descriptor and is_ours:
            self._refuse_early(packet, is_handoff=True)
            carried = (item.carried or Carried.Listener,) * min(item.descriptors, MAXIMUM_DESCRIPTORS)
            await self._player.play(SendDescriptors(carried, item.marker))
            self._rows.append(ComparedStep(packet.number, packet.sender, item, item))
        elif type(item) is Close and is_ours:
            self.allow_rest(packet)
            self._is_closed = True
            await self._player.play(Shut("control" if item.how is Closing.Half_Closed else "both"))
        elif type(item) is Exit:
            await self._expect_end(packet, item)
        elif type(item) is Close and not any(type(each.item) is Exit for each in self._track.packets):
            await self._expect_end(packet, self._end_over_tcp())
        self._previous_ns = packet.time_ns
        is_done = self._recorded is not None and self._recorded.state in DONE
        if packet is self._track.packets[-1] and (self._is_closed or self._has_failed or is_done):
            self.dismiss()

    def dismiss(self) -> None:
        """The capture has no more of this image."""
        if not self._is_closed:
            self.allow_rest(self._track.packets[-1])
        self._is_closed = True
        self._player.close()
        self._process.release()

    async def _send(self, packet: TrackPacket, data: bytes) -> None:
        self._refuse_early(packet)
        await self._player.play(Send(data := rewritten(data, *self._ids)))
        self._rows.append(ComparedStep(packet.number, packet.sender, data, data))

    def _refuse_early(self, packet: TrackPacket, is_handoff: bool = False) -> None:
        """An answer that comes before its question is no race."""
        self._player.read()
        if (live := self._next_reply()) is not None and self._recorded:
            frame = frame_of(live)
            is_legal = frame is not None and step(self._recorded, Sender.Agent, frame.kind) is not None
            if not is_legal or (is_handoff and frame and frame.kind is not Kind.Failure_Message):
                raise self._differs(packet, None, live)

    def _next_reply(self) -> bytes | None:
        replies = self._player.replies
        return replies[self._heard].data if self._heard < len(replies) else None

    async def _expect(self, packet: TrackPacket, data: bytes) -> None:
        if self._is_closed:  # it raced the close, and now has nowhere to go
            return None
        recorded = frame_of(data)
        await self._wait(packet, lambda: self._next_reply() is not None or self._player.at_eof)
        live = self._next_reply()
        frame = frame_of(live)
        if recorded and self._is_racing(recorded.kind) and (not frame or frame.kind is not recorded.kind):
            self._skipped -= 1
            self._race(ComparedStep(packet.number, Sender.Agent, rewritten(data, *self._ids), None))
            return None
        if frame and recorded and frame.kind is not recorded.kind and self._takes_race(frame):
            return await self._expect(packet, data)
        wanted = rewritten(data, *self._ids, self._skipped)
        if live is None or not _is_alike(wanted, live):
            await self._wait(packet, lambda: live is not None or not self._player.at_eof or self._has_ended())
            unfinished = self._player.finish()[self._heard :]
            raise self._differs(packet, wanted, unfinished[0].data if unfinished else self._process.poll())
        self._heard += 1
        self.matched += 1
        self._has_failed |= frame is not None and frame.kind is Kind.Failure_Message
        self._rows.append(ComparedStep(packet.number, Sender.Agent, wanted, live))
        return None

    def _is_racing(self, kind: Kind) -> bool:
        """Once a Cancel has crossed readiness, a race decides if Ready comes, or a last Failure_Message."""
        state = self._recorded.state if self._recorded else None
        self._has_crossed |= state is State.Revoking_Unready
        if kind is Kind.Ready_Message:
            return state is State.Revoking_Unready
        return kind is Kind.Failure_Message and self._has_crossed and state in DONE and not self._has_failed

    def _takes_race(self, frame: Frame) -> bool:
        if not (self._is_racing(frame.kind) and self._is_sound(frame)):
            return False
        self._take_extra(frame)
        return True

    def _take_extra(self, frame: Frame) -> None:
        self._race(ComparedStep(0, Sender.Agent, None, self._next_reply()))
        self._heard, self._skipped = self._heard + 1, self._skipped + 1
        self._has_failed |= frame.kind is Kind.Failure_Message
        moves = step(self._recorded, Sender.Agent, frame.kind) if self._recorded else None
        self._recorded = moves[0] if moves else None

    def _is_sound(self, frame: Frame) -> bool:
        """For a frame that the capture has no copy of."""
        assert self._track.authority
        provision, (status, payload) = self._track.provision, decode_payload(frame.kind, frame.payload)
        if frame.kind in (Kind.Prepared_Message, Kind.Ready_Message):
            is_right = provision is not None and frame.payload == encode_payload(provision.proof)
        else:
            is_right = not status and (payload is not None or not frame.payload)
        header = moved(self._track.authority, *self._ids), self._heard + 1
        return (is_right or frame.kind is Kind.Failure_Message) and (
            frame.authority,
            frame.sequence,
        ) == header

    def allow_rest(self, packet: TrackPacket, may_answer: bool = True) -> None:
        """The coordinator stops listening. An agent may have been quicker than the recorded one."""
        self._player.read()
        while (live := self._next_reply()) is not None:
            frame = frame_of(live)
            if frame and self._takes_race(frame):
                continue
            is_next = frame and self._recorded and step(self._recorded, Sender.Agent, frame.kind)
            is_answer = frame and is_next and frame.kind is not Kind.Failure_Message and self._is_sound(frame)
            if not (frame and is_answer and may_answer):
                raise self._differs(
                    packet, None if packet.sender is Sender.Coordinator else packet.item, live
                )
            self._take_extra(frame)

    def _end_over_tcp(self) -> Exit:
        if self._recorded and self._recorded.state in DONE:
            return Exit(0)
        return Exit(0, 9, Killer.Unknown)

    async def _expect_end(self, packet: TrackPacket, how: Exit) -> None:
        is_owing = (
            self._recorded is not None and self._recorded.state not in _AT_REST and not self._has_failed
        )
        is_crash = bool(how.signal) and how.killer is Killer.Other and is_owing
        if not self._is_closed and (is_crash or not how.signal):
            await self._wait(
                packet, lambda: self._has_ended() or (is_crash and self._next_reply() is not None)
            )
            self.allow_rest(packet, may_answer=False)
            live = self._process.poll()
            # A silent agent may be about to crash too, and which nonzero code it gives is its own business.
            if (live or not is_crash) and not (live and _sort_of(live) == _sort_of(how)):
                raise self._differs(packet, how, live)
        elif not self._is_closed:
            self.allow_rest(packet)
            live, is_at_rest = self._process.poll(), self._recorded and self._recorded.state in _AT_REST
            if live and is_at_rest and not (live.signal and how.killer is not Killer.Coordinator):
                raise self._differs(packet, how, live)
        self._process.kill(Killer.Other if how.killer is Killer.Other and how.signal else Killer.Coordinator)
        await self._wait(packet, self._has_ended)
        self._player.close()
        self._is_closed = True

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    async def _wait(self, packet: TrackPacket, is_met: Callable[[], bool]) -> None:
        """An agent's own deadlines do not run faster, so it has its recorded time as well as our patience."""
        kernel, process = self._kernel, self._process
        recorded_s = max(0, packet.time_ns - self._previous_ns) / NS_PER_S if self._previous_ns else 0
        owed_ns = kernel.deadline(min(recorded_s, LONGEST_RECORDED_WAIT_S))
        starved_ns, patience_ns = process.starved_ns(), round(self._patience_s * NS_PER_S)
        while True:
            has_ended = self._has_ended()
            self._player.read()
            due_ns = owed_ns + process.stretched_ns(patience_ns, starved_ns)
            if is_met() or has_ended or kernel.now_ns >= due_ns:
                return
            process.watch()
            process.control.watch()
            await kernel.park(due_ns)

    def _race(self, row: ComparedStep) -> None:
        self._races.append(row)
        self._rows.append(row)

    def _differs(
        self, packet: TrackPacket, recorded: bytes | Event | None, live: bytes | Event | None
    ) -> _Differs:
        row = ComparedStep(packet.number if recorded else 0, Sender.Agent, recorded, live)
        return _Differs(Difference(packet, (*self._rows, row), self._process.stderr))


def _sort_of(how: Exit) -> tuple[bool, bool]:
    return bool(how.signal), bool(how.code)


def _is_alike(recorded: bytes, live: bytes) -> bool:
    one, other = frame_of(recorded), frame_of(live)
    if one and other and one.kind is Kind.Failure_Message:
        return one._replace(payload=b"") == other._replace(payload=b"")
    return recorded == live


async def _play(
    host: PosixHost, recorded: Reconstruction, authority: Authority | None, speed: float, patience_s: float,
    progress: Callable[[int, int], object],
) -> Played:  # fmt: skip
    """Coordinators take turns, so that few images live at once."""
    listener, ids, pace = host.listen(), None, Pace(host.kernel, speed)
    images: dict[Track, _LiveImage] = {}
    races: list[ComparedStep] = []
    turns: dict[tuple[int, int], list[TrackPacket]] = defaultdict(list)
    for packet in sorted((*recorded.assumed, *recorded.packets), key=attrgetter("order")):
        turns[packet.track.coordinator].append(packet)
    difference, done, total = None, 0, sum(map(len, turns.values()))
    try:
        for packets in turns.values():
            for packet in packets:
                track = packet.track
                if packet.sender is Sender.Coordinator or (type(packet.item) is Exit and packet.item.signal):
                    await pace.wait_for(packet)
                if type(packet.item) is Spawn and track.authority:
                    ids = ids or (track.authority, authority or track.authority)
                    process = await host.spawn(Image(), moved(track.authority, *ids))
                    images[track] = _LiveImage(host, process, listener, track, ids, patience_s, races)
                elif track in images:
                    await images[track].play(packet)
                pace.passed(packet)
                progress(done := done + 1, total)
            for track in filter(images.__contains__, dict.fromkeys(packet.track for packet in packets)):
                images[track].dismiss()
    except _Differs as differs:
        difference = differs.difference
    return Played(difference, len(images), sum(i.matched for i in images.values()), races, host.journal, [])


def replay_at_agent(
    *paths: StrPath,
    agent: Sequence[str],
    upgrade: int | None = None,
    authority: Authority | None = None,
    speed: float = FULL_SPEED,
    patience_s: float = PATIENCE_S,
    output: StrPath | None = None,
    reading: Reading = iter,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Played:
    """`authority` is the first image's, and the others keep their distance from it.

    `output` gets the live run, even one that is interrupted. No child or descriptor is left.
    """
    argv = resolve_command(agent)
    if output is not None:
        refuse_overwriting(output, [*paths, *argv])
    recorded, names = recorded_images(paths, upgrade, reading)
    host = PosixHost(argv)
    try:
        with host:
            work = _play(host, recorded, authority, speed, patience_s, progress)
            return host.clock.run(work)._replace(names=names)
    finally:
        if output is not None and host.journal.entries:
            with replacing(output) as file:
                write_journal(file, host.journal)
