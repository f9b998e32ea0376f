"""Replay a capture: through the simulator, at a live agent, or at a live coordinator."""

from flyology_sim.replay.modelled import InferredTask, Replay, replay, replay_records

__all__ = ["InferredTask", "Replay", "replay", "replay_records"]
