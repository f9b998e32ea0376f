"""Records in an order that no peer would give them must still get a verdict."""

from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.capture.records import ORIGIN_PREFIX, RECORDER_SHIFT, Recorder
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import Sender
from tests.analysis.story import judged
from tests.support import CAPTURES


@cache
def runs():
    return [list(Capture(path).records())[:80] for path in sorted(CAPTURES.glob("*/*.pcapng"))]


def scrambled(random):
    """Part of one fixture, as any recorder's, with records moved, borrowed, spoilt and turned round."""
    run, kept = random.choice(runs()), random.choice([0.1, 0.3, 0.7, 1])
    records = [record for record in run if random.random() < kept] or run[:1]
    for _ in range(random.randrange(8)):
        at = random.randrange(len(records))
        here, other = records[at], random.choice(random.choice([run, random.choice(runs())]))
        match random.randrange(5):
            case 0:
                records.insert(random.randrange(len(records)), records.pop(at))
            case 1:
                records.insert(at, other._replace(channel=here.channel, time_ns=here.time_ns))
            case 2:
                records.insert(at, random.choice(run))
            case 3:
                records[at] = here._replace(data=here.data[:-1] or b"\0")
            case 4:
                records[at] = here._replace(sender=Sender(1 - here.sender))
    recorder = (ORIGIN_PREFIX | random.choice(list(Recorder))) << RECORDER_SHIFT
    return [r._replace(channel=recorder | r.channel % (1 << RECORDER_SHIFT), number=0) for r in records]


@given(st.randoms(use_true_random=True))
@settings(max_examples=settings().max_examples * 2)
def test_any_order_of_records_gets_a_verdict(random):
    try:
        report = check_records(scrambled(random))
    except FlysharkError as refusal:
        assert "share the id" in str(refusal)
        return
    for transaction in report.transactions:
        assert transaction.possible_phases
        assert transaction.cause or not transaction.troubled


def test_a_reply_after_the_close_moves_no_phase_whatever_follows_it():
    late = "spawn 1; Hello poke=7:1; close; Ack seq=5"
    assert judged(f"{late}; exit 0")[0] == judged(late)[0] == ["Cancelled|Failed"]
