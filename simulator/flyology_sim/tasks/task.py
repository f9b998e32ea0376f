"""An Ada task's life: created, activated, completed, terminated, reclaimed."""

from collections.abc import Callable
from typing import Any

from flyology_scapy.protocol.task_results import ExitCause, TaskResult
from flyology_sim.exceptions import ProgramError, TaskingError, name_and_message
from flyology_sim.kernel.core import Context, Fiber, Stopped, Work
from flyology_sim.kernel.waiting import Signal

NORMAL = TaskResult(ExitCause.Normal_Completion)
ABNORMAL = TaskResult(ExitCause.Abnormal_Completion)


class ResultStorage:
    """All that a monitor retains. It outlives the task, and gives no way back to it."""

    __slots__ = ("changed", "kernel", "result")

    def __init__(self, context: Context) -> None:
        self.kernel = context.kernel
        self.changed = Signal(context.kernel)
        self.result: TaskResult | None = None


class Task:
    """`storage` is None for a task that Flyology does not own, and once the task is reclaimed."""

    __slots__ = (
        "_completed", "_context", "_dependents", "_fiber", "_master", "_own", "name", "storage", "terminated",
    )  # fmt: skip

    def __init__(self, context: Context, name: str, master: "Task | None" = None, owned: bool = True) -> None:
        self.name = name
        self.terminated = self._completed = False
        self._context = context
        self._own = ResultStorage(context)
        self.storage = self._own if owned else None
        self._fiber: Fiber[None] | None = None
        self._master = master
        self._dependents: list[Task] = []
        if master:
            master._dependents.append(self)

    def activate(self, body: Callable[[], Work[Any]], elaborate: Callable[[], object] | None = None) -> None:
        """Begin the body. If the declarations raise, that is the result, and the activator is told."""
        if self._fiber or self.terminated:
            raise ProgramError(b"task was already activated or has terminated")
        try:
            if elaborate:
                elaborate()
        except Exception as error:
            self._terminate(TaskResult.raised(*name_and_message(error)))
            raise TaskingError(b"System.Tasking.Stages.Activate_Tasks: Failure during activation") from error
        self._fiber = self._context.spawn(self._live(body))

    def abort(self) -> None:
        """End the task and its dependents. One that was never activated never publishes."""
        caller = self._context.kernel.current
        self._abort()
        if caller and caller.done:
            raise Stopped

    def reclaim(self) -> None:
        """Free the task object. Monitors keep its result; a wait by task fails."""
        if self._fiber is None:
            self._abort()
        self.storage = None
        self._own.changed.notify()

    async def terminate_alternative(self) -> None:
        """Wait, as at `or terminate`, until the master's body has ended."""
        while not (self._master and self._master._completed):
            if self._master:
                self._master._own.changed.watch()
            await self._context.kernel.park()

    def _abort(self) -> None:
        if self.terminated:
            return
        for dependent in self._dependents:
            dependent._abort()
        if self._fiber is None:
            self._terminate(None)
        else:
            self._fiber.stop()
            self._fiber = self._context.spawn(self._complete(ABNORMAL))

    async def _live(self, body: Callable[[], Work[Any]]) -> None:
        result = NORMAL
        try:
            await body()
        except Exception as error:
            result = TaskResult.raised(*name_and_message(error))
        await self._complete(result)

    async def _complete(self, result: TaskResult) -> None:
        """A task terminates only after its dependents."""
        self._completed = True
        for dependent in self._dependents:
            self._own.changed.notify()
            if dependent._fiber is None:
                dependent._abort()
            while not dependent.terminated:
                dependent._own.changed.watch()
                await self._context.kernel.park()
        self._terminate(result)

    def _terminate(self, result: TaskResult | None) -> None:
        self.terminated = self._completed = True
        self._own.result = result
        self._own.changed.notify()
