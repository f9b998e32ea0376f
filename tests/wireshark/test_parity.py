"""Wireshark and flyshark give the same fields, phases and findings. Wireshark is read through pyshark."""

import json
import os
import random
import subprocess
from dataclasses import replace
from itertools import count

import pytest

from benchmarks.inputs import FRAMES_PER_UPGRADE, write_bare_frames
from flyology_scapy.analysis.check.rules import RULES, Scope
from flyology_scapy.analysis.dissection import Dissection, Replies
from flyology_scapy.analysis.dissection.fields import Type
from flyology_scapy.analysis.dissection.tree import RECORD_FIELDS
from flyology_scapy.capture.exported_pdu import LINK_TYPE, NAME_TAGS, TAG_HEAD, Tag
from flyology_scapy.protocol.policy import Phase
from flyology_wireshark import read_frames
from tests.analysis.story import UPGRADED, story
from tests.capture.tcp_builder import FIN, IPV6, SYN, Segment, over_tcp, write_pcap
from tests.support import CAPTURES, flyshark, tool
from tests.wireshark import inputs
from tests.wireshark.running import fields, tshark

MUTATIONS = 2000 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 50
VALUE_FIELDS = [field for field in RECORD_FIELDS if field.type is not Type.protocol]
OUR_RULES = {rule.id for rule in RULES.values() if rule.scope is not Scope.capture}
each_way = pytest.mark.parametrize("two_passes", [False, True], ids=["one pass", "two passes"])


@pytest.fixture(autouse=True)
def _needs_tshark():
    tool("tshark")


def by_flyshark(path, two_passes):
    replies = Replies() if two_passes else None
    for _ in Dissection(path, replies=replies) if two_passes else ():
        pass
    records = []
    for batch in Dissection(path, replies=replies):
        rows = [
            {"number": number, "time_ns": time_ns, "message": breach and breach.message}
            for number, time_ns, breach in zip(
                batch.batch.number.tolist(), batch.batch.time_ns.tolist(), batch.notes.breach, strict=True
            )
        ]
        for field in VALUE_FIELDS:
            for row, value in zip(*(part.tolist() for part in batch.column(field)), strict=True):
                rows[row][field.name] = value
        records += rows
    return records


def by_wireshark(path, two_passes, options=()):
    frames = read_frames(path, events=True, two_passes=two_passes, options=options)
    return [{"number": f.number, "time_ns": f.time_ns, "message": f.message, **f.fields} for f in frames]


def comparable(record):
    # Wireshark cuts a message to the length of a label, and flyshark's escapes more of Unicode.
    message = (record["message"] or "")[:150]
    message = message.partition(" missing: ")[0] if "\\" in message else message
    return record | {"message": message}


def assert_same(path, two_passes, options=()):
    theirs, ours = by_wireshark(path, two_passes, options), by_flyshark(path, two_passes)
    for their, our in zip(theirs, ours, strict=False):
        assert comparable(their) == comparable(our)
    assert len(theirs) == len(ours) > 0
    return theirs


def assert_same_columns(path, *names, options=()):
    """The tree is not built for these, so the plugin takes its short cuts."""
    form = ",".join(
        f'"{name}","%{code}"' for name, code in zip(("info", *names), ("i", "s", "d", "p"), strict=False)
    )
    shown = tshark(
        "-r", path, *options, "-o", f"gui.column.format:{form}", "-Y", "flyology || flyology_event"
    )
    ours = [
        " ".join([line.info, *(getattr(line, name) for name in names)])
        for batch in Dissection(path)
        for line in batch.packet_summaries
    ]
    assert [line.replace("→", "").split() for line in shown.split("\n")[:-1]] == [
        line.split() for line in ours
    ]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "all.pcapng"
    return inputs.write(path, inputs.apart(map(inputs.records_of, inputs.FILES)))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    stories = [*inputs.vectors(step=5), *inputs.awkward(), *inputs.mutated(MUTATIONS)]
    return inputs.write(tmp_path_factory.mktemp("generated") / "all.pcapng", inputs.apart(stories))


@each_way
def test_every_stored_capture(stored, two_passes):
    seen = assert_same(stored, two_passes)
    assert {record.get("flyology.rule") for record in seen} >= OUR_RULES - {"capture.hole"}
    assert {record.get("flyology.phase") for record in seen} == {None, *Phase} - {
        Phase.Stable,
        Phase.Committing,
    }
    assert any("flyology.response_in" in record for record in seen) == two_passes
    remaining = iter(seen)
    for path in inputs.FILES:
        found = [next(remaining).get("flyology.rule") for _ in inputs.records_of(path)]
        expected = {
            each["rule"] for each in json.loads(path.with_suffix(".expect.json").read_text())["findings"]
        }
        # `check` sees the whole capture, and may blame it for what looked like a peer's error.
        may_be_a_loss = expected & {"capture.hole", "order.uncertain"}
        assert set(found) - {None} == expected & OUR_RULES or may_be_a_loss, path.name


