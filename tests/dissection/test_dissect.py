"""The shapes that `dissect` prints. Where tshark has the same one, it is the judge."""

import csv
import io
import json
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest

from flyology_scapy.analysis.dissection import FIELDS
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyshark.cli import run
from tests.capture.tcp_builder import over_tcp, write_pcap
from tests.support import CAPTURES, FLYSHARK, strace_logs
from tests.wireshark import inputs
from tests.wireshark.running import fields, release, tshark

FAILED = CAPTURES / "real" / "prepare_raises.pcapng"
SOME_FIELDS = fields(
    *("frame.number", "frame.len", "frame.time_epoch", "frame.time_relative", "frame.time_delta"),
    *("flyology.kind", "flyology.sequence", "flyology.digest", "flyology.phase", "flyology.response_time"),
    *("flyology.response_in", "flyology.failure", "flyology_event.type", "flyology_event.executable"),
)
OURS = ("-Y", "flyology || flyology_event")


@pytest.fixture
def dissect(capfd):
    def call(*arguments, status=0):
        """Its stdout, or its stderr if it is to fail."""
        assert run(["dissect", *map(str, arguments)]) == status
        return capfd.readouterr()[bool(status)]

    return call


@pytest.fixture(params=["tagged", "tcp"])
def capture(request, tmp_path):
    if request.param == "tagged":
        return FAILED
    segments = inputs.coalesced(over_tcp(inputs.records_of(FAILED), acks=False))
    return write_pcap(tmp_path / "tcp.pcap", inputs.on_free_ports(segments))


def test_summary_lines_are_tsharks(dissect):
    assert list(map(str.split, dissect(FAILED).splitlines())) == list(
        map(str.split, tshark("-r", FAILED).splitlines())
    )


@pytest.mark.parametrize(
    "settings", [[], ["header=y", "separator=;", "quote=d", "aggregator=/s"], ["occurrence=l"]]
)
def test_fields_are_tsharks(dissect, capture, settings):
    arguments = [capture, "-2", *SOME_FIELDS, *OURS, *(f"-E{each}" for each in settings)]
    if release() >= (4, 6):  # which gives the first packet no time delta
        arguments.remove("-eframe.time_delta")
    assert dissect(*arguments) == tshark("-r", *arguments)


def test_the_tree_is_tsharks(dissect, capture):
    def branches(text):
        if release() > (4, 0):  # which cut long bytes later, and name other units of time
            text = re.sub(r"(Payload: .{72}|Response time).*", r"\1", text)
        return re.findall(r"^Flyology.*\n(?: .*\n)+", text, re.M)

    assert branches(dissect(capture, "-V", "-2")) == branches(tshark("-r", capture, "-V", "-2")) != []


def test_json_is_tsharks(dissect, capture):
    def layers(text):
        packets = [packet["_source"]["layers"] for packet in json.loads(text)]
        return [(p["frame"]["frame.number"], p.get("flyology"), p.get("flyology_event")) for p in packets]

    arguments = [capture, "-T", "json", "--no-duplicate-keys", *OURS]
    assert layers(dissect(*arguments)) == layers(tshark("-r", *arguments))
    arguments += ["-e", "flyology.kind", "-e", "frame.number"]
    ours, theirs = (json.loads(text) for text in (dissect(*arguments), tshark("-r", *arguments)))
    assert [each["_source"] for each in ours] == [each["_source"] for each in theirs]


def test_json_with_no_match_is_an_empty_list(dissect):
    assert json.loads(dissect(FAILED, "-T", "json", "-Y", "flyology.kind == Activate")) == []


def test_hex_dumps_hold_each_records_bytes(dissect):
    dumps = dissect(FAILED, "-x").split("\n\n")[:-1]
    assert dumps[1].startswith(
        "0000  46 4c 59 55 00 01 01 00 00 00 00 00 00 00 00 11   FLYU............\n0010  "
    )
    read_back = [bytes.fromhex("".join(line[6:53] for line in dump.splitlines())) for dump in dumps]
    assert read_back == [record.data for record in inputs.records_of(FAILED)]


def test_a_finding_is_spelled_out_and_leaves_the_status_alone(dissect):
    shown = dissect(CAPTURES / "malformed" / "sequence.gap.pcapng", "-V", "-Y", "flyology.rule")
    assert re.search(r"\[Expert Info \(Error\): sequence.gap: .* with sequence \d+, not \d+\]", shown)


def test_count_is_of_packets_read_not_shown(dissect):
    assert dissect(FAILED, "-c", 14, "-Y", "flyology.kind == Hello", *fields("frame.number")) == "2\n"


