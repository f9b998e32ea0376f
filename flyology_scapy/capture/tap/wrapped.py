"""What a wrapper runs. Its arguments: the library's folder, the capture, any faults, `--`, the agent."""

import os
import sys
from binascii import a2b_base64
from typing import NoReturn

from flyology_scapy.record import procfs
from flyology_scapy.record.launching import IGNORED_BY_PYTHON, Program
from flyology_scapy.record.tap.image import run_tap

# The shell and Python both change what they inherit. This holds a /proc stat line and the environment from
# before that, in base64.
INHERITED_VARIABLE = "FLYSHARK_INHERITED"


def main() -> NoReturn:
    _, _, capture, *rest = sys.argv
    split = rest.index("--")
    stat, _, environment = a2b_base64(os.environ.pop(INHERITED_VARIABLE, "")).partition(b"\n")
    ignored = [number for number in IGNORED_BY_PYTHON if procfs.is_ignored(stat, number)]
    agent = Program(rest[split + 1 :], procfs.parse_environment(environment) if stat else None, ignored)
    if not split:
        run_tap(capture, agent)
    from flyology_scapy.record.tap.fault_flags import parse_fault

    run_tap(capture, agent, [parse_fault(text) for text in rest[:split]])
