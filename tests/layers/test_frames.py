import random
import socket
import subprocess
import sys
from collections import Counter

import pytest
from scapy.packet import Padding, Raw, fuzz, ls
from scapy.supersocket import StreamSocket
from scapy.utils import hexdump

from flyology_scapy import layers
from flyology_scapy.layers import (
    Flyology,
    FlyologyCompensation,
    FlyologyFailure,
    FlyologyProof,
    FlyologyProvision,
    frames_of,
)
from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.payloads import decode_payload
from flyology_scapy.protocol.wire import AGENT_KINDS, Kind, Status
from tests.support import recording

NAMES = vars(layers) | {"Raw": Raw, "Padding": Padding}


def test_every_vector_round_trips_and_shows_the_real_decoders_values():
    for vector in recording("vectors.jsonl"):
        data = bytes.fromhex(vector["hex"])
        if not data:
            continue
        packet = Flyology(data)
        assert bytes(packet) == data
        assert packet.summary().isprintable()
        packet.clear_cache()
        assert bytes(packet) == data
        if vector["decode"] != "Decoded":
            continue
        assert packet.sprintf("%Flyology.kind%") == vector["kind"]
        for key in ("coordinator", "upgrade", "candidate", "sequence", "length"):
            assert getattr(packet, key) == vector[key]
        payload = dict(vector.get("payload", {}))
        if payload.pop("result", None) == "Wrong_Length" and vector["length"]:
            assert type(packet.payload) is Raw
        for key, value in payload.items():
            assert packet.payload.sprintf(f"%{key}%") == str(value)


@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (FlyologyProvision(role="Fenced"), Kind.Provision),
        (FlyologyProof(), Kind.Prepared_Message),
        (FlyologyCompensation(), Kind.Compensation_Message),
        (FlyologyFailure(text="no"), Kind.Failure_Message),
    ],
)
def test_a_payload_picks_the_kind_and_the_kind_picks_the_payload(layer, kind):
    packet = Flyology(coordinator=17) / layer
    frame = packet.to_frame()
    assert frame == Frame(kind, Authority(17, 1, 1), 1, bytes(layer))
    assert decode_payload(kind, frame.payload)[0] is Status.Decoded
    read = Flyology.from_frame(frame)
    assert read.payload == layer
    assert bytes(eval(read.command(), NAMES)) == bytes(packet)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"magic": b"NOPE"}, "Bad_Magic"),
        ({"version": 2}, "Unsupported_Version"),
        ({"kind": 99}, "Unknown_Message"),
        ({"reserved": 1}, "Nonzero_Reserved"),
        ({"reserved_tail": 1}, "Nonzero_Reserved"),
        ({"upgrade": 0}, "Invalid_Identity"),
        ({"sequence": 0}, "Invalid_Sequence"),
        ({"length": 2049}, "Oversized_Payload"),
        ({"length": 3}, "Need_More_Data"),
    ],
)
def test_an_invalid_frame_is_built_as_given(fields, status):
    data = bytes(Flyology(**fields))
    assert decode(data)[0].name == status
    assert Flyology(data).summary().endswith(f"[{status}]")
    with pytest.raises(ValueError, match=status):
        Flyology(data).to_frame()


def test_a_digest_is_never_cut():
    with pytest.raises(ValueError, match="64 bytes do not fit in 32"):
        bytes(FlyologyProof(digest="ab" * 32))


def test_a_length_that_was_right_follows_an_edit_and_any_other_stays():
    right = Flyology(bytes(Flyology() / FlyologyFailure(text="one")))
    right.text = "longer"
    assert (right.length, right.copy().to_frame().payload) == (6, b"longer")
    right.length = 6
    right.text = "x"
    assert decode(bytes(right))[0] is Status.Need_More_Data
    wrong = Flyology(bytes(right))
    wrong.text = "xy"
    assert Flyology(bytes(wrong)).length == 6
    del wrong.length
    assert wrong.to_frame().payload == b"xy"


