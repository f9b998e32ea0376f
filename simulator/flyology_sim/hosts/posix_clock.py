"""Real time for the kernel, which waits for descriptors whenever it has nothing to run."""

import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from selectors import EVENT_READ
from typing import TypeVar

from flyology_sim.kernel.core import NS_PER_S, Kernel, Work
from flyology_sim.kernel.waiting import Signal

T = TypeVar("T")

LONGEST_WAIT_S = 3600.0  # poll(2) takes no deadline as far off as NEVER


class RealClock:
    """A kernel, and its clock: steady, though it starts at the time of day. It holds no descriptor."""

    def __init__(self, seed: int = 0) -> None:
        self._selector = selectors.PollSelector()
        self._offset_ns = time.time_ns() - time.monotonic_ns()
        self._watched: dict[int, Signal] = {}
        self.kernel = Kernel(seed, self)

    def start_ns(self) -> int:
        return time.monotonic_ns() + self._offset_ns

    def tick(self) -> None:
        """Bring the kernel's time up to date, after something slow that it did not wait for."""
        self.kernel.now_ns = self.start_ns()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """The time that the block takes does not count."""
        began_ns = time.monotonic_ns()
        yield
        self._offset_ns -= time.monotonic_ns() - began_ns

    def run(self, main: Work[T], context: str = "main") -> T:
        self.tick()
        return self.kernel.run(main, context)

    def idle(self, until_ns: int) -> int:
        ready = self._selector.select(min((until_ns - self.start_ns()) / NS_PER_S, LONGEST_WAIT_S))
        self.tick()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        return self.kernel.now_ns

    def attend(self, fd: int, callback: Callable[[], object], events: int = EVENT_READ) -> None:
        """Call back whenever the descriptor is ready, until `forget`."""
        self.forget(fd)
        self._selector.register(fd, events, callback)

    def watch(self, fd: int) -> None:
        """Wake the running fiber once, when the descriptor is readable."""
        if fd not in self._watched:
            self.attend(fd, lambda: self.forget(fd))
            self._watched[fd] = Signal(self.kernel)
        self._watched[fd].watch()

    def forget(self, fd: int) -> None:
        """Call it before closing a descriptor."""
        if fd >= 0 and fd in self._selector.get_map():
            self._selector.unregister(fd)
        if signal := self._watched.pop(fd, None):
            signal.notify()
