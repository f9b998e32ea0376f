"""Recordings that are partial or odd, as production makes them. Each says what really happened."""

import json

import pytest

from flyshark.cli import run
from tests.support import RECORDINGS

FAULTS = RECORDINGS / "faults"


@pytest.fixture
def check(capsys):
    def checked(*names):
        arguments = ["check", *(name if name.startswith("-") else str(FAULTS / name) for name in names)]
        status, text = run(arguments), capsys.readouterr().out
        run([*arguments, "--json"])
        return status, text, json.loads(capsys.readouterr().out)

    return checked


CASES = {
    # Only the new image is tapped, and the previous one never drains.
    "tap-new-image-only.pcapng": ("MAY HAVE FAILED", "Completed|Rollback_Required", "not in the capture"),
    # Attached during a canary, which is then killed.
    "attach-canary-dies.pcapng": ("FAILED", "", "killed by SIGKILL"),
    # The promoted server fails and says so, but its process lives on until a rollback.
    "active-gives-up-then-rollback.strace.gz": ("FAILED", "Completed " * 3, "failed after readiness"),
    # The coordinator gets SIGKILL, and the tapped image exits with 1.
    "tap-coordinator-crash.pcapng": ("MAY HAVE FAILED", "Completed " * 2, "coordinator's process ended"),
    # An image dies in a rollback, and poisons its slot.
    "tap-poisoned-slot-unseen.pcapng": ("OK", "Completed " * 3, "hazard.poisoned_slot"),
    "two-coordinators-same-id.strace.gz": ("OK", "Completed " * 4, ""),
    "host-a.pcap host-b.pcap": ("OK", "Completed " * 4, "TCP shows no exit status"),
    # Attached after a Promote had timed out.
    "attach-late-ack.pcapng": ("FAILED", "Rollback_Required", "begins too late"),
    "hazard-wedged.strace.gz": ("FAILED", "Completed Rollback_Required", "drained, but never exited"),
    "recorder-killed-in-canary.pcapng": ("UNFINISHED", "Completed Canary", "ends in Canary"),
    "ends-in-provisioning.pcapng": ("UNFINISHED", "Completed Provisioning", "ends in Provisioning"),
    # A healthy run, less its last Drain_Message.
    "lost-last-command.pcapng": ("OK", "Completed Completed", "the capture lacks a command to image 2"),
    # The agent's Failure_Message was never read, so a log with no -f lacks it.
    "failed-without-f.strace.gz": ("OK", "Completed Cancelled", "strace -f"),
    "healthy-network-only.strace.gz": ("OK", "Completed Completed", "capture.partial"),
    "one-direction.pcap": (
        "MAY HAVE FAILED",
        "Completed Cancelled|Failed",
        "only the coordinator's direction",
    ),
    # Attached after a Shutdown had poisoned a slot, and an Initialize had begun the ids again.
    "attach-poisoned-by-an-earlier-life.pcapng": ("MAY HAVE FAILED", "Cancelled|Failed " * 3, "poisoned"),
    # The tap gets SIGSTOP, so it never records the Promote_Message that then times out.
    "tap-stopped-in-canary.pcapng": (
        "MAY HAVE FAILED",
        "Completed Canary|Rollback_Required",
        "Promote_Message",
    ),
    # The first deadline passes before the tap has started.
    "tap-slow-to-start.pcapng": ("FAILED", "Cancelled|Failed Completed Failed Cancelled", "Acknowledgment"),
    # The old image sits out the drains of a promotion and of a rollback. The new one has no tap.
    "tap-old-image-only.pcapng": ("MAY HAVE FAILED", "Completed", "an image with no tap"),
    # Promote has no time at all, and the coordinator's process ends with the Acknowledgment unread.
    "attach-unread-ack.pcapng": ("FAILED", "Rollback_Required", "not acknowledged"),
    # A token cancels the last upgrade, and its snapshot finds the active image dead.
    "no-clock-active-dies.pcapng": (
        "FAILED",
        "Completed Completed Failed Cancelled|Rollback_Required",
        "SIGKILL",
    ),
}


@pytest.mark.parametrize("names", CASES)
def test_the_verdict_the_phases_and_the_cause(check, names):
    verdict, phases, words = CASES[names]
    status, text, result = check(*names.split())
    assert (status, result["verdict"], text.partition(":")[0]) == (int(verdict != "OK"), verdict, verdict)
    assert ["|".join(each["possible_phases"]) for each in result["transactions"]] == phases.split()
    assert words in text
    assert [each for each in result["findings"] if each["severity"] == "error"] == []


@pytest.mark.parametrize(
    ("name", "flags", "status"),
    [
        ("recorder-killed-in-canary.pcapng", ["--allow-unfinished"], 0),
        ("recorder-killed-in-canary.pcapng", ["--allow-unfinished", "--fail-on=warning"], 0),
        ("recorder-killed-in-canary.pcapng", ["--fail-on=warning"], 1),
        ("recorder-killed-in-canary.pcapng", ["--fail-on=error"], 0),
        ("tap-new-image-only.pcapng", ["--allow-unfinished"], 1),
        ("hazard-wedged.strace.gz", ["--allow-unfinished"], 1),
        ("failed-without-f.strace.gz", ["--fail-on=warning"], 1),
    ],
)
def test_the_gates_options(check, name, flags, status):
    assert check(name, *flags)[0] == status


def test_the_totals_alone_say_why_an_unfinished_capture_fails(check):
    status, text, _ = check("-q", "recorder-killed-in-canary.pcapng")
    assert (status, "1 Canary; 1 with no outcome" in text) == (1, True)
