"""What both live replays share: the recorded packets, their pace, and how a difference is told."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flyology_scapy.analysis.check.checking import Reading
from flyology_scapy.capture.events import Event
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.frame import Authority, decode, encode
from flyology_scapy.protocol.wire import U64_MAX, Sender
from flyology_sim.kernel.core import Kernel
from flyology_sim.replay.reconstruction import Reconstruction, reconstruct
from flyology_sim.replay.source import Source
from flyology_sim.replay.tracks import TrackPacket

FULL_SPEED = math.inf


class ComparedStep(NamedTuple):
    """One step of an image's conversation, on each side. None is silence."""

    packet: int  # its number in the capture, or 0
    sender: Sender
    recorded: bytes | Event | None
    live: bytes | Event | None


class Difference(NamedTuple):
    """The last of `rows` is the first thing that the live peer did differently."""

    packet: TrackPacket
    rows: tuple[ComparedStep, ...]
    stderr: bytes = b""


def recorded_images(
    paths: Sequence[StrPath], upgrade: int | None = None, reading: Reading = iter
) -> tuple[Reconstruction, list[str]]:
    """With the inputs' names. What the capture lacks of an image's start is assumed."""
    source = Source(paths, upgrade, reading)
    recorded = reconstruct(source)
    if source.damage or not any(track.authority for track in recorded.tracks):
        raise source.nothing_found()
    return recorded, source.names


def rewritten(data: bytes, old: Authority, new: Authority, skipped: int = 0) -> bytes:
    """The frame with its ids moved as `old` moves to `new`, so a forged authority stays forged."""
    status, frame = decode(data)
    if status:
        return data
    sequence = _wrapped(frame.sequence + skipped)
    return encode(frame._replace(authority=moved(frame.authority, old, new), sequence=sequence))


def moved(authority: Authority, old: Authority, new: Authority) -> Authority:
    return Authority(*(_wrapped(value + b - a) for value, a, b in zip(authority, old, new, strict=True)))


def _wrapped(value: int) -> int:
    return (value - 1) % U64_MAX + 1


class Pace:
    """Keeps each packet as far from the one before as it was recorded, divided by the speed."""

    def __init__(self, kernel: Kernel, speed: float) -> None:
        if not speed > 0:
            raise FlysharkError(f"speed {speed}: must be more than 0")
        self._kernel, self._speed = kernel, speed
        self._recorded_ns = self._live_ns = 0

    def due_ns(self, packet: TrackPacket) -> int:
        gap_ns = max(0, packet.time_ns - self._recorded_ns) if self._recorded_ns else 0
        return self._live_ns + round(min(gap_ns / self._speed, 2.0**62))

    async def wait_for(self, packet: TrackPacket) -> None:
        await self._kernel.sleep_until(self.due_ns(packet))

    def passed(self, packet: TrackPacket) -> None:
        self._recorded_ns, self._live_ns = packet.time_ns, self._kernel.now_ns
