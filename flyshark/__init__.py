"""The flyshark application. Nothing imports it."""
