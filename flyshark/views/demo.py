"""A tour of flyshark, in which each step really runs."""

import os
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from click import style

from flyology_scapy.analysis.check.checking import check
from flyology_scapy.analysis.check.results import ImageTask
from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.files import StrPath, make_folder, replacing
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.text import printable
from flyology_sim.explore import explore
from flyology_sim.replay import replay
from flyology_sim.scenarios.files import load_scenario
from flyology_sim.simulation import simulate
from flyshark.views import check_text, exploration, wording
from flyshark.views import replay as replay_text
from flyshark.views.report import write_report
from flyshark.views.wording import shell_word

FOLDER = "flyshark-demo"
SCENARIO = "worker-raises-in-canary"
EXPLORED = 200
HAZARDS_NAMED = 3


def demo(folder: StrPath = FOLDER) -> Iterator[str]:
    """Styled lines, as the work is done. No file in `folder` is ever changed: a taken name gets a number."""
    folder = Path(folder)
    make_folder(folder)
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        with replacing(draft) as file:
            file.write((files("flyshark") / "data" / "recording.strace.gz").read_bytes())
        recording = _placed(draft, folder, "recording", ".strace.gz")
        word = shell_word(recording)
        yield from _step("1. Check a real recording", _checked(recording), f"check {word}")
        yield from _step("2. Replay it through the model", _replayed(recording), f"replay {word}")

        write_capture(draft, batched(simulate(load_scenario(SCENARIO)).records()))
        capture = _placed(draft, folder, "upgrade", ".pcapng")
        word = shell_word(capture)
        commands = f"simulate {SCENARIO} -w {word}", f"check {word}"
        yield from _step("3. Simulate a faulty upgrade, with its tasks", _simulated(capture), *commands)
        yield from _step("4. Look for what else can go wrong", _explored(), f"explore --runs {EXPLORED}")

        write_report(capture, output=draft)
        report = _placed(draft, folder, "report", ".html")
    yield style("Next", bold=True)
    page = style(printable(str(report)), fg="cyan")
    yield f"   Open {page} in a browser, to see the simulated upgrade drawn."
    for command, purpose in (
        (f"view {word}", "browse its packets"),
        ("simulate --list", "the other scenarios"),
        ("trace -w my.pcapng -- ./coordinator", "record your own"),
    ):
        yield f"   $ {style(f'flyshark {command:<36}', fg='cyan')}  {style(f'# {purpose}', dim=True)}"


def _step(title: str, lines: Iterable[str], *commands: str) -> Iterator[str]:
    yield style(title, bold=True)
    yield from (f"   $ {style(f'flyshark {command}', fg='cyan')}" for command in commands)
    yield from (f"   {line}" for line in lines)
    yield ""


def _checked(path: Path) -> Iterator[str]:
    report = check(path)
    return check_text.verdict(report.totals, report.names)


def _replayed(path: Path) -> Iterator[str]:
    result = replay(path)
    yield from replay_text.verdict(result)
    ended_badly = (each for each in result.tasks() if each.last.cause > ExitCause.Normal_Completion)
    if first := next(ended_badly, None):
        yield f"  task {wording.task_text(ImageTask(first.authority.candidate, first.last))}"


def _simulated(path: Path) -> Iterator[str]:
    yield from _checked(path)
    last = check(path).transactions[-1]
    others = (each for each in last.tasks if each not in last.blamed_tasks)
    yield from (
        f"  task {wording.task_text(each)}" for each in others if each.image == last.authority.candidate
    )
    yield f"  {wording.timings(last)}"


def _explored() -> Iterator[str]:
    result = explore(EXPLORED, jobs=1)
    yield next(exploration.lines(result, 0, {}))
    names = list(result.findings)
    yield "  " + ", ".join(names[:HAZARDS_NAMED]) + ", ..." * (len(names) > HAZARDS_NAMED)


def _placed(draft: Path, folder: Path, stem: str, suffix: str) -> Path:
    """Copy it to the first name that is free, or that holds the same bytes already."""
    names = (folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
    path = next(
        name
        for name in names
        if not os.path.lexists(name) or (name.is_file() and name.read_bytes() == draft.read_bytes())
    )
    if not path.exists():
        with replacing(path) as file:
            file.write(draft.read_bytes())
    return path
