"""Time whole processes. This module stays small, since a child's peak memory starts at its parent's."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path | int]

FLYSHARK = (Path(sys.executable).with_name("flyshark"),)
HERE = Path(__file__).parent
ONE_UPGRADE = HERE.parent / "captures" / "real" / "upgrade_promote.pcapng"
ONE_FAILED_UPGRADE = ONE_UPGRADE.with_name("prepare_raises.pcapng")

_ROUNDS = 15
_ENOUGH_S = 8.0  # no further round begins after this long
_NOT_AS_USERS_HAVE_IT = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{shown(self.seconds)}, {self.megabytes:.0f} MB"


def python(*arguments: str | Path | int) -> Command:
    return (sys.executable, *arguments)


class Bench:
    """Holds the inputs, which are made on first use and kept in `folder`."""

    def __init__(self, folder: Path, frames: int) -> None:
        self.folder, self.frames = folder, frames
        self.output = folder / "output"
        # An empty home, so that tshark loads no installed plugin.
        self._environment = {k: v for k, v in os.environ.items() if k not in _NOT_AS_USERS_HAVE_IT}
        self._environment["HOME"] = str(folder)

    def input(self, name: str, frames: int | None = None) -> Path:
        frames = frames or self.frames
        if not (path := self.folder / f"{name}-{frames}").exists():
            self.once(python("-m", "benchmarks.make_input", name, frames, self.output))
            self.output.rename(path)
        return path

    def text_of(self, command: Command) -> str:
        arguments = list(map(str, command))
        return subprocess.run(arguments, env=self._environment, capture_output=True, text=True).stdout

    def once(self, command: Command) -> Cost:
        arguments = list(map(str, command))
        with tempfile.TemporaryFile() as stderr:
            start = time.perf_counter()
            process = subprocess.Popen(
                arguments, env=self._environment, stdout=subprocess.DEVNULL, stderr=stderr
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
            stderr.seek(0)
            complaints = stderr.read().decode(errors="replace")
        if process.returncode not in (0, 1) or "Traceback" in complaints or "Lua" in complaints:
            raise SystemExit(f"{' '.join(arguments)} failed:\n{complaints}")
        return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)

    def best(self, *commands: Command, enough_s: float = _ENOUGH_S) -> list[Cost]:
        """Each command's quickest round. They take turns, so a busy moment costs all of them alike."""
        rounds: list[list[Cost]] = []
        deadline = time.perf_counter() + enough_s
        while not rounds or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
            rounds.append([self.once(command) for command in commands])
        return [min(costs) for costs in zip(*rounds, strict=True)]


def leave_no_core_files() -> None:
    """Planted crashes would. Only the soft limit is lowered, since importing boofuzz raises it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def shown(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
