"""The times that start strace's lines."""

import re

from flyology_scapy.capture.strace.syntax import ANY_LINE

SECOND_NS = 10**9
DAY_NS = 86_400 * SECOND_NS
_SETBACK_NS = 60 * SECOND_NS  # a time of day that goes back further than this is on the next day
_LATEST_NS = 2**63 - 1
_EPOCH_DIGITS = 9
_NS_PER_LAST_DIGIT = [SECOND_NS // 10**digits for digits in range(10)]


def is_relative(time: bytes | None) -> bool:
    return bool(time and b":" not in time and len(time.partition(b".")[0]) < _EPOCH_DIGITS)


class Clock:
    """Times of day (-t, -tt) count from the first midnight; intervals (-r) from the first line."""

    def __init__(self, now_ns: int = 0) -> None:
        self._now_ns = now_ns
        self._elapsed_ns = 0

    def read(self, time: bytes) -> int:
        seconds, _, fraction = time.partition(b".")
        if seconds.isdigit():
            time_ns = int(seconds + fraction) * _NS_PER_LAST_DIGIT[len(fraction)]
            return time_ns if time_ns < _LATEST_NS else _LATEST_NS
        hour, minute, second = map(int, seconds.split(b":"))
        time_ns = ((hour * 60 + minute) * 60 + second) * SECOND_NS + int(fraction.ljust(9, b"0"))
        time_ns += self._now_ns - self._now_ns % DAY_NS
        self._now_ns = time_ns + DAY_NS if time_ns < self._now_ns - _SETBACK_NS else time_ns
        return min(self._now_ns, _LATEST_NS)

    def accumulate(self, chunk: bytes) -> bytes:
        """Replace intervals with running totals: the lines that are skipped later count too."""
        return ANY_LINE.sub(self._total, chunk)

    def _total(self, line: re.Match[bytes]) -> bytes:
        if not line[2]:
            return line[0]
        self._elapsed_ns += self.read(line[2])
        return b"%s %d.%09d " % (line[1] or b"", *divmod(self._elapsed_ns, SECOND_NS))
