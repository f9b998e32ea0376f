"""Replay a capture: through the simulator, at a live agent, or at a live coordinator."""

from flyology_sim.replay.modelled.result import InferredTask, Replay, replay, replay_records
from flyology_sim.replay.modelled.scenario import scenario_of

__all__ = ["InferredTask", "Replay", "replay", "replay_records", "scenario_of"]
