"""Many small stories in one capture, since starting tshark costs more than reading them."""

import random
from dataclasses import replace
from functools import cache

from flyology_scapy.capture import events
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.records import (
    IMAGE_MASK,
    ORIGIN_SHIFT,
    RECORDER_SHIFT,
    Record,
    Recorder,
    origin_id,
)
from flyology_scapy.capture.source import Capture
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.wire import HEADER_LENGTH, U64_MAX, Kind, Sender, sender_of
from tests.analysis.story import story
from tests.support import CAPTURES, recording

START_NS = 1_700_000_000_000_000_000
FILES = sorted(CAPTURES.glob("*/*.pcapng"))
AWKWARD_TEXTS = [
    b"",
    b"\x1b[2J\x1b]0;owned\x07 \x9b31m \xc2\x9b31m",
    b'<b a="1">&amp;</packet>\n</packet>\n<packet> %s %n [red]',
    b"tab\there\r\nnul\0 back\\slash 'single' \"double\" comma, end ",
    "é ß 日本 🦈 \u202e \u2028 \ufeff \U000e0041 \uffff".encode(),
    b"\xc0\x80 \xed\xa0\x80 \xf4\x90\x80\x80 \xe2\x82 \xe2\x82\xac\xac \x7f\x80 \xff \xf8\x88\x80\x80",
    b"x" * 255 + "€".encode() * 590,
]
EDGES = [1, 2, 255, 256, 2**31, 2**32 - 1, 2**32, 2**53 + 1, 2**63, 10**19, U64_MAX - 1, U64_MAX]


@cache
def records_of(path):
    return list(Capture(path).records())


def apart(stories):
    """One story after another, each with coordinators of its own."""
    origins, now_ns = {}, START_NS
    for index, records in enumerate(stories):
        shift_ns = now_ns - records[0].time_ns if records else 0
        for record in records:
            number = origins.setdefault((index, record.channel >> ORIGIN_SHIFT), len(origins))
            recorder = record.channel >> RECORDER_SHIFT << RECORDER_SHIFT
            channel = recorder | number << ORIGIN_SHIFT | record.channel & IMAGE_MASK
            now_ns = record.time_ns + shift_ns
            yield record._replace(channel=channel, time_ns=now_ns)


def write(path, records):
    write_capture(path, batched(records))
    return path


def alone(data, sender=Sender.Agent, is_event=False):
    return [Record(START_NS, origin_id(Recorder.Tap, b"") | 1, sender, is_event, data)]


def vectors(step=1):
    """The inputs that Flyology's own decoder was given."""
    return [
        alone(bytes.fromhex(row["hex"]), Sender(i % 2))
        for i, row in enumerate(recording("vectors.jsonl")[::step])
    ]


def awkward():
    """Text that tries to be more than text, numbers that a double cannot hold, and rare events."""
    for text in AWKWARD_TEXTS:
        yield alone(encode(Frame(Kind.Failure_Message, Authority(1, 1, 1), 1, text)))
        yield alone(events.encode_event(events.Task(1, 2, 0, 1, 0, text, text[:9], text)), is_event=True)
        yield alone(events.encode_event(events.Hole(1234567, text)), is_event=True)
    for event in (*map(events.Read, range(3)), *map(events.SendFailed, range(21))):
        yield alone(events.encode_event(event), Sender.Coordinator, True)
    for ending in ("crash; close", "Start seq=4; Ready seq=5; crash", "Drain seq=6; Ack seq=6", "Hello; Ack"):
        yield story(f"running 1; running 2; {ending}", Recorder.Trace)
    for value, other in zip(EDGES, reversed(EDGES), strict=True):
        name = Authority(value, other, value)
        kinds = (Kind.Hello, Kind.Provision, Kind.Expect_Capability)
        frames = [
            Frame(kind, name, n)
            for kind, n in zip(kinds, (value, min(value + 1, U64_MAX), other), strict=True)
        ]
        yield [each for frame in frames for each in alone(encode(frame), Sender.Coordinator)]
        yield alone(encode(Frame(Kind.Hello, name, 1, bytes(1500))), Sender.Coordinator)
        yield alone(events.encode_event(events.Spawn(*name, 2**32 - 1, b"")), Sender.Coordinator, True)


def mutated(count, seed=1):
    """Stored captures with a few records lost, repeated, moved, turned round or spoilt."""
    chance = random.Random(seed)
    short = [records for records in map(records_of, FILES) if 8 < len(records) < 40]
    every_event = [record for records in short for record in records if record.is_event]
    for _ in range(count):
        records = list(chance.choice(short))
        for _ in range(chance.randint(1, 3)):
            at, other = chance.randrange(len(records)), chance.randrange(len(records))
            record = records[at]
            match chance.randrange(9):
                case 0:
                    del records[at : at + chance.randint(1, 2)]
                case 1:
                    records.insert(other, record)
                case 2:
                    records.insert(other, records.pop(at))
                case 3:
                    records[at] = record._replace(sender=Sender(1 - record.sender))
                case 4:
                    records.insert(
                        at,
                        chance.choice(every_event)._replace(channel=record.channel, time_ns=record.time_ns),
                    )
                case 5:
                    records = records[min(at, len(records) - 6) :]
                case 6 if len(record.data) >= HEADER_LENGTH and not record.is_event:
                    kind = chance.choice(list(Kind))
                    data = record.data[:6] + bytes([kind]) + record.data[7:]
                    records[at] = record._replace(data=data, sender=sender_of(kind))
                case 7:
                    records[at] = record._replace(
                        data=(record.data + bytes(2))[: chance.randint(0, len(record.data) + 2)]
                    )
                case _ if len(record.data) > 1:
                    data = bytearray(record.data)
                    data[chance.randrange(1, len(data))] = chance.choice([0, 1, 2, 255])
                    records[at] = record._replace(data=bytes(data))
            records = records or [record]
        yield records


def coalesced(segments):
    joined = []
    for segment in segments:
        if joined and segment.data and joined[-1].data and joined[-1].source == segment.source:
            joined[-1] = replace(joined[-1], data=joined[-1].data + segment.data)
        else:
            joined.append(segment)
    return joined


def on_free_ports(segments):
    def moved(end):
        return end[0], end[1] + 21_000

    return [replace(s, source=moved(s.source), destination=moved(s.destination)) for s in segments]
