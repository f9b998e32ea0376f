"""What the tap adds, per frame and at start-up: python -m benchmarks.tap_delay"""

import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from flyology_scapy.capture.tap.wrapper import write_wrapper
from flyology_scapy.protocol.frame import HARMLESS_FRAME, encode

ROUND_TRIPS = 5_000
STARTS = 30
# `cat` as an agent: it sends each frame back, and starts in no time.
ECHO_AGENT = ["/bin/sh", "-c", "exec cat <&3 >&3"]
FRAME = encode(HARMLESS_FRAME)


class Timing(NamedTuple):
    start_s: float  # from the spawn to the first reply
    frame_s: float  # half a round trip


def _run(argv: list[str], round_trips: int) -> Timing:
    with open(os.devnull), open(os.devnull):  # keeps the lanes off descriptors 3 and 4
        (control, far_control), (capability, far_capability) = socket.socketpair(), socket.socketpair()
    with control, capability:
        with far_control, far_capability:
            moves = [
                (os.POSIX_SPAWN_DUP2, far_control.fileno(), 3),
                (os.POSIX_SPAWN_DUP2, far_capability.fileno(), 4),
            ]
            times = [time.perf_counter()]
            pid = os.posix_spawn(argv[0], argv + HARMLESS_FRAME.authority.arguments(), {}, file_actions=moves)
        for _ in range(round_trips + 1):
            control.sendall(FRAME)
            control.recv(len(FRAME), socket.MSG_WAITALL)
            times.append(time.perf_counter())
    os.waitpid(pid, 0)
    trips = [end - start for start, end in pairwise(times)]
    return Timing(trips[0], statistics.median(trips[1:]) / 2)


def _python_start_s() -> float:
    start = time.perf_counter()
    os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "-c", "pass"], {}), 0)
    return time.perf_counter() - start


def measure() -> tuple[Timing, Timing, float]:
    """The bare agent, the tapped one, and the time of `python -c pass`."""
    with tempfile.TemporaryDirectory() as folder:
        tapped = [str(Path(folder, "tapped"))]
        write_wrapper(tapped[0], Path(folder, "capture.pcapng"), ECHO_AGENT)
        starts: list[Callable[[], float]] = [
            lambda: _run(ECHO_AGENT, 1).start_s,
            lambda: _run(tapped, 1).start_s,
            _python_start_s,
        ]
        rounds = [[start() for start in starts] for _ in range(STARTS)]
        bare_s, tapped_s, python_s = map(statistics.median, zip(*rounds, strict=True))
        bare_frame_s, tapped_frame_s = (_run(argv, ROUND_TRIPS).frame_s for argv in (ECHO_AGENT, tapped))
    return Timing(bare_s, bare_frame_s), Timing(tapped_s, tapped_frame_s), python_s


if __name__ == "__main__":
    bare, tapped, python_s = measure()
    added_s = tapped.start_s - bare.start_s
    print(f"per frame: bare {bare.frame_s * 1e6:.0f} us, tapped {tapped.frame_s * 1e6:.0f} us")
    print(f"start-up: the wrapper adds {added_s * 1e3:.1f} ms; Python's own is {python_s * 1e3:.1f} ms")
