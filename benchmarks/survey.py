"""Every command and Python entry point, on a small input and a large one; and every kind of input."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import FLYSHARK, ONE_UPGRADE, Bench, Command, python
from benchmarks.targets import FIELDS

INPUTS = {
    "upgrades": "healthy upgrades",
    "gzip": "the same, gzipped",
    "pipe": "the same, from a pipe",
    "bare": "its frames alone, as Scapy writes them",
    "interleaved": "many coordinators, interleaved",
    "simulated": "simulated runs with task events",
    "violations": "a tenth of the frames violating",
    "tcp": "TCP",
    "rough-tcp": "TCP, split, repeated and reordered",
    "mixed": "Flyology as 1% of the packets",
    "strace": "an strace log",
}
_ONE_UPGRADE_FRAMES = 26
_AGENT = (*FLYSHARK, "agent")


class Job(NamedTuple):
    """`{}` is the input, and `{out}` an output. A job that builds an object for each field gets a `share`."""

    words: str
    input: str = "upgrades"
    share: float = 1.0


COMMANDS = [
    Job("check {}"),
    Job("check --json {}"),
    Job("dissect {}"),
    Job("dissect {} -Y flyology.kind==Failure_Message"),
    Job("dissect {} -x"),
    Job("dissect {} -V", share=0.1),
    Job("dissect {} -Tjson", share=0.1),
    Job("convert {} -w {out}"),
    Job("report {} -o {out}"),
    Job("decode --json <{}", "hex"),
    Job("replay {} -q", share=0.1),
    Job("simulate {} -w {out}", "scenario", 0.1),
]
CALLS = [
    Job("flyology_scapy: check(path)"),
    Job("flyology_scapy: sum(1 for _ in Checking(Capture(path)))"),
    Job("flyology_scapy: sum(1 for _ in Capture(path).records())"),
    Job("flyology_scapy: convert(path, output=out)"),
    Job("flyology_scapy: [decode(bytes.fromhex(line))[0] for line in open(path)]", "hex"),
    Job("flyology_scapy.analysis.dissection: [each.column('flyology.phase') for each in Dissection(path)]"),
    Job("flyshark.views.report: write_report(path, output=out)"),
    Job("flyology_sim.api: replay(path)", share=0.1),
    Job(
        "flyology_sim.api: simulate(load_scenario(path))",
        "scenario",
        0.1,
    ),
    Job("flyology_scapy.layers, scapy.utils: rdpcap(path)", share=0.1),
    Job("flyology_wireshark: sum(1 for _ in read_frames(path))", share=0.01),
]
SINGLE_RUNS: dict[str, Command] = {
    "--help": ("--help",),
    "fields": ("fields",),
    "rules": ("rules",),
    "wireshark path": ("wireshark", "path"),
    "demo": ("demo", "-o", "{folder}"),
    "explore": ("explore", "-o", "{folder}"),
    "run healthy-upgrade": ("run", "healthy-upgrade", "--", *_AGENT),
    "trace, of that run": ("trace", "-w", "{out}", "--", *FLYSHARK, "run", "healthy-upgrade", "--", *_AGENT),
    "replay, at our agent": ("replay", ONE_UPGRADE, "--", *_AGENT),
    "conform, of our agent": ("conform", "--", *_AGENT),
}


def _both_sizes(bench: Bench, job: Job) -> tuple[int, list[Path]]:
    frames = round(bench.frames * job.share)
    small = ONE_UPGRADE if job.input == "upgrades" else bench.input(job.input, _ONE_UPGRADE_FRAMES)
    return frames, [small, bench.input(job.input, frames)]


def _row(bench: Bench, label: str, frames: int, small: Command, large: Command) -> list[str]:
    [quick], slow = bench.best(small, enough_s=1.5), bench.once(large)
    return [f"`{label}`", str(quick), f"{frames:,}", str(slow)]


def commands(bench: Bench) -> Iterator[list[str]]:
    yield ["Command", "One upgrade", "Frames", "Those"]
    for job in COMMANDS:
        frames, paths = _both_sizes(bench, job)
        script = 'exec "$0" ' + job.words.format('"$1"', out='"$2"')
        small, large = (("sh", "-c", script, *FLYSHARK, path, bench.output) for path in paths)
        yield _row(bench, job.words.format("FILE", out="OUT"), frames, small, large)
    places = {"{out}": bench.output, "{folder}": bench.folder / "written"}
    for label, words in SINGLE_RUNS.items():
        [cost] = bench.best((*FLYSHARK, *(places.get(str(word), word) for word in words)), enough_s=1.5)
        yield [f"`{label}`", str(cost), "", ""]


def calls(bench: Bench) -> Iterator[list[str]]:
    yield ["Call, with Python's start and the imports", "One upgrade", "Frames", "Those"]
    for job in CALLS:
        frames, paths = _both_sizes(bench, job)
        modules, call = job.words.split(": ")
        program = "\n".join(
            [
                "import importlib, sys",
                "path, out = sys.argv[1:]",
                f"for module in map(importlib.import_module, {modules.split(', ')}):",
                f"    globals().update((n, getattr(module, n)) for n in dir(module) if n + '(' in {call!r})",
                call,
            ]
        )
        small, large = (python("-c", program, path, bench.output) for path in paths)
        yield _row(bench, call, frames, small, large)


def inputs(bench: Bench) -> Iterator[list[str]]:
    jobs = ["check -q", f"dissect -Tfields {' '.join(FIELDS)} -eflyology.phase", "convert -w /dev/null"]
    yield [f"{bench.frames:,} frames of", "Size", *(f"`{job.split()[0]}`" for job in jobs)]
    for name, label in INPUTS.items():
        path = bench.input("upgrades" if name == "pipe" else name)
        script = 'cat "$1" | "$0" {} -' if name == "pipe" else 'exec "$0" {} "$1"'
        costs = [bench.once(("sh", "-c", script.format(job), *FLYSHARK, path)) for job in jobs]
        yield [label, f"{path.stat().st_size / 1e6:,.0f} MB", *map(str, costs)]
