"""What tests share: the real recordings, outside tools, and the command as a user runs it."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flyology_scapy.capture.events import Close, Descriptor, Exit, Killer, Spawn, event_record
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import Sender

ROOT = Path(__file__).parent.parent
CAPTURES = ROOT / "captures"
RECORDINGS = ROOT / "tests" / "recordings"
RUNS = RECORDINGS / "runs"
FLYSHARK = [sys.executable, "-m", "flyshark"]

RUN_NAMES = sorted(path.name.removesuffix(".jsonl.gz") for path in RUNS.glob("*.jsonl.gz"))


def missing(what):
    """In CI a missing tool fails; elsewhere it is a skip."""
    if os.environ.get("CI"):
        pytest.fail(what)
    pytest.skip(what)


def tool(name, package=None):
    return shutil.which(name) or missing(f"needs {name}: apt-get install {package or name}")


def public_captures():
    folder = ROOT.parent / "shared" / "capture-formats"
    return folder if folder.is_dir() else pytest.skip("needs the public files in ../shared/capture-formats")


def recording(name):
    """A .json or .jsonl file of tests/recordings, which keeps them gzipped."""
    text = gzip.decompress((RECORDINGS / f"{name}.gz").read_bytes())
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def strace_logs(run):
    return sorted(RUNS.glob(f"{run}.strace.d/*")) or [RUNS / f"{run}.strace.gz"]


def transcript(run):
    """A run's transcript as records."""
    origin = origin_id(Recorder.Strace, run.encode())
    images = recording(f"runs/{run}.expect.json")["images"]
    killed = {image["image"] for image in images if image["coordinator_sent_sigkill"]}
    channels, records = {}, []
    for row in recording(f"runs/{run}.jsonl"):
        time_ns = 1_700_000_000_000_000_000 + round(row["t"] * 1e9)
        channel = channels.setdefault(row["image"], origin | len(channels) + 1)
        sender = Sender.Agent if row.get("from") == "agent" or row["event"] == "exit" else Sender.Coordinator
        match row["event"]:
            case "bytes":
                records.append(Record(time_ns, channel, sender, False, bytes.fromhex(row["hex"])))
                continue
            case "spawn":
                event = Spawn(*Authority.from_arguments(row["argv"]), row["pid"], row["argv"][0].encode())
            case "descriptor":
                event = Descriptor(row["count"], marker=bytes.fromhex(row["hex"]))
            case "close":
                event = Close()
            case "exit":
                killer = Killer.Coordinator if "signal" in row and row["image"] in killed else Killer.Other
                event = Exit(row.get("code", 0), row.get("signal", 0), killer)
        records.append(event_record(time_ns, channel, sender, event))
    return records


def flyshark(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*FLYSHARK, *map(str, arguments)], **options)
