"""Start or follow live processes, and record them. `capture.tracing` and `capture.tap` are the ways in."""
