"""Each speed target, measured beside its peer."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import (
    FLYSHARK,
    HERE,
    ONE_FAILED_UPGRADE,
    ONE_UPGRADE,
    Bench,
    Command,
    python,
    shown,
)

FIELDS = [
    f"-eflyology.{name}" for name in ("kind", "coordinator", "upgrade", "candidate", "sequence", "length")
]
MOST_MEGABYTES = 300
_DEPLOYMENTS = 4_000
_CASES = 600
_PLAIN_AGENT = python("-I", "-S", HERE.parent / "tests" / "real" / "planted_agent.py")


class Race(NamedTuple):
    """`target` is the least that the peer's time divided by ours may be."""

    work: str
    peer: str
    target: float
    seconds: Callable[[], tuple[float, float]]


def _races(bench: Bench) -> Iterator[Race]:
    def timed(ours: Command, theirs: Command) -> tuple[float, float]:
        first, second = bench.best(ours, theirs)
        return first.seconds, second.seconds

    def checking(name: str, peer: str) -> tuple[float, float]:
        return timed((*FLYSHARK, "check", "-q", bench.input(name)), python(HERE / peer, bench.input(name)))

    def checking_one(capture: Path) -> tuple[float, float]:
        return timed((*FLYSHARK, "check", capture), ("tshark", "-n", "-r", capture))

    def exploring(*capture: Path) -> tuple[float, float]:
        ours = (*FLYSHARK, "explore", "--jobs", 1, "--runs", _DEPLOYMENTS, "-o", bench.folder / "explored")
        [frames] = re.findall(r"upgrades, ([\d,]+) frames", bench.text_of(ours))
        return timed(ours, python(HERE / "scapy_dissect.py", frames.replace(",", ""), *capture))

    def fuzzing() -> tuple[float, float]:
        # Both keep to one core: a loop has no other, and the fuzzer's cases would overlap on more.
        pinned = ("taskset", "-c", 0)
        fresh = ("sh", "-c", 'rm -rf "$0"; exec "$@"', bench.folder / "fuzzed")
        options = ("--jobs", 1, "--cases", _CASES, "-o", bench.folder / "fuzzed")
        return timed(
            (*pinned, *fresh, *FLYSHARK, "fuzz", *options, "--", *_PLAIN_AGENT),
            (*pinned, *python("-m", "benchmarks.greet", _CASES, *_PLAIN_AGENT)),
        )

    def tapping() -> tuple[float, float]:
        [milliseconds] = re.findall(
            r"adds (\S+) ms; .* (\S+) ms", bench.text_of(python("-m", "benchmarks.tap_delay"))
        )
        added, bare = (float(each) / 1000 for each in milliseconds)
        return added, bare

    def tshark(script: object, *options: str) -> Command:
        return ("tshark", "-n", f"-Xlua_script:{script}", "-r", *options)

    plugin, messages = bench.text_of((*FLYSHARK, "wireshark", "path")).strip(), 2 * bench.frames
    fields = (str(bench.input("upgrades")), "-Tfields", *FIELDS)
    analysed = (*fields, "-eflyology.phase", "-eflyology.rule")
    yield Race("`check -q`", "a dpkt loop over headers", 7, lambda: checking("upgrades", "dpkt_headers.py"))
    yield Race(
        "`check -q`, 30% of upgrades failing", "a dpkt loop over headers", 3,
        lambda: checking("failing", "dpkt_headers.py"),
    )  # fmt: skip
    yield Race("`check -q` over TCP", "dpkt parsing down to TCP", 4, lambda: checking("tcp", "dpkt_tcp.py"))
    yield Race(
        "`dissect -T fields`", "tshark with our plugin", 8,
        lambda: timed((*FLYSHARK, "dissect", *analysed), tshark(plugin, *analysed)),
    )  # fmt: skip
    yield Race("`check`, one upgrade", "tshark with no plugin", 1.5, lambda: checking_one(ONE_UPGRADE))
    yield Race(
        "`check`, one failed upgrade", "tshark with no plugin", 1.5, lambda: checking_one(ONE_FAILED_UPGRADE)
    )
    yield Race(
        "our plugin, analysis included", "an eight-field Lua dissector", 1 / 2,
        lambda: timed(tshark(plugin, *analysed), tshark(HERE / "eight_fields.lua", *fields)),
    )  # fmt: skip
    kernels = [python(HERE / f"kernel_{name}.py", messages) for name in ("flyshark", "simpy")]
    yield Race(f"kernel, {messages:,} messages", "SimPy", 2.5, lambda: timed(*kernels))
    explored = f"`explore`, {_DEPLOYMENTS:,} deployments, one core"
    yield Race(
        explored, "Scapy reading as many frames from a file", 1, lambda: exploring(bench.input("upgrades"))
    )
    yield Race(explored, "Scapy dissecting as many bare frames in memory", 1, exploring)
    yield Race(f"`fuzz`, {_CASES} cases, one core", "starting and greeting the agent", 1 / 2, fuzzing)
    yield Race("the tap's added start-up", "`python -c pass`", 1 / 5, tapping)


def targets(bench: Bench) -> Iterator[list[str]]:
    yield ["Work", "Peer", "Ours", "Peer's", "Peer's ÷ ours", "Target", "Met"]
    for race in _races(bench):
        ours, theirs = race.seconds()
        ratio = theirs / ours
        met = "yes" if ratio >= race.target else "**no**"
        yield [race.work, race.peer, shown(ours), shown(theirs), f"{ratio:.2f}", f"{race.target:g}", met]


def growth(bench: Bench) -> Iterator[list[str]]:
    sizes = (bench.frames, 10 * bench.frames)
    yield ["Command", "Input", *(f"{size:,} frames" for size in sizes), f"Under {MOST_MEGABYTES} MB"]
    checks = [("check", "-q"), ("check",)]
    commands = [*checks, ("dissect", "-Tfields", *FIELDS, "-eflyology.phase"), ("dissect",)]
    for name, its_commands in {"upgrades": commands, "failing": checks, "tcp": commands}.items():
        for words in its_commands:
            costs = [bench.once((*FLYSHARK, *words, bench.input(name, size))) for size in sizes]
            met = "yes" if max(cost.megabytes for cost in costs) < MOST_MEGABYTES else "**no**"
            yield [f"`{' '.join(words[:2])}`", name, *map(str, costs), met]
