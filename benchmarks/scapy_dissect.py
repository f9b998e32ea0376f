"""Scapy merely dissects argv[1] frames of healthy upgrades: bare ones in memory, or those of a capture."""

import sys
from itertools import cycle, islice

from scapy.utils import PcapReader

from flyology_scapy.layers import Flyology
from flyology_sim.scenarios.files import load_scenario
from flyology_sim.simulation import simulate

count, *capture = sys.argv[1:]
frames = [each.data for each in simulate(load_scenario("healthy-upgrade")).records() if not each.is_event]
packets = PcapReader(*capture) if capture else map(Flyology, cycle(frames))
print(sum(1 for _ in islice((packet for packet in packets if Flyology in packet), int(count))), "frames")
