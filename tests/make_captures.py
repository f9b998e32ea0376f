"""Rewrite captures/ and its expected results: `python -m tests.make_captures`. Then read the diff."""

from flyology_scapy.analysis.check.checking import check
from flyology_scapy.analysis.check.expect import Expectation
from flyology_scapy.analysis.convert import convert
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.writer import write_capture
from flyology_sim.scenarios.files import bundled_names, load_scenario
from flyology_sim.simulation import simulate
from tests.analysis.malformed import CASES, case
from tests.support import CAPTURES, RUN_NAMES, strace_logs


def main():
    for folder in ("real", "malformed", "simulated"):
        (CAPTURES / folder).mkdir(parents=True, exist_ok=True)
    for run in RUN_NAMES:
        convert(*strace_logs(run), output=CAPTURES / "real" / f"{run}.pcapng")
    for rule in CASES:
        write_capture(CAPTURES / "malformed" / f"{rule}.pcapng", batched(case(rule)[0]))
    for name in bundled_names():
        write_capture(
            CAPTURES / "simulated" / f"{name}.pcapng", batched(simulate(load_scenario(name)).records())
        )
    for capture in CAPTURES.glob("*/*.pcapng"):
        Expectation.of(check(capture)).save(capture.with_suffix(".expect.json"))


if __name__ == "__main__":
    main()
