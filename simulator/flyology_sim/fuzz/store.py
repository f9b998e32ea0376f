"""A campaign's folder: `campaign.json`, and a folder for each finding."""

import fcntl
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import read_bytes, replacing, write_executable
from flyology_sim.conform.oracle import Judgement
from flyology_sim.fuzz.moves import Exact, Misreply
from flyology_sim.fuzz.trials import AnyCase, Steering, Trial
from flyology_sim.hosts.posix import write_journal

T = TypeVar("T")

FORMAT_VERSION = 1
CAMPAIGN, FINDING = "campaign.json", "finding.json"
CAPTURE, STDERR, COMMAND = "capture.pcapng", "stderr.txt", "reproduce.sh"
MAXIMUM_FILE_BYTES = 64 << 20
_WIDE = {"authority", "provision", "accepted", "value", "seed"}  # keys of 64-bit values


class Suspect(Struct):
    """A case that failed once."""

    number: int
    case: AnyCase
    symptom: str
    traits: frozenset[str]


class Finding(Struct):
    """A confirmed fault. `name` is its folder's, `number` the first case that showed it.

    `steps` describes what is left of that case. It is not `shrunk` if the campaign ended first.
    """

    name: Annotated[str, Meta(pattern=r"^[a-z-]+-[0-9a-f]{8}$")]
    judgement: Judgement
    message: str
    expected: str
    steps: list[str]
    number: int
    shrunk: bool
    after_s: float


class Reproducer(Struct):
    finding: Finding
    play: Exact | Misreply


class Progress(Struct):
    """All that a campaign needs to go on. `explained` has the traits of each symptom's findings."""

    command: list[str]
    coordinator: bool
    seed: int
    cases: int = 0
    planned: int = 0
    seconds: float = 0.0
    findings: list[Finding] = []
    notes: dict[str, int] = {}
    unconfirmed: int = 0
    suspects: list[Suspect] = []
    explained: dict[str, list[frozenset[str]]] = {}
    silences: set[str] = set()
    pending: dict[int, AnyCase] = {}
    steering: Steering = field(default_factory=Steering)


def _with_strings(value: Any, wide: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _with_strings(item, key in _WIDE) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, wide) for item in value]
    return str(value) if wide and isinstance(value, int) else value


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def save(path: Path, value: Progress | Reproducer) -> None:
    stored = {"version": FORMAT_VERSION, **_with_strings(msgspec.to_builtins(value, order="deterministic"))}
    _write(path, json.dumps(stored, indent=2 if isinstance(value, Reproducer) else None).encode() + b"\n")


def load(path: Path, kind: type[T]) -> T:
    try:
        stored = json.loads(read_bytes(path, MAXIMUM_FILE_BYTES, "a file of flyshark fuzz"))
        if (version := stored.get("version") if isinstance(stored, dict) else None) != FORMAT_VERSION:
            raise ValueError(f"its version is {version!r:.20}, and this release reads {FORMAT_VERSION}")
        return msgspec.convert(stored, kind, strict=False, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise FlysharkError(f"{path}: not a file of flyshark fuzz: {error}") from error


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep a second campaign out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise FlysharkError(f"{folder}: cannot write: {error.strerror}") from error
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FlysharkError(f"{folder}: another campaign is running in it") from None
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def save_finding(folder: Path, reproducer: Reproducer, trial: Trial, argv: Sequence[str]) -> None:
    folder = folder / reproducer.finding.name
    folder.mkdir(exist_ok=True)
    assert trial.journal
    with replacing(folder / CAPTURE) as file:
        write_journal(file, trial.journal)
    _write(folder / STDERR, trial.stderr)
    save(folder / FINDING, reproducer)
    script = (
        "# Exits 1 while the fault is there. Give another command as arguments, to try that one.\n"
        'finding=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)\n'
        f"[ $# -gt 0 ] || {{ cd {shlex.quote(os.getcwd())}; set -- {shlex.join(argv)}; }}\n"
        f'exec {shlex.quote(sys.executable)} -P -m flyshark fuzz --reproduce "$finding" -- "$@"\n'
    )
    write_executable(folder / COMMAND, script)
