import gzip
import json
import subprocess

import pytest

from flyology_scapy.analysis.check import checker
from flyology_scapy.analysis.check.checking import check
from flyology_scapy.analysis.check.rules import RULES
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.records import Recorder
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.errors import FlysharkError
from flyology_sim.scenarios.files import bundled_names
from flyshark.cli import run
from tests.analysis.story import GREET, Story, story, summary
from tests.analysis.test_bulk import UPGRADE, life
from tests.support import CAPTURES, RUN_NAMES, RUNS, flyshark, public_captures, tool

REAL = CAPTURES / "real"
FIXTURES = sorted(CAPTURES.glob("*/*.pcapng"))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        status = run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("capture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_fixture_gives_its_expected_result(cli, capture):
    status, out, _ = cli("check", capture, "--expect", capture.with_suffix(".expect.json"))
    assert status == 0, out


def test_every_run_rule_and_scenario_has_a_fixture():
    for folder, names in (("real", RUN_NAMES), ("malformed", RULES), ("simulated", bundled_names())):
        assert set(names) <= {path.stem for path in FIXTURES if path.parent.name == folder}


def test_the_text_leads_with_the_verdict_and_its_cause(cli):
    status, out, _ = cli("check", RUNS / "prepare_raises.strace.gz")
    assert status == 1
    assert out.splitlines()[:2] == [
        "FAILED: upgrade 2 ended Failed in Provisioning, at packet 19",
        '  the candidate reported "slow preparation failed"',
    ]
    assert "Provisioning 10" in out  # the hook took 0.1 s


def test_json_has_the_documented_keys(cli):
    path = REAL / "token_provisioning.pcapng"
    status, out, _ = cli("check", "--json", path)
    result = json.loads(out)
    assert (status, list(result), result["frames"]) == (
        1,
        ["packets", "frames", "verdict", "transactions", "findings"],
        17,
    )
    assert result["transactions"][1] == {
        "coordinator": "17",
        "upgrade": "2",
        "candidate": "2",
        "phase": None,
        "possible_phases": ["Cancelled", "Failed"],
        "compensation": "Not_Required",
        "failure": None,
        "failure_hex": None,
        "tasks": [],
    }
    (finding,) = result["findings"]
    assert "token" in finding.pop("message")
    assert list(finding) == ["severity", "rule", "file", "packet", "upgrade"]
    assert (finding["severity"], finding["file"], finding["upgrade"]) == ("failure", str(path), "2")


def test_json_names_the_tasks_and_the_one_to_blame(cli):
    _, out, _ = cli("check", "--json", "--details", CAPTURES / "simulated/worker-fails-activation.pcapng")
    transaction = json.loads(out)["transactions"][1]
    assert transaction["blamed_tasks"] == ["worker-1"]
    assert transaction["tasks"][1] == {
        "name": "worker-1",
        "image": "2",
        "status": "Terminal",
        "cause": "Unhandled_Exception",
        "exception_name": "PROGRAM_ERROR",
        "message": "task failed",
        "inferred": False,
    }


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("real/upgrade_promote", [0, 0, 0]),
        ("real/shutdown_canary", [1, 0, 0]),
        ("real/readiness_deadline", [1, 1, 0]),
        ("malformed/sequence.gap", [1, 1, 1]),
    ],
)
def test_fail_on_names_the_mildest_finding_that_fails(cli, name, statuses):
    path = CAPTURES / f"{name}.pcapng"
    assert [
        cli("check", "-q", path, "--fail-on", level)[0] for level in ("warning", "failure", "error")
    ] == statuses
    assert cli("check", "-q", path)[0] == statuses[1]


def test_escape_sequences_never_reach_the_terminal(cli, tmp_path):
    text = "\x1b]0;title\x07\x9b31m\u202e"
    path = tmp_path / "a\x1b[2J.pcapng"
    write_capture(path, batched(story(f"spawn 1; {GREET}; Failure '{text.replace(';', ',')}'; close; kill")))
    for arguments in ([path, REAL / "initial_only.pcapng"], [path, "--json"], [path, "--upgrade", 9]):
        _, out, err = cli("check", *arguments)
        assert (out + err).replace("\n", "").isprintable()


