"""The protocol itself: frames, payloads, phases and conversations. No I/O."""
