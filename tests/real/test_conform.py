"""The suite against an agent that shares no code with ours, with and without planted faults."""

import json
import zlib
from xml.etree import ElementTree

import pytest

from flyology_scapy import Capture, FlysharkError
from flyology_sim.conform.cases import all_cases
from flyology_sim.conform.suite import conform
from tests.real.agents import EVERYTHING, OURS, planted
from tests.support import RUNS, flyshark

IDS = [case.id for case in all_cases()]

# The fault, a case that shows it, and the start of what is said.
PLANTED = {
    "any-magic": ("await_Hello/bad_header:Bad_Magic", "accepted invalid: answered a frame with Bad_Magic"),
    "newer-version": ("Active/bad_header:Unsupported_Version", "accepted invalid: answered a frame with Uns"),
    "any-reserved": (
        "Canary/bad_header:Nonzero_Reserved_Tail",
        "accepted invalid: answered a frame with Non",
    ),
    "one-byte-over": (
        "Prepared/bad_header:Oversized_Payload",
        "accepted invalid: answered a frame with Over",
    ),
    "any-candidate": ("Canary/wrong_authority:candidate", "accepted invalid: answered Promote_Message under"),
    "allows-gaps": (
        "Prepared/sequence:skip",
        "accepted invalid: answered Start_Canary_Message with the wrong",
    ),
    "narrow-sequence": ("await_Hello/sequence:high_bits", "accepted invalid: answered Hello with the wrong"),
    "any-role": ("await_Provision/bad_payload:role_5", "accepted invalid: answered Provision with a bad"),
    "any-socket": (
        "await_descriptor/descriptor:non_listening_socket",
        "accepted invalid: answered a handoff",
    ),
    "any-expect-payload": (
        "await_Expect_Capability/unexpected_payload:Expect_Capability",
        "accepted invalid",
    ),
    "promotes-unready": ("Prepared/kind:Promote_Message", "accepted invalid: answered Promote_Message with"),
    "starts-twice": ("Canary/kind:Start_Canary_Message", "accepted invalid: answered Start_Canary_Message"),
    "serves-early": ("life/client_before_canary", "accepted invalid: took a client"),
    "refuses-cancel": ("Prepared/kind:Cancel_Message", "refused valid: refused Cancel_Message"),
    "needs-whole-frames": ("Active/split_delivery", "refused valid: exited with 1 on Drain_Message"),
    "wrong-proof": (
        "life/promote_and_drain",
        "wrong reply: on the listener, sent Prepared_Message with a proof",
    ),
    "skips-sequence": (
        "Prepared/kind:Drain_Message",
        "wrong reply: on Drain_Message, sent Drained_Message with",
    ),
    "swaps-withdrawal": (
        "life/cancel_canary",
        "wrong reply: on Cancel_Message, sent Drained_Message in place",
    ),
    "bad-compensation": (
        "life/cancel_canary",
        "wrong reply: on Cancel_Message, sent Compensation_Message with",
    ),
    "no-compensation": ("life/cancel_canary", "wrong reply: exited with 0 on Cancel_Message, with no Comp"),
    "adopts-early": ("await_descriptor/silence", "wrong reply: sent Capability_Adopted before"),
    "reports-poison": (
        "Prepared/bad_header:Bad_Magic",
        "wrong reply: on a frame with Bad_Magic, sent Failure",
    ),
    "refuses-silently": (
        "Prepared/kind:Hello",
        "wrong reply: exited with 1 on Hello, with no Failure_Message",
    ),
    "exits-0-on-refusal": ("await_Hello/kind:Activate", "wrong exit: exited with 0, not 1"),
    "fails-after-drain": ("Active/kind:Drain_Message", "wrong exit: exited with 1, not 0"),
    "crashes-on-oversized": (
        "Canary/bad_header:Oversized_Payload",
        "crash: died by SIGSEGV on a frame with Over",
    ),
    "hangs-on-promote": ("Canary/kind:Promote_Message", "hang: sent no Acknowledgment after Promote_Message"),
    "never-ready": ("life/promote_and_drain", "hang: neither became ready nor withdrew"),
    "omits-ready": ("life/promote_without_waiting", "accepted invalid: answered Promote_Message with Ack"),
    "lingers": ("life/promote_and_drain", "hang: did not exit after Drain_Message"),
    "spins-at-eof": ("Prepared/eof", "hang: did not exit after the end of the control lane"),
    "ignores-unexpected": ("Active/kind:Hello", "hang: sent no Failure_Message after Hello, which the real"),
}


def problems(report, *statuses):
    return {r.case.id: r.message for r in report.results if r.status in ("failed", *statuses)}


def test_the_ids_are_stable_and_cover_every_state():
    assert len(set(IDS)) == len(IDS)
    assert len({case_id.partition("/")[0] for case_id in IDS} - {"life"}) == 8
    assert zlib.crc32("\n".join(IDS).encode()) == 0x671404F, "add ids, but never rename one"


def test_a_faithful_agent_passes_every_case():
    report = conform(planted())
    assert problems(report, "note", "skipped") == {}
    assert len(report.results) == len(IDS)


