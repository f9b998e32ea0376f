"""Scapy merely dissects argv[1] frames of healthy upgrades. `flyshark explore` says how many it made."""

import sys
from itertools import cycle, islice

from flyology_scapy.layers import Flyology
from flyology_sim.scenarios.files import load_scenario
from flyology_sim.simulation import simulate

frames = [each.data for each in simulate(load_scenario("healthy-upgrade")).records() if not each.is_event]
print(sum(Flyology(data).sequence > 0 for data in islice(cycle(frames), int(sys.argv[1]))), "frames")
