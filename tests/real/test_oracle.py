"""The oracle must allow all that the real agent was recorded to do, and all that the model can."""

from hypothesis import given, settings
from hypothesis import strategies as st

from flyology_scapy.capture.events import Exit
from flyology_scapy.protocol.frame import Frame, encode
from flyology_scapy.protocol.wire import Compensation, Kind
from flyology_sim.conform.cases import AUTHORITY, all_cases
from flyology_sim.conform.oracle import judge
from flyology_sim.images import SITUATIONS, Await, HookFault, Image, Pause, Send, SendDescriptors, Shut
from flyology_sim.peers.script import Reply
from flyology_sim.simulation import simulate_agent
from tests.simulator.recorded import script_step
from tests.support import recording

CASES = all_cases()
APPLICATIONS = [
    Image(),
    Image(faults=(SITUATIONS["never-ready"],), ready_timeout_s=-1),
    Image(faults=(SITUATIONS["never-ready"],), ready_timeout_s=0.02),
    Image(faults=(SITUATIONS["ready-slow"], SITUATIONS["prepare-slow"], SITUATIONS["server-drains-slowly"])),
    Image(faults=(HookFault("compensate", result=Compensation.Irreversible_Effects),)),
    Image(faults=(SITUATIONS["compensate-raises"], SITUATIONS["promoted-slow"])),
]


def test_every_recorded_reaction_is_allowed_and_no_altered_one():
    for row in recording("agent-reactions.jsonl"):
        steps = [script_step(step) for step in row["script"]]
        before = simulate_agent(steps[: row["stimulus_at"]], AUTHORITY, linger_s=0)
        awaited = sum(isinstance(step, Await) for step in steps[: row["stimulus_at"]])
        replies = before.replies[:awaited] + tuple(
            Reply(len(steps), encode(Frame(Kind[kind], AUTHORITY, sequence, bytes.fromhex(payload))))
            for kind, sequence, payload in (
                (r["kind"], r["sequence"], r["payload_hex"]) for r in row["replies"]
            )
        )
        reaction = before._replace(
            replies=replies, exit=None if row["exit"] == "alive" else Exit(row["exit"])
        )
        assert judge(steps, AUTHORITY, reaction).judgement == "conforms", (row["state"], row["stimulus"])
        assert judge(steps, AUTHORITY, reaction._replace(exit=Exit(0, 11))).judgement == "crash"
        extra = Reply(len(steps), encode(Frame(Kind.Commit_Message, AUTHORITY, len(replies) + 1)))
        assert judge(steps, AUTHORITY, reaction._replace(replies=(*replies, extra))).failed


def test_no_case_fails_the_model_whatever_its_application():
    for case in CASES:
        for image in APPLICATIONS[1:4]:
            reaction = simulate_agent(case.steps, case.authority, image, patience_s=9, linger_s=9)
            assert not judge(case.steps, case.authority, reaction).failed, (case.id, image)


@st.composite
def scripts(draw):
    steps = list(
        draw(st.sampled_from([case for case in CASES[:4] * 40 + CASES if case.authority == AUTHORITY])).steps
    )
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(steps) - 1))
        step, change = steps[at], draw(st.sampled_from(["insert", "hurry", "join", "split"]))
        if change == "insert":
            strays = [
                Pause(0.003),
                SendDescriptors(),
                Shut("both"),
                Shut("control"),
                Shut("capability"),
                step,
            ]
            steps.insert(at + 1, draw(st.sampled_from(strays)))
        elif change == "hurry":
            steps[at:] = [step, *(later for later in steps[at + 1 :] if not isinstance(later, Await | Pause))]
        elif isinstance(step, Send) and change == "split":
            cut = draw(st.integers(0, len(step.data)))
            steps[at : at + 1] = Send(step.data[:cut]), Pause(0.002), Send(step.data[cut:])
        elif isinstance(step, Send) and at and isinstance(steps[at - 1], Send):
            steps[at - 1 : at + 1] = [Send(steps[at - 1].data + step.data)]
    return steps


@settings(max_examples=max(500, settings().max_examples))
@given(scripts(), st.sampled_from(APPLICATIONS), st.integers(0, 99))
def test_no_script_fails_the_model(steps, image, seed):
    reaction = simulate_agent(steps, AUTHORITY, image, seed, patience_s=9, linger_s=9)
    verdict = judge(steps, AUTHORITY, reaction)
    assert not verdict.failed, verdict