def test_our_agent_passes():
    report = conform(OURS, select=[] if EVERYTHING else IDS[::12])
    assert problems(report, "note", "skipped") == {}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_named(fault):
    case_id, said = PLANTED[fault]
    timeout_s = 0.5 if said.startswith("hang") or fault == "omits-ready" else 2
    report = conform(planted(fault), select=[case_id], timeout_s=timeout_s)
    (failure,) = (result for result in report.failures if result.case.id == case_id)
    assert f"{failure.examined.verdict.judgement}: {failure.message}".startswith(said)


@pytest.mark.parametrize("trait", ["ready-at-once", "slow", "chatty"])
def test_an_application_may_take_any_time_and_give_any_result(trait):
    report = conform(planted(trait), select=["life/c*", *[i for i in IDS if "readiness" in i][::3]])
    assert problems(report, "note", "skipped") == {}


def test_a_slow_application_is_a_hang_unless_the_timeout_allows_for_it():
    report = conform(planted("slow-prepare"), select=["life/promote_and_drain"], timeout_s=10)
    assert report.failures == []
    report = conform(planted("slow-prepare"), select=["Prepared/kind:Cancel_Message"])
    assert [result.message for result in report.failures] == [
        "sent no Capability_Ready after Expect_Capability"
    ]


def test_failing_readiness_is_one_failure_and_the_later_states_are_skipped():
    report = conform([*OURS, "--never-ready", "--ready-timeout", "0.7"], select=["*/kind:Cancel_Message"])
    assert [result.case.id for result in report.failures] == ["life/promote_and_drain"]
    skipped = [result.case.id for result in report.results if result.status == "skipped"]
    assert skipped == ["Canary/kind:Cancel_Message", "Active/kind:Cancel_Message"]


def test_being_stricter_is_a_note():
    select = ["*/unexpected_payload", "*/kind:Shutdown_Message", "await_descriptor"]
    report = conform(planted("strict"), select=select)
    assert report.failures == []
    notes = problems(report, "note")
    assert notes["Active/kind:Shutdown_Message"] == "refused Shutdown_Message, which the real agent lets pass"
    assert {"await_descriptor/descriptor:other_byte", "await_Hello/unexpected_payload:Hello"} <= set(notes)


def test_a_fault_on_the_way_is_one_failure():
    report = conform(planted("wrong-proof"), select=["Prepared", "Canary"])
    assert [result.case.id for result in report.failures] == ["life/promote_and_drain"]
    assert report.totals["skipped"] == len(report.results) - 1


def test_a_rejected_provision_is_one_message(tmp_path):
    result = flyshark("conform", "--", *planted("picky"), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "rejects the provision" in result.stderr
    assert r"incompatible \x1b[31mimage" in result.stderr
    flags = "--signature", "0x63", "--epoch", "3", "--role", "fenced"
    result = flyshark("conform", "-k", "life", *flags, "--", *planted("picky"), cwd=tmp_path)
    assert result.returncode == 0
    assert "note life/role_Canary_Safe: application refused" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_provision_comes_from_a_capture():
    source = RUNS / "upgrade_promote.strace.gz"
    result = flyshark("conform", "--json", "-k", "Active/eof", "--provision-from", source, "--", *planted())
    provision = json.loads(result.stdout)["provision"]
    assert (provision["application_signature"], provision["topology_epoch"]) == ("241", "2")


def test_json_junit_captures_and_known_failures(tmp_path):
    (tmp_path / "known").write_text("# accepted\r\nCanary/*  # for now\r\n\r\nActive/eof\r\n", "utf-8-sig")
    options = "-k", "*/sequence:skip", "-k", "Active/eof", "--known-failures", "known", "--junit", "out.xml"
    result = flyshark("conform", "--json", *options, "--", *planted("allows-gaps"), cwd=tmp_path)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report["totals"] == {"failed": 7, "known": 1, "passed": 1, "note": 0, "skipped": 0}
    assert report["fixed"] == ["Active/eof"]
    failures = [case for case in report["cases"] if case["status"] == "failed"]
    for case in failures:
        assert sum(not record.is_event for record in Capture(tmp_path / case["capture"]).records()) >= 2
    assert "sequence 7, not 6" in flyshark("check", tmp_path / failures[-1]["capture"]).stdout
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == [c["id"] for c in failures]
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("9", "7", "1")


def test_the_text_groups_the_cases_of_one_fault(tmp_path):
    result = flyshark("conform", "-k", "*/bad_header:Bad_Magic", "--", *planted("any-magic"), cwd=tmp_path)
    assert result.stdout.startswith("FAIL await_Hello/bad_header:Bad_Magic: accepted invalid")
    assert result.stdout.count("FAIL") == 1
    assert "also      await_Provision/bad_header:Bad_Magic" in result.stdout


def test_a_pattern_that_selects_nothing_is_refused():
    with pytest.raises(FlysharkError, match="no case matches 'Canery'"):
        conform(planted(), select=["Canery"])
