import subprocess

import pytest
from scapy.packet import Raw
from scapy.sendrecv import sniff
from scapy.utils import PcapReader, rdpcap, wrpcap, wrpcapng

from flyology_scapy import layers
from flyology_scapy.capture.events import EVENT_LAYOUTS, Task, type_of
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_scapy.capture.records import DEFAULT_CHANNEL
from flyology_scapy.capture.source import Capture
from flyology_scapy.layers import (
    ExportedPDU,
    Flyology,
    FlyologyEvent,
    FlyologyExit,
    FlyologyFailure,
    FlyologyTags,
    from_record,
    to_record,
)
from flyology_scapy.protocol.task_results import TaskResult
from flyology_scapy.protocol.wire import Sender
from tests.support import tool, transcript

RECORDS = transcript("prepare_raises")
WRITERS = pytest.mark.parametrize("write", [wrpcap, wrpcapng])


@pytest.fixture
def recorded(tmp_path):
    (tmp_path / "in.pcapng").write_bytes(FILE_HEADER + b"".join(map(packet_block, RECORDS)))
    return str(tmp_path / "in.pcapng")


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out")


def records_in(path):
    return [record._replace(number=0) for record in Capture(path).records()]


@pytest.mark.parametrize("read", [rdpcap, PcapReader, lambda path: sniff(offline=path)])
def test_every_reader_gives_the_records(recorded, read):
    packets = list(read(recorded))
    assert list(map(to_record, packets)) == RECORDS
    assert not any(Raw in packet for packet in packets)
    assert packets == list(map(from_record, RECORDS))


@WRITERS
def test_read_edit_write_changes_only_the_edit(recorded, out, write):
    packets = sniff(offline=recorded)
    index = next(index for index, packet in enumerate(packets) if FlyologyFailure in packet)
    packets[index].text = "no"
    packets[1].sender = "Agent"
    write(out, packets)
    expected = list(RECORDS)
    header = RECORDS[index].data[:48]
    expected[index] = RECORDS[index]._replace(data=header[:40] + b"\0\2" + header[42:] + b"no")
    expected[1] = RECORDS[1]._replace(sender=Sender.Agent)
    assert records_in(out) == expected
    assert all(packet.wirelen == len(packet) for packet in rdpcap(out))


@WRITERS
def test_bare_frames_and_events_are_tagged_among_packets_that_were_read(recorded, out, write, caplog):
    stack = Flyology(kind="Hello") / Flyology(kind="Acknowledgment")
    write(
        out,
        [Flyology() / FlyologyFailure(text="x"), *rdpcap(recorded), stack, FlyologyEvent() / FlyologyExit()],
    )
    first, *middle, hello, reply, exited = map(to_record, rdpcap(out))
    assert middle == RECORDS
    assert [record[1:4] for record in (first, hello, reply, exited)] == [
        (DEFAULT_CHANNEL, Sender.Agent, False),
        (DEFAULT_CHANNEL, Sender.Coordinator, False),
        (DEFAULT_CHANNEL, Sender.Agent, False),
        (DEFAULT_CHANNEL, Sender.Agent, True),
    ]
    assert not caplog.records
    command = [tool("tshark"), "-r", out, "-T", "fields", "-e", "exported_pdu.prot_name"]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert names == [
        "flyology_event" if r.is_event else "flyology" for r in (first, *middle, hello, reply, exited)
    ]


def test_a_packet_that_the_capture_cut_stays_cut(recorded, out):
    subprocess.run([tool("editcap"), "-s", "60", recorded, out], check=True)
    before = rdpcap(out)
    wrpcapng(out, before)
    assert [(bytes(p), p.wirelen) for p in rdpcap(out)] == [(p.original, p.wirelen) for p in before]


@pytest.mark.parametrize("event_type", EVENT_LAYOUTS)
def test_every_event_has_a_layer_with_valid_defaults(event_type):
    layer = getattr(layers, "Flyology" + event_type.name.replace("_", ""))
    packet = FlyologyTags(channel=7) / FlyologyEvent() / layer()
    assert type_of(packet[FlyologyEvent].to_event()) is event_type
    read = ExportedPDU(bytes(packet))
    assert read.layers() == [FlyologyTags, FlyologyEvent, layer]
    assert bytes(eval(read.command(), vars(layers))) == bytes(packet)


def test_an_events_text_can_be_edited():
    event = Task.of(b"server", TaskResult.raised(b"Program_Error", b"\x1b[2J"))
    packet = FlyologyEvent.from_event(event)
    assert packet.summary().isprintable()
    packet.task_name = "another server"
    assert packet.to_event() == event._replace(name=b"another server")


@pytest.mark.parametrize("data", [b"\x02\x04\0", b"\x01\x63x", b"\x01\x01short", b"\x01\x04\0extra"])
def test_an_unknown_or_damaged_event_stays_raw(data):
    assert FlyologyEvent(data).layers() == [FlyologyEvent, Raw]
    assert bytes(FlyologyEvent(data)) == data


def test_other_tools_tags_are_kept():
    frame = bytes(Flyology(kind="Acknowledgment"))
    ours = ExportedPDU(b"\0\x0c\0\x08flyology\0\x63\0\x04what\0\0\0\0" + frame)
    assert (ours.layers(), bytes(ours)) == ([ExportedPDU, Flyology], ours.original)
    assert to_record(ours)[1:5] == (DEFAULT_CHANNEL, Sender.Agent, False, frame)
    foreign = ExportedPDU(b"\0\x0c\0\x04http\0\0\0\0GET /")
    assert (foreign.layers(), bytes(foreign)) == ([ExportedPDU, Raw], foreign.original)
    with pytest.raises(ValueError, match="not a Flyology"):
        to_record(foreign)