def test_frames_stack_and_each_has_its_own_length():
    packet = Flyology() / FlyologyProvision() / Flyology(kind="Expect_Capability", sequence=2)
    read = Flyology(bytes(packet) + b"FL")
    assert read.layers() == [Flyology, FlyologyProvision, Flyology, Padding]
    assert [frame.length for frame in frames_of(read)] == [64, 0]
    assert read.summary() == (
        "Flyology Provision 1/1/1 #1 / Provision epoch=1 role=Canary_Safe"
        " / Flyology Expect_Capability 1/1/1 #2 / Padding"
    )


def test_failure_text_cannot_drive_a_terminal(capsys):
    packet = Flyology(bytes(Flyology() / FlyologyFailure(text="\x1b[2J\r\x07\x9b\u202e%s{")))
    packet.show()
    packet.show2()
    ls(packet)
    hexdump(packet)
    print(packet.summary(), packet.command(), repr(packet), packet.sprintf("%FlyologyFailure.text%"))
    shown = capsys.readouterr().out
    assert shown.count(r"\x1b[2J") == 7
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("payload", [Raw, FlyologyProvision, FlyologyFailure])
def test_fuzzed_frames_vary_and_get_past_the_magic(payload):
    random.seed(1)
    template = fuzz(Flyology() / payload())
    built = [bytes(template) for _ in range(100)]
    statuses = Counter(decode(data)[0] for data in built)
    assert len(set(built)) == 100
    assert len(statuses) >= 5
    assert statuses[Status.Decoded] > 40
    assert not statuses.keys() & {Status.Bad_Magic, Status.Wrong_Length, Status.Need_More_Data}
    assert "Flyology" in template.summary() + template.show(dump=True)


def test_each_command_has_its_replies():
    def replies(command):
        return {kind.name for kind in Kind if Flyology(kind=kind).answers(Flyology(kind=command))}

    recovery = {"Admission_Revoked_Message", "Drained_Message", "Compensation_Message", "Failure_Message"}
    assert replies("Hello") == replies("Promote_Message") == {"Acknowledgment", "Failure_Message"}
    assert replies("Provision") == {"Prepared_Message", "Failure_Message"}
    assert replies("Start_Canary_Message") == recovery | {"Ready_Message"}
    assert replies("Cancel_Message") == recovery | {"Acknowledgment"}
    assert replies("Drain_Message") == replies("Shutdown_Message") == {"Drained_Message", "Failure_Message"}
    assert replies("Activate") == replies(99) == {"Failure_Message"}
    assert not any(replies(kind) for kind in AGENT_KINDS)
    assert not Flyology(kind="Acknowledgment", upgrade=2).answers(Flyology(kind="Hello"))


@pytest.fixture
def lane():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(30)
        yield StreamSocket(ours, Flyology), theirs


def test_sr1_skips_what_is_no_answer_and_leaves_what_follows(lane):
    stream, agent = lane
    foreign = Flyology(kind="Acknowledgment", upgrade=2)
    agent.sendall(bytes(foreign / Flyology(kind="Acknowledgment") / Flyology(sequence=2) / FlyologyProof()))
    reply = stream.sr1(Flyology(kind="Hello"), timeout=30, verbose=False, threaded=False)
    assert bytes(reply) == bytes(Flyology(kind="Acknowledgment"))
    assert agent.recv(100) == bytes(Flyology(kind="Hello"))
    assert stream.recv().layers() == [Flyology, FlyologyProof]


@pytest.mark.parametrize("read_size", [1, 47, 49, 100])
def test_a_stream_socket_joins_frames_that_are_split_across_reads(lane, read_size):
    stream, agent = lane
    sent = [bytes(Flyology() / FlyologyFailure(text="FLYU" * size)) for size in (0, 512, 3)]
    agent.sendall(b"".join(sent))
    assert [bytes(stream.recv(read_size)) for _ in sent] == sent


def test_the_import_leaves_out_the_slow_parts_of_scapy():
    code = "import sys, flyology_scapy.layers; print({'scapy.layers.inet', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
