"""Record a whole coordinator through strace."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.record import procfs
from flyology_scapy.record.appending import Appender
from flyology_scapy.record.detaching import detaching_on_signals
from flyology_scapy.record.gated_child import gated_child
from flyology_scapy.record.launching import Program
from flyology_scapy.record.running import Found, running_images
from flyology_scapy.record.strace import Strace, find_strace

Notify = Callable[[str], None]


class Traced(NamedTuple):
    """`status` is the program's, negative for a signal; None if it was attached to, or left running."""

    records: int
    status: int | None = None
    failure: str | None = None  # why the recording ended early
    stopped_by: int = 0  # the signal that ended the recording


def trace_command(
    argv: Sequence[str],
    capture: StrPath,
    notify: Notify = lambda _: None,
    environment: Mapping[bytes, bytes] | None = None,
) -> Traced:
    """Run a coordinator and record it until it ends. It runs on whatever becomes of the recording."""
    strace_path = find_strace()
    if capture == "-":
        raise FlysharkError("the capture cannot go to stdout, which stays the program's")
    if not (program := shutil.which(argv[0])):
        raise FlysharkError(f"{argv[0]}: no such executable")
    child, opener = gated_child(Program(argv, environment))
    with ExitStack() as stack, ExitStack() as signals:
        with ExitStack() as unstarted:
            unstarted.callback(child.abandon)
            with open(opener, "wb", buffering=0) as go:
                strace = unstarted.enter_context(Strace(strace_path, [Found(child.pid)]))
                signals.enter_context(detaching_on_signals(strace, shares_terminal=True))
                inputs = [program, *(word for word in argv[1:] if os.path.isfile(word))]
                with _new_capture(capture, inputs, stack) as appender:
                    go.write(b".")
                    if error := child.start_error():
                        raise FlysharkError(f"{argv[0]}: cannot run: {os.strerror(error)}")
            unstarted.pop_all()
        with strace, signals:
            traced = _record(strace, appender, capture)
        if traced.failure:
            notify(f"{traced.failure}; the program runs on unrecorded")
        pid, status = os.waitpid(child.pid, os.WNOHANG if traced.stopped_by else 0)
    if not pid:
        notify(f"detached; process {child.pid} runs on")
    return traced._replace(status=os.waitstatus_to_exitcode(status) if pid else None)


def trace_process(pid: int, capture: StrPath, notify: Notify = lambda _: None) -> Traced:
    """Record a running coordinator and its images, until it ends or SIGINT, SIGTERM or SIGHUP comes."""
    strace_path = find_strace()
    if not procfs.start_time_of(pid):
        raise FlysharkError(f"process {pid}: no such process")
    running = [Found(pid), *running_images(pid)]
    with ExitStack() as stack:
        strace = stack.enter_context(Strace(strace_path, running))
        stack.enter_context(detaching_on_signals(strace, shares_terminal=False))
        with _new_capture(capture, (), stack) as appender:
            pass
        notify(f"attached to process {pid}; Ctrl-C detaches")
        traced = _record(strace, appender, capture)
    if traced.failure:
        notify(f"{traced.failure}; process {pid} runs on unrecorded")
    return traced


@contextmanager
def _new_capture(path: StrPath, inputs: Sequence[str], stack: ExitStack) -> Iterator[Appender]:
    """An empty capture, which takes the place of an earlier file only if the body succeeds."""
    with replacing(path, inputs) as file:
        file.write(FILE_HEADER)
        file.flush()
        stack.callback(os.close, fd := os.dup(file.fileno()))
        yield Appender(fd, len(FILE_HEADER))


def _record(strace: Strace, appender: Appender, capture: StrPath) -> Traced:
    count = 0
    try:
        for record in strace.records():
            appender.append(packet_block(record))
            count += 1
    except OSError as error:
        return Traced(count, failure=f"{os.fspath(capture)}: cannot write: {error.strerror}")
    finally:
        strace.close()
    if status := strace.early_status:
        return Traced(count, failure=f"strace ended early, with status {status}")
    return Traced(count, stopped_by=strace.stopped_by)
