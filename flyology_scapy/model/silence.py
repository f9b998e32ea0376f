"""The only length of time that a verdict depends on. Recorders import it, so this module stays light."""

SILENCE_NS = 20_000_000

SECOND_NS = 1_000_000_000


def has_clock(earlier_ns: int, later_ns: int) -> bool:
    """False for a capture with no times, or with whole seconds only."""
    return bool(earlier_ns % SECOND_NS or later_ns % SECOND_NS)


def may_be_silence(earlier_ns: int, later_ns: int) -> bool:
    """Whether a deadline may have passed between two records."""
    return later_ns - earlier_ns >= SILENCE_NS or not has_clock(earlier_ns, later_ns)
