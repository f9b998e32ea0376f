"""What fibers wait on: signals, mailboxes and cancellation tokens."""

from collections import deque
from collections.abc import Generator
from types import coroutine
from typing import Any, Generic, TypeVar

from flyology_sim.kernel.core import NEVER, Fiber, Kernel

T = TypeVar("T")


class Signal:
    """Wakes, once, the fibers that watch it. `count` tells a fiber that it missed a notice."""

    __slots__ = ("_kernel", "_watchers", "count")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._watchers: dict[Fiber[Any], None] = {}
        self.count = 0

    def watch(self) -> None:
        if fiber := self._kernel.current:
            self._watchers[fiber] = None

    def notify(self, after_ns: int = 0) -> None:
        self.count += 1
        if self._watchers:
            for fiber in self._watchers:
                if not after_ns:
                    fiber.wake()
                elif fiber.parked:
                    self._kernel.alarm(fiber, self._kernel.now_ns + after_ns)
            self._watchers.clear()


class Mailbox(Generic[T]):
    """An unbounded FIFO of messages."""

    __slots__ = ("_items", "_kernel", "_takers")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._items: deque[T] = deque()
        self._takers: list[Fiber[Any]] = []

    def put(self, item: T) -> None:
        self._items.append(item)
        while self._takers:
            self._takers.pop(0).wake()

    @coroutine
    def get(self) -> Generator[None, None, T]:
        while not self._items:
            if fiber := self._kernel.current:
                self._takers.append(fiber)
            yield
        return self._items.popleft()


class Token:
    """A request to cancel: made by `request`, or by itself at `at_ns`."""

    __slots__ = ("_kernel", "_made", "at_ns")

    def __init__(self, kernel: Kernel, at_ns: int = NEVER) -> None:
        self._kernel = kernel
        self._made = Signal(kernel)
        self.at_ns = at_ns

    @property
    def requested(self) -> bool:
        return self._kernel.now_ns >= self.at_ns

    def request(self) -> None:
        self.at_ns = self._kernel.now_ns
        self._made.notify()

    def watch(self) -> None:
        self._made.watch()
        if self.at_ns < NEVER and (fiber := self._kernel.current):
            self._kernel.alarm(fiber, self.at_ns)
