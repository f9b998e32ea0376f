import json
import subprocess
import sys
from random import Random

import pytest
from msgspec.structs import replace

from flyology_scapy.analysis.check.checking import check
from flyology_scapy.protocol.wire import Kind, Role
from flyology_sim.conform.cases import AUTHORITY, DEFAULT_PROVISION
from flyology_sim.conform.oracle import Judgement, judge
from flyology_sim.fuzz import mutators
from flyology_sim.fuzz.agents import AgentTarget
from flyology_sim.fuzz.fuzzing import fuzz, reproduce
from flyology_sim.fuzz.moves import Case, Flaw, Say
from flyology_sim.fuzz.paths import ACTIVE, CANARY, path_to, script_of
from flyology_sim.fuzz.seeds import seeds_in
from flyology_sim.fuzz.store import Progress, Suspect
from flyology_sim.fuzz.triage import Triage
from flyology_sim.fuzz.trials import Steering, side_by_side
from flyology_sim.images import SITUATIONS, Image
from flyology_sim.simulation import simulate_agent
from tests.fuzz.bugs import AGENT, BUGS
from tests.support import CAPTURES, flyshark

PLAIN = Case(AUTHORITY, DEFAULT_PROVISION, mutators.UPGRADE)
PROMOTE, CANCEL = Say(Kind.Promote_Message), Say(Kind.Cancel_Message)


def planned(numbers, seed=0):
    return list(
        AgentTarget([], DEFAULT_PROVISION).plan(seed, numbers, Steering(corpus=[PLAIN]), Random(seed))
    )


def triaged(traits, *cases, hang_s=1.0):
    target = AgentTarget([*AGENT, *traits], DEFAULT_PROVISION, patience_s=0.25)
    trials = side_by_side(lambda case, clock: target.play(case, clock, target.patience_s), cases)
    progress = Progress(target.argv, False, 0)
    progress.suspects = [Suspect(n, cases[n], trials[n].symptom, trials[n].traits) for n in sorted(trials)]
    triage = Triage(target, progress, hang_s, lambda reproducer, trial: None)
    while triage.advance(1):
        pass
    triage.close()
    return progress


def test_no_case_faults_the_model_whatever_its_application_does():
    images = [Image(), Image(faults=(SITUATIONS["ready-slow"], SITUATIONS["irreversible-effects"]))]
    for index, case in enumerate(planned(range(0, 3000, 5))):
        steps = script_of(case).steps
        if len(steps) < 100:
            reaction = simulate_agent(steps, case.authority, images[index % 2], linger_s=600)
            assert judge(steps, case.authority, reaction).judgement is Judgement.CONFORMS, case


def test_every_boundary_and_every_cell_comes_before_any_random_case():
    cases = planned(range(len(mutators.systematic(DEFAULT_PROVISION, Random(0)))))
    for bits in (8, 16, 32, 53, 63):
        edges = {2**bits - 1, 2**bits, 2**bits + 1, 2**64 - 1}
        for field in range(3):
            assert edges <= {case.authority[field] for case in cases}
            assert edges <= {case.provision[field] for case in cases}
    frames = [move for case in cases for move in case.moves if isinstance(move, Say)]
    assert set(range(2050)) <= {frame.size for frame in frames}
    assert {(cut,) for cut in range(1, 49)} <= {frame.cuts for frame in frames}
    assert len(cases) < 2000


def cluttered(*moves, **provision):
    noisy = (replace(m, cuts=(7,)) if isinstance(m, Say) and m.times == 1 else m for m in moves)
    authority = AUTHORITY._replace(coordinator=2**53 + 1)
    return Case(authority, DEFAULT_PROVISION._replace(**provision), tuple(noisy))


