"""Replay at a live agent, or as the agent of a live coordinator."""
