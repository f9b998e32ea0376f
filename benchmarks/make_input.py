"""Write one of the benchmarks' inputs: python -m benchmarks.make_input NAME FRAMES OUT"""

import gzip
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks import inputs
from benchmarks.failing_input import write_failing
from benchmarks.strace_input import write_strace_log
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.writer import write_capture
from flyology_sim.scenarios.files import bundled_names, load_scenario, save_scenario
from flyology_sim.scenarios.model import Scenario, Step
from flyology_sim.simulation import simulate

_UPGRADE = (Step("start_upgrade"), Step("begin_canary"), Step("promote"))
_UPGRADES_PER_RUN = 100


def _healthy(upgrades: int) -> Scenario:
    return Scenario((Step("start_initial"), *_UPGRADE * upgrades, Step("shutdown")))


def _simulated(frames: int) -> Iterator[Record]:
    """Long healthy runs, and after each a bundled scenario, with their calls and task events."""
    bundled = [load_scenario(name) for name in bundled_names()]
    for seed in count():
        for scenario in (_healthy(_UPGRADES_PER_RUN), bundled[seed % len(bundled)]):
            for record in simulate(scenario, seed).records():
                frames -= not record.is_event
                yield record
        if frames <= 0:
            return


def _write_gzip(path: Path, frames: int) -> None:
    inputs.write_upgrades(plain := path.with_suffix(".plain"), frames)
    with plain.open("rb") as source, gzip.open(path, "wb", 6) as packed:
        shutil.copyfileobj(source, packed)
    plain.unlink()


def _write_hex(path: Path, frames: int) -> None:
    with path.open("w") as file:
        for batch in inputs.upgrades(frames):
            file.writelines(f"{data.hex()}\n" for data in batch.take(~batch.is_event).contents())


WRITERS: dict[str, Callable[[Path, int], object]] = {
    "upgrades": inputs.write_upgrades,
    "bare": inputs.write_bare_frames,
    "gzip": _write_gzip,
    "interleaved": inputs.write_interleaved,
    "violations": inputs.write_violations,
    "failing": write_failing,
    "simulated": lambda path, frames: write_capture(path, batched(_simulated(frames))),
    "tcp": inputs.write_tcp,
    "rough-tcp": partial(inputs.write_tcp, rough=True, pcapng=True),
    "mixed": inputs.write_mixed,
    "strace": partial(write_strace_log, run="upgrade_promote"),
    "unfiltered-strace": write_strace_log,
    "hex": _write_hex,
    "scenario": lambda path, frames: save_scenario(_healthy(frames // inputs.FRAMES_PER_UPGRADE), path),
}

if __name__ == "__main__":
    name, frames, output = sys.argv[1:]
    WRITERS[name](Path(output), int(frames))
