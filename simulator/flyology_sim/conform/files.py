"""The files around a conformance run: known failures in, captures out."""

import os
from collections.abc import Sequence

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, replacing
from flyology_sim.conform.suite import Conformance
from flyology_sim.hosts.posix import write_journal

MAXIMUM_KNOWN_BYTES = 1 << 18


def read_known_failures(path: StrPath) -> list[str]:
    """One pattern a line. `#` starts a comment."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAXIMUM_KNOWN_BYTES + 1)
        if len(data) > MAXIMUM_KNOWN_BYTES:
            raise FlysharkError(f"{name}: larger than the {MAXIMUM_KNOWN_BYTES >> 10} KiB that a list may be")
        lines = data.decode("utf-8-sig").splitlines()
    except OSError as error:
        raise FlysharkError(f"{name}: cannot read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FlysharkError(f"{name}: byte {error.start}: not UTF-8; save the file as UTF-8") from error
    return list(dict.fromkeys(pattern for line in lines if (pattern := line.partition("#")[0].strip())))


def write_captures(report: Conformance, folder: StrPath, inputs: Sequence[StrPath] = ()) -> dict[str, str]:
    """A capture of each failure, named for its case. Gives their paths by case id."""
    paths = {}
    for result in report.failures:
        assert result.examined
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise FlysharkError(f"{os.fspath(folder)}: cannot keep the captures: {error.strerror}") from error
        path = os.path.join(folder, result.case.id.replace("/", ".").replace(":", ".") + ".pcapng")
        with replacing(path, inputs) as file:
            write_journal(file, result.examined.journal)
        paths[result.case.id] = path
    return paths
