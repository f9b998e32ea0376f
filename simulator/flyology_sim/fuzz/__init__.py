"""Stateful fuzzing of a real agent or coordinator, judged by the model."""
