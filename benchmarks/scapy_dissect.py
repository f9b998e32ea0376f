"""Scapy merely dissects argv[1] frames of healthy upgrades: those of a capture, or bare ones in memory."""

import sys
from collections.abc import Iterator
from itertools import cycle, islice

from scapy.packet import Packet
from scapy.utils import PcapReader

from flyology_scapy.layers import Flyology


def bare_frames() -> Iterator[Packet]:
    from flyology_sim.api import load_scenario, simulate

    records = simulate(load_scenario("healthy-upgrade")).records()
    return map(Flyology, cycle([each.data for each in records if not each.is_event]))


count, *capture = sys.argv[1:]
packets = PcapReader(*capture) if capture else bare_frames()
print(sum(1 for _ in islice((packet for packet in packets if Flyology in packet), int(count))), "frames")
