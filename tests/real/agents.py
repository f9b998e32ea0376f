import os
import sys
from pathlib import Path

from flyology_scapy.record import procfs
from tests.support import FLYSHARK

OURS = [*FLYSHARK, "agent"]
EVERYTHING = bool(os.environ.get("FLYSHARK_ALL_ROWS"))


def planted(*traits):
    return [sys.executable, "-SI", str(Path(__file__).with_name("planted_agent.py")), *traits]


def living(marker):
    """The processes with this word among their arguments. A zombie has no arguments."""
    return [pid for pid in procfs.numbered() if marker.encode() in procfs.read(pid, "cmdline").split(b"\0")]
