"""Scenarios: the format, the driver and the bundled ones."""