@each_way
def test_generated_and_mutated_records(generated, two_passes):
    assert_same(generated, two_passes)


def test_columns(stored, generated):
    for path in (stored, generated):
        assert_same_columns(path, "source", "destination", "protocol")


def test_bare_frames_of_more_images_than_the_plugin_remembers(tmp_path):
    write_bare_frames(path := tmp_path / "bare.pcapng", 100 * FRAMES_PER_UPGRADE)
    seen = assert_same(path, two_passes=False)
    assert max(record["flyology.channel"] for record in seen) == 100
    assert not any("flyology.rule" in record for record in seen)


def test_a_snap_length_makes_holes_not_short_frames(tmp_path):
    source, snapped = CAPTURES / "real" / "upgrade_promote.pcapng", tmp_path / "snapped.pcapng"
    subprocess.run([tool("editcap", "wireshark-common"), "-s", "90", source, snapped], check=True)
    assert {record.get("flyology.rule") for record in assert_same(snapped, False)} == {None, "capture.hole"}


def _tag(code, value):
    return TAG_HEAD.pack(code, 4) + value.to_bytes(4)


def _between_real_hosts(record):
    ends = [(0x0A000001, 7000), (0x0A000002, 40_000 + record.channel % 256)][:: -1 if record.sender else 1]
    (source, source_port), (destination, destination_port) = ends
    return (
        _tag(20, source)
        + _tag(21, destination)
        + _tag(24, 2)
        + _tag(25, source_port)
        + _tag(26, destination_port)
    )


@pytest.mark.parametrize(
    "more_tags",
    [lambda record: b"", lambda record: _tag(Tag.Direction, record.sender), _between_real_hosts],
    ids=["no tags", "a direction", "as Wireshark exports TCP"],
)
def test_frames_that_other_tools_wrote(tmp_path, more_tags):
    records = story(
        f"{UPGRADED}; spawn 3; Hello; Ack upgrade=9; Provision poke=0:0; spawn 4; Ack seq=6; Drain seq=6"
    )
    kept = [record for record in records if not record.is_event or more_tags is not _between_real_hosts]

    def encode(record):
        return NAME_TAGS[record.is_event] + more_tags(record) + TAG_HEAD.pack(Tag.End, 0) + record.data

    seen = assert_same(write_pcap(tmp_path / "other.pcap", kept, LINK_TYPE, encode), False)
    assert "authority.mismatch" in {record.get("flyology.rule") for record in seen}


def _split_anywhere(segments, chance):
    for segment in inputs.coalesced(segments):
        cuts = sorted({chance.randrange(1, len(segment.data)) for _ in range(2)}) if segment.data else []
        yield from map(segment.part, [0, *cuts], [*cuts, None])


def _repeated(segments, chance):
    for segment in segments:
        yield from [segment] * (1 + (bool(segment.data) and chance.random() < 0.3))


def _swapped(segments, chance):
    """The halves of some frames come in the wrong order."""
    for segment in segments:
        is_swapped = segment.data and segment.data[39] > 1 and chance.random() < 0.4
        yield from [segment.part(20), segment.part(0, 20)] if is_swapped else [segment]


def _overlapping(segments, chance):
    for segment in segments:
        yield from (
            [segment.part(0, 30), segment.part(10)] if segment.data and chance.random() < 0.5 else [segment]
        )


def _lossy(segments, chance):
    lost = chance.choice([segment for segment in segments if segment.data][6:])
    return [segment for segment in segments if segment is not lost]


def _connections(*ways):
    """A few stored captures in each of these ways, each between hosts of its own."""
    names = [
        "real/upgrade_promote",
        "real/readiness_deadline",
        "malformed/proof.mismatch",
        "malformed/sequence.gap",
    ]
    chance, hosts, segments = random.Random(1), count(1), []
    for way in ways:
        for name in names:
            ends = tuple(f"10.{next(hosts)}.0.1" for _ in range(2))
            segments += way(inputs.records_of(CAPTURES / f"{name}.pcapng"), ends, chance)
    return inputs.on_free_ports(_clocked(segments))


def _clocked(segments):
    return [replace(each, time_ns=inputs.START_NS + at * 100_001) for at, each in enumerate(segments)]


def _way(roughen=lambda segments, chance: segments, **options):
    return lambda records, hosts, chance: roughen(over_tcp(records, hosts=hosts, **options), chance)


