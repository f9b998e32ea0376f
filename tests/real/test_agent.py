"""`flyshark agent` as a real process, against what the real agent did. FLYSHARK_ALL_ROWS=1 runs every row."""

import socket
import subprocess
import sys
from random import Random

import pytest

from flyology_scapy import Capture
from flyology_scapy.capture.events import Carried, Exit
from flyology_scapy.layers import Flyology, FlyologyProvision
from flyology_scapy.protocol.wire import Compensation
from flyology_sim import testing
from flyology_sim.conform.cases import AUTHORITY
from flyology_sim.hosts.posix import drive_process
from flyology_sim.images import Await
from tests.real.agents import EVERYTHING, OURS, planted
from tests.simulator.recorded import script_step
from tests.support import FLYSHARK, flyshark, recording

ROWS = recording("agent-reactions.jsonl")
ROWS = ROWS if EVERYTHING else Random(4).sample(ROWS, 32)
PATIENCE_S = 30


@pytest.mark.parametrize("tapped", [False, True], ids=["bare", "tapped"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['state']}/{row['stimulus']}")
def test_it_reacts_as_recorded(row, tapped, tmp_path):
    argv = OURS + ["--never-ready"] * (row["state"] == "awaiting_readiness")
    if tapped:
        argv = [*FLYSHARK, "tap", "-w", str(tmp_path / "tap.pcapng"), "--", *argv]
    steps = [script_step(step) for step in row["script"]]
    awaited = sum(isinstance(step, Await) for step in steps[: row["stimulus_at"]])
    expected = [(reply["kind"], reply["sequence"], reply["payload_hex"]) for reply in row["replies"]]
    if alive := row["exit"] == "alive":  # so that a slow machine is not taken for silence
        steps += [script_step({"await": reply["kind"]}) for reply in row["replies"]]
    reaction, _ = drive_process(argv, steps, AUTHORITY, PATIENCE_S, 0.2 if alive else PATIENCE_S)
    frames = [reply.frame for reply in reaction.replies[awaited:]]
    assert [(frame.kind.name, frame.sequence, frame.payload.hex()) for frame in frames] == expected
    assert reaction.exit == (None if alive else Exit(row["exit"]))


def prepare(agent):
    assert agent.sr1(Flyology(kind="Hello")).sprintf("%kind%") == "Acknowledgment"
    agent.send(Flyology() / FlyologyProvision(topology_epoch=4))
    assert agent.sr1(Flyology(kind="Expect_Capability")).sprintf("%kind%") == "Capability_Ready"
    agent.send_listener()
    assert agent.recv().sprintf("%kind%") == "Capability_Adopted"
    assert agent.recv().epoch == 4


@pytest.mark.parametrize(
    ("request_", "start"), [(b"?", b"generation"), (b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1")]
)
def test_its_server_answers_on_loopback(spawn_agent, request_, start):
    agent = spawn_agent([*OURS, "--compensation", "nothing_to_do"], (1, 2, 2**64 - 1))
    prepare(agent)
    assert agent.sr1(Flyology(kind="Start_Canary_Message")).sprintf("%kind%") == "Ready_Message"
    assert agent.address[0] == "127.0.0.1"
    with socket.create_connection(agent.address, PATIENCE_S) as client, client.makefile("rb") as answer:
        client.sendall(request_)
        text = answer.read()
    assert text.startswith(start)
    assert text.endswith(b"generation 18446744073709551615\n")
    agent.send(Flyology(kind="Cancel_Message"))
    assert list(iter(agent.recv, None))[-1].compensation == Compensation.Nothing_To_Do
    assert agent.wait() == Exit(0)


def test_the_readiness_deadline_is_a_flag(spawn_agent):
    agent = spawn_agent([*OURS, "--never-ready", "--ready-timeout", "0.05"])
    prepare(agent)
    agent.send(Flyology(kind="Start_Canary_Message"))
    assert list(iter(agent.recv, None))[-1].text == b"candidate readiness deadline expired"


@pytest.mark.parametrize("field", [{"sequence": 2}, {"coordinator": 1}, {"candidate": 0}])
def test_a_field_that_the_frame_sets_is_kept(field, tmp_path):
    hello = Flyology(kind="Hello", **field)
    with testing.spawn_agent(planted()) as agent:
        assert agent.sr1(hello) is None
        assert agent.wait() == Exit(1)
        agent.write_capture(tmp_path / "case.pcapng")
    (sent,) = (record.data for record in Capture(tmp_path / "case.pcapng").records() if not record.is_event)
    assert sent == bytes(Flyology(kind="Hello", **AUTHORITY._asdict() | field))
    assert hello.fields.keys() == {"kind", *field}


def test_stacked_frames_are_numbered_and_other_descriptors_can_be_sent(spawn_agent):
    agent = spawn_agent(planted())
    agent.send(Flyology(kind="Hello") / Flyology() / FlyologyProvision() / Flyology(kind="Expect_Capability"))
    agent.send_listener([Carried.Not_A_Socket])
    assert list(iter(agent.recv, None))[-1].text == b"not a socket"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "missing Flyology process-generation authority"),
        (AUTHORITY.arguments(), "descriptors 3 and 4 are not a coordinator's lanes"),
        (["--fault", "nonsense"], "no fault is named 'nonsense'"),
        (["--never-ready", "--fault", "ready-slow"], "two faults are for 'ready'"),
        (["--never-redy"], "No such option: --never-redy"),
    ],
)
def test_misuse_is_one_line(arguments, said):
    result = flyshark("agent", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert said in result.stderr


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("flyshark.commands.agent", {"numpy", "scapy", "rich", "msgspec"}),
        ("flyology_sim.pytest_plugin", {"flyology_scapy", "flyology_sim.testing", "scapy"}),
    ],
)
def test_nothing_heavy_is_imported(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    assert heavy.isdisjoint(subprocess.check_output([sys.executable, "-c", code], text=True).split())
