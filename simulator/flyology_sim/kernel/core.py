"""The scheduler: named FIFO contexts, a clock, and a seed that chooses among the ready contexts.

Every wait is a loop: test a condition, `watch` what may change it, `park`. So an early wake-up is harmless,
and waiting for several things at once needs nothing special.
"""

from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from heapq import heappop, heappush
from random import Random
from types import coroutine
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

NS_PER_S = 1_000_000_000
NEVER = 2**63  # a deadline that does not come
VIRTUAL_EPOCH_NS = 1_767_225_600 * NS_PER_S  # 2026-01-01T00:00:00Z

RUNNING: ContextVar["Kernel"] = ContextVar("the running kernel")


class Deadlock(RuntimeError):
    """Everything waits, and nothing has a deadline."""


class Stopped(BaseException):
    """Unwinds a fiber that stopped itself. Only the kernel catches it."""


class Clock(Protocol):
    def start_ns(self) -> int: ...

    def idle(self, until_ns: int) -> int:
        """Nothing is ready. Wait until then, or less if a signal was notified, and give the time."""


class VirtualClock:
    """Jumps to the next deadline."""

    def start_ns(self) -> int:
        return VIRTUAL_EPOCH_NS

    def idle(self, until_ns: int) -> int:
        if until_ns >= NEVER:
            raise Deadlock("every context waits, and none has a deadline")
        return until_ns


class Fiber(Generic[T]):
    """A posted coroutine. Await it, or give it a callback with `then`."""

    __slots__ = ("_awaiters", "_caller", "_error", "_value", "_work", "context", "done", "parked", "turn")
    _value: T

    def __init__(self, context: "Context", work: Work[T], caller: "Context | None") -> None:
        self.context = context
        self.done = self.parked = False
        self.turn = 0  # counts wake-ups; an alarm set in an earlier turn is void
        self._work = work
        self._caller = caller
        self._awaiters: tuple[Fiber[Any], ...] = ()
        self._error: Exception | None = None
        context.fibers[self] = None
        if not context.queue:
            context.kernel.ready.append(context)
        context.queue.append(self)

    def wake(self) -> None:
        if self.parked:  # nothing is queued for a coroutine until it has suspended
            self.parked = False
            self.turn += 1
            context = self.context
            if not context.queue:
                context.kernel.ready.append(context)
            context.queue.append(self)

    def __await__(self) -> Generator[None, None, T]:
        if not self.done and (awaiter := self.context.kernel.current):
            self._awaiters += (awaiter,)
        while not self.done:
            yield
        return self.result()

    def result(self) -> T:
        """The value of a finished call, or its exception raised."""
        if self._error is not None:
            raise self._error
        return self._value

    def then(self, callback: Callable[["Fiber[T]"], object]) -> None:
        """The callback form. It always posts back, to the context that made the call."""

        async def post_back() -> None:
            callback(self)

        async def follow() -> None:
            with suppress(Exception):  # the callback gets it from `result`
                await self
            (self._caller or self.context).spawn(post_back())

        self.context.spawn(follow())

    def stop(self) -> None:
        """End it where it stands. A fiber that stops itself must then raise Stopped."""
        if not self.done:
            self.turn += 1
            self._end(RuntimeError("the coroutine was stopped"))
            self.parked = False
            if self is not self.context.kernel.current:
                self._work.close()

    def _end(self, error: Exception | None) -> None:
        self.done = True
        self._error = error
        self.context.fibers.pop(self, None)
        for awaiter in self._awaiters:
            awaiter.wake()


