import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from flyology_scapy.analysis.check.channel import Channel
from flyology_scapy.analysis.check.rules import LATE
from flyology_scapy.capture.records import Recorder
from flyology_scapy.protocol.frame import decode, encode
from flyology_scapy.protocol.payloads import decode_payload
from flyology_scapy.protocol.wire import Kind, Status, sender_of
from flyology_sim import strategies
from flyology_sim.explore import examine
from flyology_sim.scenarios.files import parse_scenario, scenario_text


@given(strategies.frames())
def test_frames_decode_and_so_do_their_payloads(frame):
    assert decode(encode(frame)) == (Status.Decoded, frame)
    assert decode_payload(frame.kind, frame.payload)[0] is Status.Decoded


@pytest.mark.parametrize("status", strategies.FRAME_STATUSES)
@given(data=st.data())
@settings(max_examples=settings().max_examples // 3)
def test_invalid_frames_get_the_status_asked_for(status, data):
    assert decode(data.draw(strategies.invalid_frames(status)))[0] is status


def test_no_invalid_frame_is_decoded():
    with pytest.raises(ValueError, match="no invalid frame decodes as Decoded"):
        find(strategies.invalid_frames(Status.Decoded), bool)


@given(strategies.conversations())
def test_conversations_break_no_rule(conversation):
    channel = Channel(Recorder.Tcp)
    breaches = [channel.frame(sender_of(frame.kind), encode(frame))[1] for frame in conversation]
    assert conversation[0].kind is Kind.Hello
    assert {breach.rule for breach in breaches if breach} <= {LATE}


@pytest.mark.parametrize("kind", [Kind.Promote_Message, Kind.Compensation_Message, Kind.Failure_Message])
def test_conversations_get_far(kind):
    quick = settings(max_examples=100, phases=["generate"])
    assert find(strategies.conversations(), lambda sent: kind in [f.kind for f in sent], settings=quick)


@given(strategies.scenarios())
def test_scenarios_can_be_saved_and_break_nothing_new(scenario):
    assert parse_scenario(scenario_text(scenario)) == scenario
    assert [finding for finding in examine(scenario) if finding.hazard is None] == []
