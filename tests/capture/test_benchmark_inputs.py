"""The benchmarks' inputs hold what they claim to, and take the reader through many chunks."""

from collections import Counter, defaultdict

import pytest

from benchmarks import failing_input, inputs
from flyology_scapy import check
from flyology_scapy.capture.events import Reached, Read, decode_event
from flyology_scapy.capture.source import Capture
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind
from tests.support import transcript


def conversations(records):
    frames = defaultdict(list)
    for record in records:
        if not record.is_event:
            frames[record.channel].append((record.sender, record.data))
    return sorted(frames.values())


def outline(conversation):
    return [(sender, data[6], len(data), decode(data)[1].sequence) for sender, data in conversation]


def test_upgrades_go_as_in_the_recording(tmp_path):
    inputs.write_upgrades(tmp_path / "own", 39)
    recorded = outline(conversations(transcript("upgrade_promote"))[0])
    written = conversations(Capture(tmp_path / "own").records())
    assert list(map(outline, written)) == [recorded, recorded, recorded[:-2]]


@pytest.mark.parametrize(("rough", "pcapng"), [(False, False), (True, True)])
def test_tcp_carries_the_same_conversations(tmp_path, rough, pcapng):
    inputs.write_interleaved(tmp_path / "own", 4000, coordinators=30)
    inputs.write_tcp(tmp_path / "tcp", 4000, coordinators=30, rough=rough, pcapng=pcapng)
    over_tcp = Capture(tmp_path / "tcp", chunk_bytes=50_000).records()
    assert conversations(over_tcp) == conversations(Capture(tmp_path / "own").records())


def test_flyology_is_found_among_other_traffic(tmp_path):
    inputs.write_mixed(tmp_path / "mixed", 20_000)
    capture = Capture(tmp_path / "mixed", chunk_bytes=500_000)
    expected = conversations(record for batch in inputs.upgrades(78) for record in batch)
    assert conversations(capture.records()) == expected
    assert 18_000 < capture.packets < 22_000


def test_three_upgrades_in_ten_fail_and_no_rule_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(failing_input, "_SIMULATED_FRAMES", 9000)
    failing_input.write_failing(tmp_path / "failing", 25_000)
    records, report = list(Capture(tmp_path / "failing").records()), check(tmp_path / "failing")
    assert [finding for finding in report.findings if finding.severity.name == "error"] == []
    failed = [
        t for t in report.transactions if {Phase.Failed, Phase.Rollback_Required} & {*t.possible_phases}
    ]
    assert 0.25 < len(failed) / len(report.transactions) < 0.4
    lives = sorted(Counter(each.authority.coordinator for each in report.transactions).values())
    assert len(lives) > 100 and lives[-1] > 200
    texts = [r.data[48:] for r in records if not r.is_event and r.data[6] == Kind.Failure_Message]
    assert len(set(texts)) == len(texts) > 100
    events = [decode_event(record.data) for record in records if record.is_event]
    assert {event.reached for event in events if isinstance(event, Read)} == set(Reached)
    assert (times := [record.time_ns for record in records]) == sorted(times)


def test_violations_spoil_frames(tmp_path):
    inputs.write_violations(tmp_path / "spoilt", 1300)
    statuses = {decode(r.data)[0].name for r in Capture(tmp_path / "spoilt").records() if not r.is_event}
    assert statuses >= {"Decoded", "Bad_Magic", "Unsupported_Version", "Nonzero_Reserved"}
