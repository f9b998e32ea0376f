"""Observe and wait for task results, by task or by monitor. Nothing here can affect a task."""

from typing import NamedTuple

from flyology_scapy.protocol.task_results import ObservationStatus, TaskResult
from flyology_sim.exceptions import ProgramError
from flyology_sim.tasks.task import ResultStorage, Task


class Observation(NamedTuple):
    result: TaskResult | None

    @property
    def status(self) -> ObservationStatus:
        return ObservationStatus.Not_Terminal if self.result is None else ObservationStatus.Terminal


def storage_of(task: Task | None, complaint: bytes) -> ResultStorage:
    if task is None or task.storage is None:
        raise ProgramError(complaint)
    return task.storage


def observe(task: Task | None) -> Observation:
    return Observation(storage_of(task, b"invalid or unsupported task-result identity").result)


async def wait(task: Task | None, timeout_s: float = -1.0) -> Observation:
    """A negative timeout waits for ever, and zero only checks."""
    complaint = b"Flyology task-result wait failed"
    storage = storage_of(task, complaint)
    kernel = storage.kernel
    deadline_ns = kernel.deadline(timeout_s)
    while storage.result is None and kernel.now_ns < deadline_ns:
        storage.changed.watch()
        await kernel.park(deadline_ns)
        storage_of(task, complaint)  # it may have been reclaimed meanwhile
    return Observation(storage.result)


class Monitor:
    """Keeps one task's result within reach, even after the task is reclaimed. `with` detaches it."""

    __slots__ = ("storage",)

    def __init__(self) -> None:
        self.storage: ResultStorage | None = None

    @property
    def attached(self) -> bool:
        return self.storage is not None

    def attach(self, task: Task | None) -> None:
        if self.storage is not None:
            raise ProgramError(b"task-result monitor is already attached")
        self.storage = storage_of(task, b"invalid or unsupported task-result monitor identity")

    def detach(self) -> None:
        self.storage = None

    def observe(self) -> Observation:
        return Observation(self._retained().result)

    def watch(self) -> None:
        """Wake the running fiber when the result may have come."""
        self._retained().changed.watch()

    async def wait(self, timeout_s: float = -1.0) -> Observation:
        storage = self._retained()
        kernel = storage.kernel
        deadline_ns = kernel.deadline(timeout_s)
        while storage.result is None and kernel.now_ns < deadline_ns:
            storage.changed.watch()
            await kernel.park(deadline_ns)
        return Observation(storage.result)

    def _retained(self) -> ResultStorage:
        if self.storage is None:
            raise ProgramError(b"task-result monitor is detached")
        return self.storage

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()
