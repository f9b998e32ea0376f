"""The conversations in captures, as cases."""

from collections.abc import Iterator, Sequence
from itertools import islice

from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.wire import PAYLOADS, Kind, Sender
from flyology_sim.fuzz.moves import Case, Hand, Move, Say
from flyology_sim.replay.reconstruction import reconstruct
from flyology_sim.replay.tracks import Track

MOST_RECORDS = 20_000  # read from each capture
MOST_SEEDS = 64


def _moves(track: Track) -> Iterator[Move]:
    """TCP carries no descriptors, so the listener is handed over where the agent asked for it."""
    for packet in track.packets:
        if (frame := packet.frame) and packet.sender is Sender.Coordinator:
            natural = frame.kind in PAYLOADS or not frame.payload
            yield Say(frame.kind) if natural else Say(frame.kind, size=len(frame.payload), fill=frame.payload)
        elif frame and frame.kind is Kind.Capability_Ready:
            yield Hand()


def _has_provision(track: Track) -> bool:
    frames = (packet.frame for packet in track.packets if packet.number)
    return any(frame and frame.kind is Kind.Provision for frame in frames)


def seeds_in(paths: Sequence[StrPath]) -> list[Case]:
    """One for each provision and sequence of commands."""
    seeds: dict[object, Case] = {}
    for path in paths:
        tracks = filter(_has_provision, reconstruct(islice(Capture(path).records(), MOST_RECORDS)).tracks)
        cases = [
            Case(t.authority, t.provision, tuple(_moves(t))) for t in tracks if t.authority and t.provision
        ]
        if not cases:
            raise FlysharkError(f"{path}: holds no valid Provision")
        seeds |= {(case.provision, case.moves): case for case in cases}
    return list(seeds.values())[:MOST_SEEDS]