def _in_tiny_segments(records, hosts, chance):
    return over_tcp(records, hosts=[f"fd00::{host.split('.')[1]}" for host in hosts], size=3, acks=False)


IN_ORDER = (
    _way(isn=(2**32 - 100, 2**31 - 100)),
    _way(handshake=False, acks=False),
    _way(lambda segments, chance: inputs.coalesced(segments), acks=False),
    _way(_split_anywhere, acks=False),
    _way(_repeated, size=40),
    _in_tiny_segments,
)
OUT_OF_ORDER = (_way(_swapped), _way(_overlapping))
LOSSY = _way(_lossy, size=30)
AS_BY_DEFAULT = ("-o", "tcp.reassemble_out_of_order:FALSE")


@each_way
def test_rough_tcp(tmp_path, two_passes):
    path = write_pcap(tmp_path / "rough.pcap", _connections(*IN_ORDER, *OUT_OF_ORDER))
    seen = assert_same(path, two_passes)
    assert {record.get("flyology.rule") for record in seen} == {None, "proof.mismatch", "sequence.gap"}


@each_way
def test_lost_segments_are_not_blamed_on_a_peer(tmp_path, two_passes):
    path = write_pcap(tmp_path / "lossy.pcap", _connections(*[LOSSY] * 3))
    with pytest.warns(UserWarning, match="the capture lacks TCP bytes"):
        assert_same(path, two_passes, AS_BY_DEFAULT)


@each_way
def test_every_malformed_frame_over_tcp(tmp_path, two_passes):
    # Wireshark shows a dissector no FIN, and takes the first frame's word for who the coordinator is.
    beyond = ("frame.truncated", "frame.wrong_length", "sender.wrong")
    files = [path for path in inputs.FILES if path.stem in OUR_RULES and path.stem not in beyond]
    segments = [
        segment
        for at, path in enumerate(files)
        for segment in over_tcp(inputs.records_of(path), hosts=(f"10.{at}.0.1", f"10.{at}.0.2"), acks=False)
    ]
    assert_same(write_pcap(tmp_path / "malformed.pcap", _clocked(segments)), two_passes)


def test_tcp_with_wiresharks_own_preferences(tmp_path):
    assert_same_columns(write_pcap(tmp_path / "a.pcap", _connections(*IN_ORDER, LOSSY)))
    # Wireshark then withholds a late segment, which must look like a hole in the capture.
    healthy = _clocked(_swapped(over_tcp(story(UPGRADED)), random.Random(1)))
    path = write_pcap(tmp_path / "b.pcap", inputs.on_free_ports(healthy))
    messages = tshark("-r", path, *fields("_ws.expert.message", "flyology.rule"))
    assert "capture.hole: " in messages
    assert not any(rule in messages for rule in OUR_RULES - {"capture.hole", "capture.late_start"})


def test_two_passes_with_no_filter(tmp_path):
    """Only then does tshark's first pass build no tree, and so hide TCP's numbers from the plugin."""
    lossy, mixed = write_pcap(tmp_path / "lossy.pcap", _connections(LOSSY)), tmp_path / "mixed.pcapng"
    upgrade = CAPTURES / "real" / "upgrade_promote.pcapng"
    subprocess.run([tool("mergecap", "wireshark-common"), "-a", "-w", mixed, upgrade, lossy], check=True)
    wanted = ["-2", *fields(*(f"flyology.{name}" for name in ("channel", "phase", "rule", "response_in")))]
    shown = [line for line in tshark("-r", mixed, *wanted).splitlines() if line.strip()]
    assert shown == flyshark("dissect", mixed, *wanted).stdout.splitlines()


def test_decode_as_takes_a_port_from_another_protocol(tmp_path):
    path = write_pcap(tmp_path / "port.pcap", _clocked(over_tcp(story(UPGRADED), size=50, hosts=IPV6)))
    assert tshark("-r", path, "-Y", "flyology && tcp.dstport == 7000") == ""  # Gryphon's
    assert_same_columns(path, options=("-d", "tcp.port==7000,flyology"))


def test_other_protocols_are_left_alone(tmp_path):
    ends = ("10.0.0.1", 28_000), ("10.0.0.2", 61_000)
    segments, seq = [Segment(0, *ends, 0, 0, SYN)], 1
    for data in (
        b"F",
        b"LY by night",
        b"GET /FLYU HTTP/1.1\r\n\r\n",
        bytes(100),
        random.Random(1).randbytes(500),
    ):
        segments.append(Segment(0, *ends, seq, 0, 0, data))
        seq += len(data)
    path = write_pcap(tmp_path / "other.pcap", [*segments, Segment(0, *ends, seq, 0, FIN)])
    assert tshark("-r", path, "-2") == tshark("-r", path, "-2", load=())
