"""The bulk path may skip work, and never change an answer."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flyology_scapy.analysis.check import bulk
from flyology_scapy.analysis.check.checker import Checker
from flyology_scapy.analysis.check.checking import Settled, check_records
from flyology_scapy.analysis.check.episode import Episode
from flyology_scapy.capture.batch import Batch, batched
from flyology_scapy.capture.columns import Columns
from flyology_scapy.capture.records import Record, Recorder
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.wire import HEADER, Status
from tests.analysis.story import CANARY, DRAIN, GREET, PREPARE, PROMOTE, Story
from tests.support import recording

# {new} is the candidate and {old} the active image. The flag says whether the candidate takes over.
UPGRADE = (f"spawn {{new}}; {PROMOTE}; on {{old}}; {DRAIN}", True)
EPISODES = [
    UPGRADE,
    (
        f"spawn {{new}} epoch=1; {PROMOTE}; task server; "
        f"on {{old}}; task server cause=Normal_Completion; {DRAIN}",
        True,
    ),
    (f"on {{old}}; {DRAIN}; spawn {{new}}; {PROMOTE}", True),
    (f"on {{old}}; {DRAIN}; spawn {{new}} epoch=1; {PROMOTE}", True),
    (f"on {{old}}; crash; close; spawn {{new}}; {PROMOTE}", True),
    (f"spawn {{new}}; {PREPARE}; Cancel; Ack; exit 0; close", False),
    (f"spawn {{new}}; {CANARY}; Cancel; Revoked; Drained; Compensation; exit 0; close", False),
    (f"spawn {{new}}; {CANARY}; Cancel; Revoked; Drained; Compensation hex=02; exit 0; close", False),
    (f"spawn {{new}}; {GREET}; Failure no; close; kill", False),
    (f"spawn {{new}}; {GREET}; close; kill", False),
]


def life(story, episodes, shuts_down=True):
    story.tell(f"spawn 1; {PROMOTE}")
    old = 1
    for new, (text, takes_over) in enumerate(episodes, 2):
        story.tell(text.format(new=new, old=old))
        old = new if takes_over else old
    return story.tell(f"on {old}; {DRAIN}" if shuts_down else "")


def in_bulk(records, batch_rows):
    checker = bulk.BulkChecker(Checker())
    with patch.multiple(bulk, ROUND_ROWS=batch_rows, SMALL_INPUT_ROWS=0):
        for batch in batched(records, batch_rows):
            checker.feed(batch)
        checker.finish()
    settled = Settled(checker.checker.results, checker.repeats)
    return settled.transactions(), settled.findings, sum(map(len, checker.repeats))


@st.composite
def deployments(draw):
    recorder = draw(st.sampled_from(Recorder))
    random = draw(st.randoms(use_true_random=True))
    menu = draw(st.lists(st.sampled_from(EPISODES), min_size=1, max_size=3))
    streams = []
    for index in range(draw(st.integers(1, 4))):
        shares_origin = draw(st.booleans())
        story = Story(recorder, 17 + index * shares_origin, b"" if shares_origin else b"%d" % index)
        story.origin |= index << 16  # a recorder gives one id to one channel at a time
        for _ in range(draw(st.integers(1, 4))):  # the coordinator restarts
            life(story, random.choices(menu, k=draw(st.integers(0, 8))), draw(st.booleans()))
        streams.append(story.records)
    records = []
    burst = draw(st.sampled_from([1, 10, 10_000]))
    while streams := [stream for stream in streams if stream]:
        stream = random.choice(streams)
        records += stream[:burst]
        del stream[:burst]
    for _ in range(draw(st.integers(0, 4))):
        at, other = random.randrange(len(records)), random.choice(records)
        data = bytearray(records[at].data)
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        record = records[at]
        records[at : at + 1] = random.choice(
            [
                [record._replace(data=bytes(data))],
                [record._replace(data=bytes(data))],
                [record._replace(channel=other.channel)],
                [record._replace(data=record.data[:-1] or b"\0")],
                [record, other],
                [],
            ]
        )
    return records


@given(deployments(), st.sampled_from([7, 50, 300, 10_000]))
@settings(max_examples=settings().max_examples // 3)
def test_the_bulk_path_gives_the_scalar_checkers_answers(records, batch_rows):
    try:
        expected = check_records(records)
    except FlysharkError:  # twins that cannot be told apart
        with pytest.raises(FlysharkError, match="share the id"):
            in_bulk(records, batch_rows)
        return
    with patch.object(Episode, "may_pause", lambda _: False):  # a pause ends a transaction's records early
        transactions, findings, _ = in_bulk(records, batch_rows)
    assert transactions == expected.transactions
    assert sorted(findings) == sorted(expected.findings)


def test_a_damaged_spawn_begins_no_episode():
    story = Story(Recorder.Tap)
    for _ in range(4):
        life(story, [UPGRADE])
    at = len(story.records) * 3 // 4
    story.records[at] = story.records[at]._replace(data=story.records[at].data[:-1])
    assert in_bulk(story.records, 10_000)[0] == check_records(story.records).transactions


def test_steady_upgrades_are_judged_once():
    for recorder in Recorder:
        for episode in EPISODES[:4] + EPISODES[5:8]:
            transactions, findings, repeated = in_bulk(life(Story(recorder), [episode] * 100), 200)
            assert (len(transactions), findings) == (101, [])
            assert repeated > 90


def test_short_lives_are_judged_once():
    for recorder in (Recorder.Strace, Recorder.Tcp):
        for upgrades in (0, 1):
            lives = [
                life(Story(recorder, coordinator=n, name=b"%d" % n), [UPGRADE] * upgrades)
                for n in range(1, 101)
            ]
            transactions, findings, repeated = in_bulk([record for each in lives for record in each], 300)
            assert findings == []
            assert repeated > len(transactions) * 0.85


def test_header_columns_agree_with_decode_on_every_vector():
    frames = [
        data for vector in recording("vectors.jsonl") if len(data := bytes.fromhex(vector["hex"])) >= 48
    ]
    batch = Batch.from_records([Record(0, 0, 0, False, data) for data in frames])
    header = Columns(batch.buffer, batch.start, HEADER)
    accepted = header.are_valid() & (batch.length == 48 + header["length"].astype(np.int64))
    assert accepted.tolist() == [decode(data)[0] is Status.Decoded for data in frames]