def test_a_log_reads_as_its_capture(dissect):
    wanted = fields("frame.number", "frame.len", "_ws.col.Info")
    assert dissect(*strace_logs("prepare_raises"), *wanted) == dissect(FAILED, *wanted)


def test_small_pieces_give_the_same_text(dissect, capture, monkeypatch):
    shapes = ([], ["-V", "-x"], ["-T", "json", "-x"], SOME_FIELDS)
    whole = [dissect(capture, *shape) for shape in shapes]
    monkeypatch.setattr("flyshark.commands.dissect._PACKETS_A_WRITE", 1)
    assert [dissect(capture, *shape) for shape in shapes] == whole


@pytest.mark.parametrize(
    "shape",
    [[], ["-V", "-x"], ["-T", "json"], fields("flyology.failure", "flyology_event.message", "_ws.col.Info")],
    ids=["summary", "tree", "json", "fields"],
)
def test_a_peers_text_stays_text(dissect, tmp_path, shape):
    records = list(inputs.apart(inputs.awkward()))
    shown = dissect(inputs.write(tmp_path / "awkward.pcapng", records), *shape)
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e\ufeff]", shown)
    assert "x1b[2J" in shown
    assert "日本" in shown
    if "json" in shape:
        assert len(json.loads(shown)) == len(records)
    elif "-V" not in shape:
        assert [line.count("\t") for line in shown.splitlines()] == [2 * bool(shape)] * len(records)


def test_quoted_fields_are_csv(dissect, tmp_path):
    path = inputs.write(tmp_path / "awkward.pcapng", inputs.apart(inputs.awkward()))
    shown = dissect(path, *fields("flyology.kind", "flyology.failure"), "-Equote=d", "-Eseparator=,")
    text = "tab\\there\\r\\nnul\\x00 back\\slash 'single' \"double\" comma, end "
    assert ["17", text] in list(csv.reader(io.StringIO(shown)))


def test_damage_is_reported_after_the_packets_before_it(tmp_path, capfd):
    (cut := tmp_path / "cut.pcapng").write_bytes(FAILED.read_bytes()[:-10])
    assert run(["dissect", str(cut), "-T", "json", "-2"]) == 2
    printed, complaint = capfd.readouterr()
    assert len(json.loads(printed)) == len(inputs.records_of(FAILED)) - 1
    assert re.fullmatch(r"flyshark: .*cut\.pcapng: byte \d+: .*\n", complaint)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-T", "fields"], "-T fields needs -e"),
        (fields("kind"), "did you mean flyology.kind?"),
        ([*fields("flyology.kind"), "-Equote=x"], "quote is d or s or n"),
        (["-2", "--follow"], "cannot go with --follow"),
        (["-2", "-"], "cannot read a pipe"),
        (["-Y", "flyology.kind = 1"], "column 15"),
    ],
)
def test_bad_usage_is_one_line(dissect, arguments, cause):
    (line,) = dissect(FAILED, *arguments, status=2).splitlines()
    assert cause in line


def test_no_traffic_is_an_error(dissect, tmp_path):
    assert "no Flyology" in dissect(inputs.write(tmp_path / "none.pcapng", []), status=2)


def test_follow_prints_each_packet_once_it_is_whole(tmp_path):
    blocks = list(map(packet_block, inputs.records_of(FAILED)))
    (path := tmp_path / "growing.pcapng").write_bytes(FILE_HEADER + blocks[0] + blocks[1][:30])
    command = [*FLYSHARK, "dissect", path, "--follow", *fields("frame.number", "flyology.phase")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower, ExitStack() as cleanup:
        cleanup.callback(follower.kill)
        assert follower.stdout.readline() == b"1\t1\n"
        with path.open("ab") as file:
            file.write(blocks[1][30:] + b"".join(blocks[2:9]))
        assert [follower.stdout.readline() for _ in range(8)][-1] == b"9\t3\n"
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(60), follower.stdout.read()) == (130, b"")


def test_fields_lists_every_field_with_its_values(capfd):
    assert run(["fields", "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capfd.readouterr().out)}
    assert list(listed) == list(FIELDS)
    assert (listed["flyology.sequence"]["type"], listed["flyology.kind"]["values"]["Hello"]) == ("uint64", 1)
    assert run(["fields"]) == 0
    assert re.search(r"^flyology\.role +uint8 +Role: 1 Canary_Safe, 2 Fenced", capfd.readouterr().out, re.M)
