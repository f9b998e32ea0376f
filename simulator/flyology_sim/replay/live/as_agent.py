"""Play one image's side of a capture to a live coordinator, which started this process as its image."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from flyology_scapy.capture.events import Close, Descriptor, Event, Exit, Killer, Spawn
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, write_executable
from flyology_scapy.protocol.frame import Frame, encode
from flyology_scapy.protocol.payloads import Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import Kind, Sender
from flyology_sim.hosts.interface import ImageHost
from flyology_sim.images import Await, Send, Shut
from flyology_sim.peers.script import Player
from flyology_sim.replay.live.comparison import ComparedStep, Difference, Pace, recorded_images, rewritten
from flyology_sim.replay.tracks import Track, TrackPacket, frame_of


class Acted(NamedTuple):
    """How the image should now end: as the recorded one did, or with 1 after a difference."""

    difference: Difference | None
    ending: Exit


def recorded_image(paths: Sequence[StrPath], upgrade: int, is_exact: bool) -> tuple[Track, list[str]]:
    """The image of this upgrade id. Unless `is_exact`: else the one with this rank, else the first."""
    recorded, names = recorded_images(paths)
    tracks = [track for track in recorded.tracks if type(track.packets[0].item) is Spawn]
    same = [track for track in tracks if track.authority and track.authority.upgrade == upgrade]
    if not (chosen := same if is_exact else same or tracks[upgrade - 1 : upgrade] or tracks):
        raise FlysharkError(f"{', '.join(names)}: no image has upgrade id {upgrade}")
    return chosen[0], names


class _Actor:
    def __init__(self, host: ImageHost, track: Track, speed: float) -> None:
        assert track.authority
        self._host, self._track, self._ids = host, track, (track.authority, host.authority)
        self._player, self._pace = Player(host.kernel, host), Pace(host.kernel, speed)
        self._provision: Provision | None = None
        self._rows: list[ComparedStep] = []
        self._heard = self._said = 0

    async def act(self) -> Acted:
        packets = self._track.packets
        has_exit = any(type(packet.item) is Exit for packet in packets)
        for packet in packets[1:]:
            item = packet.item
            if packet.sender is Sender.Coordinator and type(item) is Close:
                break
            if packet.sender is Sender.Coordinator:
                if isinstance(item, bytes | Descriptor) and (live := await self._hear(item)) is not None:
                    return self._differs(packet, item, live[0])
            elif type(item) is Exit and item.killer is not Killer.Other:
                break
            elif isinstance(item, bytes | Exit | Close):
                await self._pace.wait_for(packet)
                if type(item) is bytes:
                    await self._say(packet, item)
                elif type(item) is Exit:
                    return Acted(None, item)
                elif has_exit:
                    await self._player.play(Shut("control"))
                else:
                    return Acted(None, Exit(int(self._has_failed())))
            if isinstance(item, bytes | Descriptor):
                if packet.sender is Sender.Coordinator:
                    self._rows.append(
                        ComparedStep(packet.number, packet.sender, self._in_live_terms(item), self._latest)
                    )
                self._pace.passed(packet)
        return await self._linger(packets[-1], is_over=self._track.is_over)

    def _has_failed(self) -> bool:
        kinds = [frame.kind for packet in self._track.packets if (frame := packet.frame)]
        return Kind.Failure_Message in kinds and Kind.Compensation_Message not in kinds

    def _in_live_terms(self, item: bytes | Event) -> bytes | Event:
        return rewritten(item, *self._ids) if type(item) is bytes else item

    async def _next_command(self) -> bytes | None:
        """None once the lane has closed. An operator may take any time."""
        player = self._player
        player.read()
        while self._heard == len(player.replies):
            if player.at_eof:
                return None
            self._host.control.watch()
            await self._host.kernel.park()
            player.read()
        self._heard += 1
        return player.replies[self._heard - 1].data

    async def _hear(self, item: bytes | Descriptor) -> tuple[bytes | Event] | None:
        """What came in its place, if it did not come. The provision is the live coordinator's to choose."""
        if not isinstance(item, bytes):
            self._latest: bytes | Event = item
            return None if await self._player.play(Await(), patience_s=-1) else (Close(),)
        if (live := await self._next_command()) is None:
            return (Close(),)
        self._latest, wanted, frame = live, frame_of(self._in_live_terms(item)), frame_of(live)
        provision = decode_payload(frame.kind, frame.payload)[1] if frame else None
        if wanted and frame and isinstance(provision, Provision):
            self._provision = provision
            return None if wanted._replace(payload=frame.payload) == frame else (live,)
        return None if live == self._in_live_terms(item) else (live,)

    async def _say(self, packet: TrackPacket, data: bytes) -> None:
        recorded = live = rewritten(data, *self._ids)
        frame, old, new = frame_of(recorded), self._track.provision, self._provision
        if frame and old and new and frame.payload == encode_payload(old.proof):
            live = encode(frame._replace(payload=encode_payload(new.proof)))
        self._said += 1
        await self._player.play(Send(live))
        self._rows.append(ComparedStep(packet.number, Sender.Agent, recorded, live))

    async def _linger(self, last: TrackPacket, is_over: bool) -> Acted:
        """The recorded image has no more to say. One that outlived the capture still drains when told to."""
        if (live := await self._next_command()) is None:
            return Acted(None, Exit(0))
        frame = frame_of(live)
        if is_over or frame != Frame(Kind.Drain_Message, self._host.authority, self._heard):
            return self._differs(last, Close() if is_over else None, live)
        await self._player.play(Send(encode(Frame(Kind.Drained_Message, frame.authority, self._said + 1))))
        return Acted(None, Exit(0))

    def _differs(self, packet: TrackPacket, recorded: bytes | Event | None, live: bytes | Event) -> Acted:
        row = ComparedStep(
            packet.number if recorded else 0,
            Sender.Coordinator,
            recorded and self._in_live_terms(recorded),
            live,
        )
        return Acted(Difference(packet, (*self._rows, row)), Exit(1))


async def act_as(host: ImageHost, track: Track, speed: float = 1.0) -> Acted:
    """The lanes are left open: once they close, a coordinator kills its image before it can report."""
    return await _Actor(host, track, speed).act()


def end_as(how: Exit) -> int:
    """Die by the signal, or give the code. SIGKILL stands in for one that may dump core or not kill."""
    if how.signal:
        number = how.signal if how.signal in (signal.SIGTERM, signal.SIGHUP) else signal.SIGKILL
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    return how.code


def write_stand_in(path: StrPath, inputs: Sequence[StrPath], arguments: Sequence[str]) -> None:
    """An executable that a coordinator can start by its path, from any folder and with no environment."""
    command = shlex.join([sys.executable, "-P", "-m", "flyshark", *arguments])
    write_executable(path, f'# Acts as a recorded image did.\nexec {command} "$@"\n', inputs)
