"""flyshark fuzz beside its peers, each on every core.

python -m benchmarks.fuzzing together [SECONDS]    bugs found, against boofuzz: one agent has them all
python -m benchmarks.fuzzing apart [SECONDS]       the same, with an agent and a budget for each bug
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measuring import leave_no_core_files
from flyology_sim.campaign import cores
from flyology_sim.fuzz.fuzzing import Fuzzed, fuzz
from flyology_sim.fuzz.store import STDERR
from tests.fuzz.bugs import AGENT, BUGS

Times = dict[str, float]


def ours(bugs: list[str], seconds: float) -> Times:
    """When each bug was first reported, confirmed and shrunk to its essential steps, within the budget."""
    found: Times = {}
    began = time.perf_counter()

    def watch(run: Fuzzed) -> None:
        if (spent := time.perf_counter() - began) <= seconds:
            for finding in run.findings:
                for bug in re.findall(r"fired: (\S+)", (run.folder / finding.name / STDERR).read_text())[-1:]:
                    if finding.shrunk and len(finding.steps) <= len(BUGS[bug]):
                        found.setdefault(bug, spent)
        if len(found) == len(bugs) or spent > seconds:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        fuzz([*AGENT, *bugs], Path(folder), seconds=seconds, watch=watch)
    return found


def theirs(bugs: list[str], seconds: float) -> tuple[Times, set[str]]:
    """When each bug first failed a case, and which fired at all. Nothing need be confirmed or shrunk."""
    found: Times = {}
    met: set[str] = set()
    with ExitStack() as stack:
        module = [sys.executable, "-m", "benchmarks.fuzz_boofuzz", str(seconds)]
        commands = [[*module, str(share), str(cores()), *AGENT, *bugs] for share in range(cores())]
        for process in [stack.enter_context(subprocess.Popen(c, stdout=subprocess.PIPE)) for c in commands]:
            for row in map(json.loads, process.communicate()[0].splitlines()):
                met.update(row.get("fired", ()))
                for bug in row["fired"] if row.get("failed") else ():
                    found[bug] = min(row["seconds"], found.get(bug, seconds))
            if process.returncode:
                raise SystemExit("boofuzz failed")
    return found, met


def compare(groups: list[list[str]], seconds: float) -> None:
    totals = [0, 0, 0]
    print("| Bug | flyshark | boofuzz |\n| --- | --- | --- |")
    for bugs in groups:
        mine, (other, met) = ours(bugs, seconds), theirs(bugs, seconds)
        totals = [total + len(part) for total, part in zip(totals, (mine, other, met), strict=True)]
        for bug in bugs:
            first = f"{mine[bug]:.1f} s" if bug in mine else "missed"
            second = f"{other[bug]:.1f} s" if bug in other else "met, unnoticed" if bug in met else "missed"
            print(f"| {bug} | {first} | {second} |", flush=True)
    print(f"| Found, of {len(BUGS)} | {totals[0]} | {totals[1]} (met {totals[2]}) |")


def together(seconds: float = 30) -> None:
    compare([list(BUGS)], seconds)


def apart(seconds: float = 30) -> None:
    compare([[bug] for bug in BUGS], seconds)


if __name__ == "__main__":
    leave_no_core_files()
    modes = {mode.__name__: mode for mode in (together, apart)}
    if sys.argv[1:2] not in [[name] for name in modes]:
        raise SystemExit(__doc__)
    modes[sys.argv[1]](*map(float, sys.argv[2:]))
