"""Replay a capture: through the simulator, at a live agent, or at a live coordinator."""

from flyology_sim.replay.modelled import InferredTask, Outcome, Replay, replay, replay_records
from flyology_sim.replay.rebuild import scenario_of

__all__ = ["InferredTask", "Outcome", "Replay", "replay", "replay_records", "scenario_of"]
