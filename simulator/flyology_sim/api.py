"""The simulator's public names. They are not in the package itself, so that an agent starts without them."""

from flyology_sim.conform.suite import Conformance, conform
from flyology_sim.explore import Exploration, examine, explore
from flyology_sim.fuzz.fuzzing import Fuzzed, fuzz, reproduce
from flyology_sim.images import DescriptorFault, HookFault, Image, KillFault, TaskFault
from flyology_sim.real_run import RealRun, run_scenario
from flyology_sim.replay import Replay, replay, scenario_of
from flyology_sim.replay.live.at_agent import replay_at_agent
from flyology_sim.scenarios.expectations import unmet_expectations
from flyology_sim.scenarios.files import bundled_names, load_scenario, save_scenario
from flyology_sim.scenarios.model import Expect, Load, Scenario, Step
from flyology_sim.scenarios.run import Run
from flyology_sim.simulation import simulate

__all__ = [
    "Conformance", "DescriptorFault", "Expect", "Exploration", "Fuzzed", "HookFault", "Image", "KillFault",
    "Load", "RealRun", "Replay", "Run", "Scenario", "Step", "TaskFault", "bundled_names", "conform",
    "examine", "explore", "fuzz", "load_scenario", "replay", "replay_at_agent", "reproduce", "run_scenario",
    "save_scenario", "scenario_of", "simulate", "unmet_expectations",
]  # fmt: skip
