"""The coordinator, the agent and the model application, over the host interface."""
