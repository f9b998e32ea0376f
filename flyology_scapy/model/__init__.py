"""The coordinator as a transition system, and what each recorder sees of it. No I/O and no NumPy."""