@pytest.mark.parametrize(
    ("bug", "judgement", "case"),
    [
        (
            "epoch-32-bits",
            "wrong reply",
            cluttered(*mutators.UPGRADE, topology_epoch=2**63, role=Role.Fenced),
        ),
        ("long-hello", "crash", cluttered(Say(Kind.Hello, size=2000), *mutators.UPGRADE[1:])),
        (
            "cancel-active-exit",
            "wrong exit",
            cluttered(*path_to(ACTIVE), PROMOTE, CANCEL, role=Role.Active_Only),
        ),
        ("promote-200", "refused valid", cluttered(*path_to(CANARY), replace(PROMOTE, times=300), CANCEL)),
        ("lingers-after-second-start", "hang", cluttered(*path_to(ACTIVE), Say(Kind.Start_Canary_Message))),
        (
            "fenced-commit",
            "accepted invalid",
            cluttered(*path_to(ACTIVE), Say(Kind.Commit_Message), role=Role.Fenced),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_finding_is_named_and_shrunk_to_its_essential_steps(bug, judgement, case):
    [finding] = triaged([bug], case).findings
    assert (finding.judgement, finding.steps, finding.shrunk) == (judgement, BUGS[bug], True)


def test_one_fault_in_many_states_is_one_finding_and_two_faults_are_two():
    flawed = [
        replace(PLAIN, moves=(*path_to(stage), Say(kind, Flaw(field, 1, "xor"))))
        for stage, kind in ((ACTIVE, Kind.Drain_Message), (CANARY, Kind.Promote_Message))
        for field in ("magic", "reserved_tail")
    ]
    findings = triaged(["any-magic", "any-reserved"], *flawed).findings
    assert [f.steps for f in findings] == [["Hello (magic xor 0x1)"], ["Hello (reserved_tail xor 0x1)"]]


def test_an_unusual_provision_excuses_neither_a_hang_nor_a_refusal_that_the_usual_one_meets_too():
    other = DEFAULT_PROVISION._replace(topology_epoch=8)
    stuck = Case(AUTHORITY, other, (*path_to(ACTIVE), Say(Kind.Drain_Message, size=255)))
    assert [finding.steps for finding in triaged(["drain-of-255"], stuck).findings] == [BUGS["drain-of-255"]]
    target = AgentTarget([*AGENT, "refuses-split-provision"], DEFAULT_PROVISION)
    split = Case(AUTHORITY, other, (Say(Kind.Hello), Say(Kind.Provision, cuts=(60,)), *path_to(CANARY)[2:]))
    [trial] = side_by_side(lambda case, clock: target.play(case, clock, 20), [split]).values()
    assert (trial.verdict.judgement, trial.instead.provision) == ("refused valid", DEFAULT_PROVISION)


def test_a_silence_that_ends_is_no_hang():
    progress = triaged(["slow-prepare"], replace(PLAIN, moves=path_to(3)), hang_s=20)
    assert (progress.findings, progress.unconfirmed, progress.suspects) == ([], 1, [])


def test_two_seconds_of_silence_are_a_hang_by_default(tmp_path):
    [finding] = fuzz([*AGENT, "slow-prepare"], tmp_path, cases=1, jobs=1).findings
    assert finding.judgement == "hang"


@pytest.mark.parametrize("traits", [["strict"], ["ready-at-once", "irreversible"]], ids="+".join)
def test_a_faithful_agent_gives_no_finding(tmp_path, traits):
    run = fuzz([*AGENT, *traits], tmp_path, cases=80, seed=3, jobs=1)
    assert (run.cases, run.findings, run.suspects, bool(run.notes)) == (80, [], 0, traits == ["strict"])
    assert 40 < len(run.covered) < len(run.cells)


def test_an_agent_that_declines_every_provision_is_no_finding_and_the_user_is_told(tmp_path):
    result = flyshark("fuzz", "--cases", 12, "--jobs", 1, "-o", tmp_path, "--", *AGENT, "picky")
    assert result.returncode == 0
    assert "--provision-from" in result.stdout and "\x1b" not in result.stdout


def test_a_finding_keeps_a_capture_its_stderr_and_a_command_that_reproduces_it(tmp_path):
    folder = tmp_path / "a folder"
    arguments = "fuzz", "--cases", 64, "-o", folder, "--", *AGENT, "shadow-uncompensated"
    result = flyshark(*arguments)
    [kept] = folder.glob("wrong-reply-*")
    assert result.returncode == 1 and "role = Shadow" in result.stdout
    assert (kept / "stderr.txt").read_text() == "fired: shadow-uncompensated\n"
    assert check(kept / "capture.pcapng").totals.frames == 12
    stored = json.loads((kept / "finding.json").read_text())
    assert (stored["version"], stored["play"]["authority"]) == (1, ["17", "5", "9"])
    assert subprocess.run([kept / "reproduce.sh"], capture_output=True).returncode == 1
    assert subprocess.run([kept / "reproduce.sh", *AGENT], capture_output=True).returncode == 0


def test_a_finding_stored_by_the_first_release_still_reproduces():
    stored = CAPTURES.parent / "tests" / "released" / "0.1.0" / "finding.json"
    assert reproduce(stored, [*AGENT, "shadow-uncompensated"]).verdict.judgement is Judgement.WRONG_REPLY


def test_a_capture_gives_seeds_and_a_provision(tmp_path):
    seeds = seeds_in([CAPTURES / "real" / "upgrade_promote.pcapng"])
    assert mutators.UPGRADE in [seed.moves for seed in seeds]
    scenario = tmp_path / "picky.toml"
    scenario.write_text(
        'version = 1\n[[steps]]\ndo = "start_initial"\nsignature = 99\nepoch = 3\nrole = "Fenced"\n'
    )
    assert flyshark("simulate", scenario, "-w", tmp_path / "picky.pcapng").returncode == 0
    run = fuzz([*AGENT, "picky"], tmp_path / "out", cases=4, jobs=1, captures=[tmp_path / "picky.pcapng"])
    assert not run.remark and ("Active", "Drain_Message") in run.covered


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a file of"),
        ('{"version": 2}', "version is 2"),
        ('{"version": 1}', "missing"),
        ("[" * 99999, "not a"),
    ],
    ids=["empty", "newer", "incomplete", "deep"],
)
def test_a_damaged_finding_is_one_line(tmp_path, content, cause):
    (tmp_path / "finding.json").write_text(content)
    result = flyshark("fuzz", "--reproduce", tmp_path, "--", sys.executable)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and cause in result.stderr