class Context:
    """One FIFO of work, like one thread's event loop."""

    __slots__ = ("fibers", "kernel", "name", "queue")

    def __init__(self, kernel: "Kernel", name: str) -> None:
        self.kernel = kernel
        self.name = name
        self.queue: deque[Fiber[Any]] = deque()
        self.fibers: dict[Fiber[Any], None] = {}

    def post(self, work: Work[T]) -> Fiber[T]:
        """Post-to: queue the callee now, even on the caller's own context."""
        caller = self.kernel.current
        return Fiber(self, work, caller.context if caller else self)

    def spawn(self, work: Work[T]) -> Fiber[T]:
        """Start work that reports to nobody. Its exception ends `Kernel.run`."""
        return Fiber(self, work, None)

    def stop(self) -> None:
        for fiber in list(self.fibers):
            fiber.stop()


class Kernel:
    __slots__ = ("_alarm_count", "_alarms", "_clock", "_contexts", "current", "now_ns", "random", "ready")

    def __init__(self, seed: int = 0, clock: Clock | None = None) -> None:
        self._clock = clock or VirtualClock()
        self._contexts: dict[str, Context] = {}
        self._alarms: list[tuple[int, int, Fiber[Any], int]] = []
        self._alarm_count = 0
        self.now_ns = self._clock.start_ns()
        self.random = Random(seed).random
        self.ready: list[Context] = []
        self.current: Fiber[Any] | None = None

    def context(self, name: str) -> Context:
        """The context of that name, made on first use."""
        context = self._contexts.get(name)
        if context is None:
            context = self._contexts[name] = Context(self, name)
        return context

    def deadline(self, seconds: float) -> int:
        """A negative time means no deadline, as in Flyology."""
        return NEVER if seconds < 0 else self.now_ns + round(seconds * NS_PER_S)

    def alarm(self, fiber: Fiber[Any], at_ns: int) -> None:
        """Wake the fiber then, unless something wakes it sooner."""
        self._alarm_count += 1
        heappush(self._alarms, (at_ns, self._alarm_count, fiber, fiber.turn))

    @coroutine
    def park(self, until_ns: int = NEVER) -> Generator[None, None, None]:
        """Suspend until something watched changes, or until then. It may return early."""
        if until_ns < NEVER and (fiber := self.current):
            self._alarm_count += 1
            heappush(self._alarms, (until_ns, self._alarm_count, fiber, fiber.turn))
        yield

    async def sleep_until(self, until_ns: int) -> None:
        while self.now_ns < until_ns:
            await self.park(until_ns)

    def sleep(self, seconds: float) -> Work[None]:
        return self.sleep_until(self.deadline(seconds))

    def run(self, main: Work[T], context: str = "main") -> T:
        """Run until `main` ends. Other fibers stay as they are, for another `run` or for `close`."""
        root = self.context(context).post(main)
        ready, random = self.ready, self.random
        outer = RUNNING.set(self)
        try:
            while not root.done:
                if not ready:
                    self._idle()
                    continue
                index = int(random() * len(ready)) if len(ready) > 1 else 0
                queue = ready[index].queue
                fiber = queue.popleft()
                if not queue:
                    del ready[index]
                if fiber.done:
                    continue
                self.current = fiber
                try:
                    fiber._work.send(None)
                except StopIteration as stop:
                    fiber._value = stop.value
                    fiber._end(None)
                except Stopped:
                    fiber.stop()
                except Exception as error:
                    fiber._end(error)
                    if fiber._caller is None:
                        raise
                else:
                    fiber.parked = True
        finally:
            self.current = None
            RUNNING.reset(outer)
        return root.result()

    def _idle(self) -> None:
        alarms = self._alarms
        self.current = None
        while alarms and alarms[0][2].turn != alarms[0][3]:
            heappop(alarms)
        if (now_ns := self._clock.idle(alarms[0][0] if alarms else NEVER)) > self.now_ns:
            self.now_ns = now_ns
        while alarms and alarms[0][0] <= self.now_ns:
            _, _, fiber, turn = heappop(alarms)
            if fiber.turn == turn:
                fiber.wake()

    def close(self) -> None:
        """Stop every fiber that is left."""
        for context in self._contexts.values():
            if context.fibers:
                context.stop()
        self._alarms.clear()

    def __enter__(self) -> "Kernel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
