import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyology_scapy.protocol import policy
from flyology_scapy.protocol.frame import (
    HARMLESS_FRAME,
    Authority,
    decode,
    encode,
    encoded_length,
    inspect_header,
)
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, encode_payload
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import U64_MAX, Compensation, Status
from flyology_sim.strategies import frames
from tests.support import recording


def test_every_vector_gets_the_real_decoders_answer():
    vectors = recording("vectors.jsonl")
    assert len(vectors) == 1500
    for vector in vectors:
        data = bytes.fromhex(vector["hex"])
        status, frame = decode(data)
        assert status.name == vector["decode"]
        assert inspect_header(data[:48])[0].name == vector["inspect_header"]
        if status is not Status.Decoded:
            assert frame == HARMLESS_FRAME
            continue
        keys = ("kind", "coordinator", "upgrade", "candidate", "sequence", "length")
        assert (frame.kind.name, *frame.authority, frame.sequence, len(frame.payload)) == tuple(
            vector[key] for key in keys
        )
        assert (encode(frame), encoded_length(frame)) == (data, len(data))
        result, payload = decode_payload(frame.kind, frame.payload)
        assert result.name == vector.get("payload", {"result": "Decoded"})["result"]
        if payload is not None:
            assert encode_payload(payload) == frame.payload


def test_the_policy_is_the_real_one():
    real = recording("policy.json")
    assert len(real["transitions"]) == 240
    for row in real["transitions"]:
        after = policy.phase_after(policy.Phase[row["phase"]], policy.Command[row["command"]])
        assert (after and after.name) == row["phase_after"]
    for phase, row in zip(policy.Phase, real["phases"], strict=True):
        assert row == {
            "phase": phase.name,
            "terminal": phase in policy.TERMINAL,
            "cancellation_allowed": phase in policy.CANCELLATION_ALLOWED,
            "promotion_committed": phase in policy.PROMOTION_COMMITTED,
        }


@pytest.mark.parametrize(
    "frame",
    [
        HARMLESS_FRAME._replace(sequence=0),
        HARMLESS_FRAME._replace(sequence=2**64),
        HARMLESS_FRAME._replace(authority=Authority(1, 0, 1)),
        HARMLESS_FRAME._replace(payload=bytes(2049)),
    ],
)
def test_a_frame_that_would_not_decode_is_not_encoded(frame):
    with pytest.raises(ValueError, match="cannot encode"):
        encode(frame)


@pytest.mark.parametrize("payload", [Proof(0, bytes(32)), Proof(1, b"short"), Provision(topology_schema=0)])
def test_a_payload_that_would_not_decode_is_not_encoded(payload):
    with pytest.raises(ValueError, match=r"cannot encode|32 bytes"):
        encode_payload(payload)


def test_a_compensation_is_one_byte():
    assert encode_payload(Compensation.Compensated) == b"\x03"


def test_an_authority_survives_the_command_line():
    authority = Authority(17, U64_MAX, 9)
    assert Authority.from_arguments(["./agent", "--x=1", *authority.arguments()]) == authority
    with pytest.raises(ValueError, match="duplicate Flyology coordinator"):
        Authority.from_arguments(authority.arguments() * 2)
    with pytest.raises(ValueError, match="missing"):
        Authority.from_arguments(authority.arguments()[1:])
    with pytest.raises(ValueError, match="invalid"):
        Authority.from_arguments(Authority(17, 0, 9).arguments())


@given(st.lists(frames()), st.integers(1, 200))
def test_a_stream_gives_the_same_frames_however_it_is_split(sent, size):
    stream, decoder = b"".join(map(encode, sent)), StreamDecoder()
    pieces = [p for at in range(0, len(stream), size) for p in decoder.feed(stream[at : at + size])]
    assert [decode(piece)[1] for piece in pieces] == sent
    assert decoder.finish() == b""


@given(st.lists(st.one_of(st.binary(max_size=100), frames().map(encode))))
def test_a_stream_loses_no_byte(writes):
    decoder = StreamDecoder()
    pieces = [piece for data in writes for piece in decoder.feed(data)]
    assert b"".join(pieces) + decoder.finish() == b"".join(writes)


def test_the_core_imports_nothing_heavy():
    code = "import sys, flyology_scapy.protocol.conversation, flyology_scapy.capture.exported_pdu;"
    code += "print({'scapy', 'numpy', 'click'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
