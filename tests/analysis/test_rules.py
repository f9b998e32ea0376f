import pytest

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.analysis.check.rules import RULES, Severity
from flyology_scapy.protocol.frame import decode, encode
from flyology_scapy.protocol.wire import Kind
from tests.analysis.malformed import case
from tests.analysis.story import summary
from tests.support import RUN_NAMES, transcript


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_has_a_capture_that_breaks_it_and_nothing_else(rule):
    records, expected = case(rule)
    assert sorted(summary(check_records(records))[1]) == sorted(expected)


def errors(records):
    return [finding for finding in check_records(records).findings if finding.severity is Severity.error]


DAMAGE = {"magic": 1, "version": 5, "kind": 6, "reserved": 7, "coordinator": 8, "upgrade": 17, "sequence": 34}


@pytest.mark.parametrize(
    "run", ["upgrade_promote", "cancel_prepared", "readiness_deadline", "token_readiness"]
)
@pytest.mark.parametrize("field", DAMAGE)
def test_one_damaged_frame_gives_one_error_at_that_frame(run, field):
    records, offset = transcript(run), DAMAGE[field]
    for index, record in enumerate(records):
        if not record.is_event:
            data = record.data[:offset] + bytes([record.data[offset] ^ 0x40]) + record.data[offset + 1 :]
            found = errors([*records[:index], record._replace(data=data), *records[index + 1 :]])
            assert [finding.place.packet for finding in found] == [index + 1]


@pytest.mark.parametrize("run", ["upgrade_promote", "token_readiness"])
def test_a_repeated_frame_gives_one_error(run):
    records = transcript(run)
    for index, record in enumerate(records):
        if not record.is_event:
            found = errors([*records[: index + 1], *records[index:]])
            assert [(f.rule.id, f.place.packet) for f in found] == [("sequence.repeat", index + 2)]


def test_a_frame_that_the_capture_lost_is_not_the_peers_fault():
    records = transcript("upgrade_promote")
    for index, record in enumerate(records):
        if not record.is_event and record.data[6] not in (Kind.Drain_Message, Kind.Drained_Message):
            report = check_records(records[:index] + records[index + 1 :])
            outcomes, rules = summary(report)
            if record.data[6] == Kind.Acknowledgment and rules == ["upgrade.uncertain", "capture.hole"]:
                assert outcomes == ["Completed", "Completed|Rollback_Required"]  # it may have been late
            else:
                assert (outcomes, rules) == (["Completed", "Completed"], ["capture.hole"]), index


@pytest.mark.parametrize("run", RUN_NAMES)
def test_a_capture_may_begin_or_end_anywhere_without_an_error(run):
    records = transcript(run)
    for index in range(len(records)):
        assert errors(records[index:]) == errors(records[:index]) == [], index


def test_a_gap_that_no_lost_frame_explains_is_an_error():
    records = transcript("upgrade_promote")
    for index, record in enumerate(records):
        if not record.is_event:
            frame = decode(record.data)[1]
            skipping = record._replace(data=encode(frame._replace(sequence=frame.sequence + 1)))
            found = errors([*records[:index], skipping, *records[index + 1 :]])
            if frame.kind is Kind.Drain_Message and not found:  # an earlier Drain_Message may be lost
                assert (
                    "order.uncertain"
                    in summary(check_records([*records[:index], skipping, *records[index + 1 :]]))[1]
                )
            else:
                assert [(f.rule.id, f.place.packet) for f in found] == [("sequence.gap", index + 1)]


@pytest.mark.parametrize("kind", [Kind.Acknowledgment, Kind.Provision])
def test_a_failure_message_after_a_gap_shows_that_the_frames_arrived(kind):
    records = transcript("prepare_raises")
    lost = [record for record in records if not record.is_event and record.data[6] == kind][-1]
    outcomes, rules = summary(check_records([record for record in records if record is not lost]))
    assert (outcomes, sorted(rules)) == (["Completed", "Failed"], ["capture.hole", "upgrade.failed"])
