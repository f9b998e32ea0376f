"""Who was watching. The tap imports this module, so it stays light; sight.py says what each one sees."""

from enum import IntEnum


class Recorder(IntEnum):
    Unknown = 0  # frames with no channel tags, or written by hand
    Strace = 1  # as flyshark 0.1.0 read it
    Tap = 2
    Tcp = 3
    Model = 4  # our own coordinator, simulated or on real processes
    Trace = 5  # strace, with what the coordinator read and failed to send
