"""Progress bars. They appear only on a terminal, and only when the work is long."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # `conform` needs no NumPy
    from flyology_scapy.capture.batch import Batch
    from flyology_scapy.capture.source import Capture

PATIENCE_S = 1.0


def with_progress(capture: "Capture") -> Iterator["Batch"]:
    batches = iter(capture)
    deadline = time.monotonic() + PATIENCE_S
    for batch in batches:
        yield batch
        if time.monotonic() > deadline and sys.stderr.isatty():
            yield from _with_bar(capture, batches)


def _with_bar(capture: "Capture", batches: Iterator["Batch"]) -> Iterator["Batch"]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Reading", total=capture.bytes_total, completed=capture.bytes_read)
        for batch in batches:
            progress.update(task, completed=capture.bytes_read)
            yield batch


class Progressing(Protocol):
    def __call__(self, done: int, total: int, title: str | None = None, /) -> None: ...


@contextmanager
def counting(title: str) -> Iterator[Progressing]:
    """Gives a function to call with the work done and its total, and perhaps a new title."""
    if not sys.stderr.isatty():
        yield lambda done, total, title=None: None
        return
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, began = progress.add_task(title), 0.0

    def show(done: int, total: int, title: str | None = None) -> None:
        nonlocal began
        began = began or time.monotonic()
        if time.monotonic() > began + PATIENCE_S:
            progress.start()
            progress.update(task, completed=done, total=total, description=title)

    try:
        yield show
    finally:
        if progress.live.is_started:
            progress.stop()
