"""Replay through the simulator: the timeline, the inferred tasks, and the scenario."""
