"""The files around a conformance run: known failures in, captures out."""

import os
from collections.abc import Sequence

from flyology_scapy.files import StrPath, make_folder, read_text, replacing
from flyology_sim.conform.suite import Conformance
from flyology_sim.hosts.posix import write_journal

MAXIMUM_KNOWN_BYTES = 1 << 18


def read_known_failures(path: StrPath) -> list[str]:
    """One pattern a line. `#` starts a comment."""
    lines = read_text(path, MAXIMUM_KNOWN_BYTES, "a list").splitlines()
    return list(dict.fromkeys(pattern for line in lines if (pattern := line.partition("#")[0].strip())))


def write_captures(report: Conformance, folder: StrPath, inputs: Sequence[StrPath] = ()) -> dict[str, str]:
    """A capture of each failure, named for its case. Gives their paths by case id."""
    paths = {}
    for result in report.failures:
        assert result.examined
        make_folder(folder)
        path = os.path.join(folder, result.case.id.replace("/", ".").replace(":", ".") + ".pcapng")
        with replacing(path, inputs) as file:
            write_journal(file, result.examined.journal)
        paths[result.case.id] = path
    return paths
