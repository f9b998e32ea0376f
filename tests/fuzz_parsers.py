"""Fuzz one of our parsers with atheris, outside CI. Anything but a FlysharkError is a crash.

pip install atheris
python -m tests.fuzz_parsers pcapng /tmp/corpus -max_total_time=300
"""

import gzip
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["flyology_scapy", "flyology_sim"]):
    import flyology_scapy.capture.strace
    import flyology_scapy.capture.tcp.reassembler  # noqa: F401 - loaded lazily, so too late to be instrumented
    from flyology_scapy.analysis.check.checking import check
    from flyology_scapy.analysis.dissection import Dissection
    from flyology_scapy.analysis.filters import DisplayFilter
    from flyology_scapy.errors import FlysharkError
    from flyology_sim.scenarios.files import BUNDLED, parse_scenario, scenario_text

import dpkt

from tests.capture.tcp_builder import IPV4, IPV6, Segment, over_tcp, write_pcap
from tests.support import CAPTURES, RUNS, transcript

SCRATCH = tempfile.TemporaryDirectory()
INPUT = Path(SCRATCH.name, "input")
(PACKETS,) = Dissection(CAPTURES / "simulated" / "server-task-raises.pcapng")
SMALL_CAPTURES = [path for path in CAPTURES.glob("*/*.pcapng") if path.stat().st_size < 8000]


def read_capture(data):
    INPUT.write_bytes(data)
    for transaction in check(INPUT).transactions:
        assert transaction.possible_phases


def read_filter(data):
    DisplayFilter(data.decode(errors="surrogateescape")).mask(PACKETS)


def read_scenario(data):
    scenario = parse_scenario(data.decode(errors="replace"))
    assert parse_scenario(scenario_text(scenario)) == scenario


def pcap_seeds():
    for path in SMALL_CAPTURES:
        with path.open("rb") as source, INPUT.open("wb") as copy:
            dpkt.pcap.Writer(copy, linktype=252).writepkts(dpkt.pcapng.Reader(source))
        yield INPUT.read_bytes()


def tcp_seeds():
    for run in ("initial_only", "prepare_raises", "cancel_canary"):
        for hosts, size, handshake in ((IPV4, None, True), (IPV6, 70, True), (IPV4, 130, False)):
            segments = over_tcp(transcript(run), hosts=hosts, size=size, handshake=handshake, acks=handshake)
            yield write_pcap(INPUT, segments).read_bytes()
            yield write_pcap(INPUT, segments, 101, Segment.ip).read_bytes()


def strace_seeds():
    wanted = re.compile(rb"socketpair|clone|exec|send|recv|close|dup|kill|wait|exit|\+\+\+|---")
    for path in RUNS.glob("*.strace.gz"):
        yield b"".join(filter(wanted.search, gzip.decompress(path.read_bytes()).splitlines(True)))[:30_000]


def filter_seeds():
    yield b'flyology.kind == "Hello" || !(flyology.sequence in {1, 3..0x10}) && frame.number >= 2'
    yield b'flyology_event.message contains "a\\x41" or flyology_event.name matches "^S.*R$"'
    yield b"flyology.digest == 01:02 xor not flyology.upgrade != flyology.candidate"
    yield b'frame.time_relative < 0.5 and flyology.phase ~ "can" and any flyology.kind in {2..9}'


TARGETS = {
    "pcap": (read_capture, pcap_seeds()),
    "pcapng": (read_capture, map(Path.read_bytes, SMALL_CAPTURES)),
    "tcp": (read_capture, tcp_seeds()),
    "strace": (read_capture, strace_seeds()),
    "filters": (read_filter, filter_seeds()),
    "scenarios": (read_scenario, map(Path.read_bytes, BUNDLED.glob("*.toml"))),
}


def main(target, corpus, *libfuzzer_flags):
    read, seeds = TARGETS[target]
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(corpus, f"seed-{number}").write_bytes(seed)

    def one_input(data):
        with suppress(FlysharkError):
            read(data)

    # Instrumented runs leak some kilobytes each, so the limit on all memory is loose, and on one block tight.
    limits = ["-timeout=20", "-rss_limit_mb=8192", "-malloc_limit_mb=256"]
    flags = [f"-artifact_prefix={corpus}-", *limits, *libfuzzer_flags]
    atheris.Setup([sys.argv[0], corpus, *flags], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
