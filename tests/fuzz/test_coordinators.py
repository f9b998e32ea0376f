import sys
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import Kind
from flyology_sim.fuzz.coordinators import probe_coordinator
from flyology_sim.fuzz.fuzzing import fuzz, reproduce
from flyology_sim.fuzz.moves import End, Flaw, Say
from flyology_sim.fuzz.trials import side_by_side
from tests.support import FLYSHARK, flyshark

PLANTED = [sys.executable, "-I", "-S", str(Path(__file__).with_name("planted_coordinator.py"))]


@cache
def faithful():
    return probe_coordinator(PLANTED, 20)


def verdict(bugs, kind, moves):
    target = faithful()._replace(argv=[*PLANTED, *bugs])
    case = replace(next(point.place for point in target.points if point.kind is kind), moves=moves)
    patience_s = 0.5 if "hangs-at-eof" in bugs else 20
    return side_by_side(lambda case, clock: target.play(case, clock, patience_s), [case])[0].verdict


@pytest.mark.parametrize(
    ("bug", "kind", "move", "judgement"),
    [
        (
            "any-proof",
            Kind.Ready_Message,
            Say(Kind.Ready_Message, Flaw("epoch", 1, "add")),
            "accepted invalid",
        ),
        (
            "any-sequence",
            Kind.Acknowledgment,
            Say(Kind.Acknowledgment, Flaw("sequence", 2)),
            "accepted invalid",
        ),
        (
            "any-compensation",
            Kind.Compensation_Message,
            Say(Kind.Compensation_Message, size=2),
            "accepted invalid",
        ),
        ("strict-utf-8", Kind.Acknowledgment, Say(Kind.Failure_Message, size=1, fill=b"\xff"), "crash"),
        (
            "needs-whole-frames",
            Kind.Prepared_Message,
            Say(Kind.Prepared_Message, cuts=(50,)),
            "refused valid",
        ),
        ("hangs-at-eof", Kind.Capability_Ready, End("control"), "hang"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_faulty_coordinator_is_told_from_a_faithful_one(bug, kind, move, judgement):
    assert verdict([bug], kind, (move,)).judgement == judgement
    assert verdict([], kind, (move,)).judgement == "conforms"


def test_a_campaign_finds_a_fault_on_the_wire_and_reproduces_it(tmp_path):
    result = flyshark(
        "fuzz", "--coordinator", "--cases", 2, "-o", tmp_path, "--", *PLANTED, "skips-sequence", "{}"
    )
    [kept] = tmp_path.glob("wrong-reply-*")
    assert result.returncode == 1 and "sequence.gap" in result.stdout
    assert reproduce(kept, [*PLANTED, "skips-sequence"]).verdict.failed


def test_our_own_coordinator_gives_no_finding(tmp_path):
    scenario = tmp_path / "one.toml"
    scenario.write_text('version = 1\n[[steps]]\ndo = "start_upgrade"\n[[steps]]\ndo = "cancel"\n')
    run = fuzz([*FLYSHARK, "run", scenario, "--"], tmp_path / "out", coordinator=True, cases=8, jobs=1)
    assert (run.cases, run.findings, run.suspects, run.remark) == (8, [], 0, "")


def test_a_command_that_starts_no_image_is_refused(tmp_path):
    with pytest.raises(FlysharkError, match="never started the stand-in"):
        fuzz([sys.executable, "-S", "-c", "pass"], tmp_path, coordinator=True, jobs=1)