def test_a_capture_of_your_own_becomes_a_regression_test(cli, tmp_path):
    expected = tmp_path / "expected.json"
    assert cli("check", REAL / "prepare_raises.pcapng", "--expect", expected)[0] == 2
    assert cli("check", REAL / "prepare_raises.pcapng", "--expect", expected, "--update")[0] == 0
    expected.write_bytes(b"\xef\xbb\xbf" + expected.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("check", RUNS / "prepare_raises-tt.strace.gz", "--expect", expected)[0] == 0
    status, out, _ = cli("check", REAL / "upgrade_promote.pcapng", "--expect", expected)
    assert status == 1
    assert "upgrade 2: expected Failed, compensation Not_Required; got Completed" in out
    assert "rule upgrade.failed: expected 1, got 0" in out
    expected.write_text('{"transactions": 3}')
    status, _, complaint = cli("check", REAL / "upgrade_promote.pcapng", "--expect", expected)
    cause = "Expected `array`, got `int` - at `$.transactions`"
    assert (status, complaint) == (2, f"flyshark: {expected}: is not an expected result: {cause}\n")


@pytest.mark.parametrize("name", RUN_NAMES)
def test_one_upgrade_cut_out_of_a_capture_keeps_its_outcome(cli, tmp_path, name):
    for whole in check(REAL / f"{name}.pcapng").transactions:
        upgrade = whole.authority.upgrade
        assert check(REAL / f"{name}.pcapng", upgrade=upgrade).transactions == [whole]
        assert cli("convert", REAL / f"{name}.pcapng", "--upgrade", upgrade, "-w", tmp_path / "one")[0] == 0
        report = check(tmp_path / "one")
        assert [each.authority for each in report.transactions] == [whole.authority]
        assert not report.totals.fails(RULES["sequence.gap"].severity)
        if not whole.is_rollback:  # only what came before shows that it was one
            assert set(whole.possible_phases) <= set(report.transactions[0].possible_phases)


def test_an_upgrade_can_be_cut_out_of_a_pipe(tmp_path):
    data = (RUNS / "previous_fails_to_drain.strace.gz").read_bytes()
    assert (
        flyshark("convert", "-", "--upgrade", 2, "-w", tmp_path / "one", input=data, text=False).returncode
        == 0
    )
    assert summary(check(tmp_path / "one"))[0] == ["Rollback_Required"]


def test_editcap_and_mergecap_change_no_verdict(tmp_path):
    captures = sorted(REAL.glob("*.pcapng"))
    subprocess.run([tool("mergecap", "tshark"), "-w", tmp_path / "all.pcapng", *captures], check=True)
    subprocess.run(
        [tool("editcap", "tshark"), "-F", "pcap", tmp_path / "all.pcapng", tmp_path / "all.pcap"], check=True
    )
    apart = [sorted(item for path in captures for item in summary(check(path))[part]) for part in (0, 1)]
    for together in (check(tmp_path / "all.pcapng"), check(tmp_path / "all.pcap"), check(*captures)):
        assert list(map(sorted, summary(together))) == apart


def test_a_cut_file_gets_its_verdict_so_far_and_exit_2(cli, tmp_path):
    cut = tmp_path / "cut"
    cut.write_bytes((REAL / "prepare_raises.pcapng").read_bytes()[:-30])
    status, out, err = cli("check", cut)
    assert (status, out.split(":")[0], err.count("\n")) == (2, "FAILED", 1)
    assert f"{cut}: byte " in err
    assert cli("convert", cut, "-w", tmp_path / "saved")[0] == 2
    assert check(tmp_path / "saved").totals.packets == check(cut).totals.packets > 20


def test_no_traffic_says_why_and_still_prints_json(cli, tmp_path):
    other = public_captures() / "tcpdump/dns_tcp.pcap"
    status, out, err = cli("check", "--json", other)
    assert (status, json.loads(out)) == (
        2,
        {"packets": 11, "frames": 0, "verdict": None, "transactions": [], "findings": []},
    )
    assert "tcpdump cannot see" in err
    (tmp_path / "earlier").write_text("kept")
    assert cli("convert", other, "-w", tmp_path / "earlier")[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("command", ["check", "report"])
def test_with_nothing_to_judge_there_is_no_verdict(cli, tmp_path, command):
    write_capture(path := tmp_path / "idle.pcapng", batched(story("running 1", Recorder.Trace)))
    status, out, err = cli(command, path, *["-o", tmp_path / "page.html"] * (command == "report"))
    assert (status, "OK" in out) == (2, False)
    assert "nothing to judge" in err
    with pytest.raises(FlysharkError, match="nothing to judge"):
        check(path)


def test_too_many_coordinators_at_once_are_refused_by_name(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "MAXIMUM_BUSY_COORDINATORS", 10)

    def status_with(count, told):
        stories = [Story(coordinator=n, name=b"%d" % n).tell(told) for n in range(1, count + 1)]
        records = [record for step in zip(*stories, strict=True) for record in step]
        write_capture(path := tmp_path / f"{count}.pcapng", batched(records))
        status, _, err = cli("check", "--allow-unfinished", path)
        return status, "over the limit of 10 coordinators" in err

    assert status_with(10, f"spawn 1; {GREET}") == (0, False)
    assert status_with(11, f"spawn 1; {GREET}") == (2, True)


def test_an_output_never_replaces_an_input(cli, tmp_path):
    log = tmp_path / "run.strace"
    log.write_bytes(original := gzip.decompress((RUNS / "initial_only.strace.gz").read_bytes()))
    (tmp_path / "link").symlink_to(log)
    for source, target in ((log, log), (log, tmp_path / "link"), (tmp_path, log)):
        assert cli("convert", source, "-w", target)[0] == 2
    assert cli("check", log, "--expect", log, "--update")[0] == 2
    with log.open() as stdin:
        assert flyshark("convert", "-", "-w", log, stdin=stdin).returncode == 2
    assert log.read_bytes() == original


@pytest.mark.parametrize(
    "arguments", [["check"], ["check", "nowhere"], ["check", __file__], ["chek"], ["convert", "x"]]
)
def test_bad_usage_or_input_is_one_line(cli, arguments):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_a_long_capture_is_summarised_in_text_and_whole_in_json(cli, tmp_path):
    failing = (f"spawn {{new}}; {GREET}; Failure no; close; kill", False)
    write_capture(tmp_path / "long", batched(life(Story(), [UPGRADE] * 1500 + [failing] + [UPGRADE] * 498)))
    _, out, _ = cli("check", tmp_path / "long")
    assert out.startswith("FAILED: upgrade 1502 ")
    assert "and 1,900 more" in out
    listed = json.loads(cli("check", "--json", tmp_path / "long")[1])["transactions"]
    assert [each["upgrade"] for each in listed] == list(map(str, range(1, 2001)))
    assert len(check(tmp_path / "long", upgrade=700).transactions) == 1


def test_a_closed_pipe_is_silent_and_a_full_disk_is_one_line(tmp_path):
    with subprocess.Popen(["true"], stdin=subprocess.PIPE) as reader:
        reader.wait()
        options = {"capture_output": False, "stderr": subprocess.PIPE}
        assert flyshark("rules", stdout=reader.stdin, **options).stderr == ""
    with open("/dev/full", "w") as full:
        result = flyshark("check", REAL / "initial_only.pcapng", stdout=full, **options)
    assert (result.returncode, result.stderr) == (2, "flyshark: No space left on device\n")
    result = flyshark("convert", REAL / "initial_only.pcapng", "-w", "/dev/full")
    assert (result.returncode, result.stderr) == (
        2,
        "flyshark: /dev/full: cannot write: No space left on device\n",
    )


@pytest.mark.parametrize("part", [(), ("--upgrade", 2)])
def test_a_log_and_its_conversion_are_not_taken_for_a_peer_that_repeats_itself(cli, tmp_path, part):
    log, copy = RUNS / "prepare_raises.strace.gz", tmp_path / "copy"
    assert cli("convert", log, "-w", copy, *part)[0] == 0
    for files in ((log, copy), (copy, log), (copy, copy)):
        status, out, err = cli("check", *files)
        assert (status, out) == (2, "")
        assert "hold the same traffic" in err


def test_a_difference_names_both_upgrades_where_their_ids_differ(cli, tmp_path):
    command = ("check", REAL / "prepare_raises.pcapng", "--expect", tmp_path / "whole")
    cli(*command, "--update")
    assert (
        "upgrade 2, in the place of the file's upgrade 1: expected Completed"
        in cli(*command, "--upgrade", 2)[1]
    )
