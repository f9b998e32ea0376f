"""While we own children, Ctrl-C, SIGTERM and SIGHUP unwind the stack, but never in the middle of a spawn."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any


class _Interrupts:
    def __init__(self) -> None:
        self._users = self._holds = 0
        self._earlier: dict[int, Any] = {}
        self._pending: list[int] = []

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """A signal that would end the process at once raises KeyboardInterrupt instead."""
        self._users += 1
        try:
            with suppress(ValueError):  # only the main thread has handlers
                if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # inherited; it would hide every exit
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for number in () if self._earlier else (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        self._earlier[number] = signal.signal(number, self._handle)
            yield
        finally:
            self._users -= 1
            with suppress(ValueError):
                for caught in () if self._users else list(self._earlier):
                    if signal.getsignal(caught) == self._handle:
                        signal.signal(caught, self._earlier[caught])
                    del self._earlier[caught]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside `unwinding`, keep those signals for the end of the block."""
        if threading.current_thread() is not threading.main_thread():  # no signal interrupts it
            yield
            return
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if self._pending and not self._holds:
                number, self._pending = self._pending[0], []
                self._handle(number, None)

    def forget(self) -> None:
        """A forked child is inside none of its parent's blocks."""
        for number, earlier in self._earlier.items():
            signal.signal(number, earlier)
        self._users, self._holds, self._earlier, self._pending = 0, 0, {}, []

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._holds:
            self._pending.append(number)
        elif callable(earlier := self._earlier.get(number)):
            earlier(number, frame)
        else:
            raise KeyboardInterrupt


interrupts = _Interrupts()
os.register_at_fork(after_in_child=interrupts.forget)
