"""Which of our own signals end a trace."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from flyology_scapy.record.strace import Strace


@contextmanager
def detaching_on_signals(strace: Strace, shares_terminal: bool) -> Iterator[None]:
    spared = False

    def detach(number: int, _: object) -> None:
        nonlocal spared
        if number == signal.SIGINT and shares_terminal and not spared and _in_foreground():
            spared = True  # the program got this Ctrl-C too, and how it ends is worth recording
        else:
            strace.detach(number)

    handlers: dict[int, Callable[[int, object], None] | int] = dict.fromkeys(
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP), detach
    )
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # nohup
        del handlers[signal.SIGHUP]
    if not shares_terminal:
        handlers[signal.SIGTSTP] = signal.SIG_IGN  # a reader that is suspended would hold up the coordinator
    with ExitStack() as restore:
        with suppress(ValueError):  # only the main thread may handle signals
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
