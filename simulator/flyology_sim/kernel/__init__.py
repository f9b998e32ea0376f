"""Contexts, post-to and post-back, and the clock."""
