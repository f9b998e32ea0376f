"""A model of the coordinator and the agent, on virtual time or on real processes."""
