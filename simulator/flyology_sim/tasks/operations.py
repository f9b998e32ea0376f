"""Waits that do not suspend their owner: operations in a bounded completion set.

As in Flyology, a pending operation makes progress only while its owner waits on the set.
"""

from enum import Enum

from flyology_scapy.protocol.task_results import TaskResult
from flyology_sim.exceptions import CapacityError, OperationCancelled, OperationError, ProgramError
from flyology_sim.kernel.core import NEVER, Kernel
from flyology_sim.tasks.results import Monitor, Observation, storage_of
from flyology_sim.tasks.task import ResultStorage, Task

MAXIMUM_OPERATIONS = 32


class Outcome(Enum):
    Succeeded = 1
    Cancelled = 2


class WaitOperation:
    """Start it, wait on its set, `finish` it; then it can be started again. `release` frees its slot."""

    __slots__ = ("_deadline_ns", "_reported", "_result", "_set", "_target", "outcome")

    def __init__(self, completion_set: "CompletionSet") -> None:
        self._set = completion_set
        self._target: ResultStorage | None = None
        self._result: TaskResult | None = None
        self._deadline_ns = NEVER
        self._reported = False
        self.outcome: Outcome | None = None

    @property
    def is_active(self) -> bool:
        return self._target is not None

    @property
    def is_terminal(self) -> bool:
        return self.outcome is not None

    def start(self, source: Task | Monitor | None, timeout_s: float = -1.0) -> None:
        if self.is_active or self.is_terminal:
            raise OperationError(b"operation is already active")
        slots = self._set.slots
        if self not in slots and None not in slots:
            raise CapacityError(b"completion set capacity exhausted")
        if not isinstance(source, Monitor):
            self._target = storage_of(source, b"invalid or unsupported task-result operation identity")
        elif source.storage is None:
            raise ProgramError(b"task-result source monitor is detached")
        else:
            self._target = source.storage
        if self not in slots:
            slots[slots.index(None)] = self
        self._deadline_ns = self._set.kernel.deadline(timeout_s)
        self._reported = False
        self._drive()

    def cancel(self) -> None:
        """Cancels the wait, never the task. A terminal operation keeps its outcome."""
        if self.is_active:
            self._target, self.outcome = None, Outcome.Cancelled

    def finish(self) -> Observation:
        """Consume the outcome. A timeout succeeds, as Not_Terminal."""
        outcome, self.outcome = self.outcome, None
        if outcome is None:
            raise OperationError(b"operation is not terminal")
        if outcome is Outcome.Cancelled:
            raise OperationCancelled(b"task-result wait was cancelled")
        return Observation(self._result)

    def release(self) -> None:
        """Finalize the operation, whatever its state."""
        self._target = self.outcome = None
        self._set.slots[:] = [None if slot is self else slot for slot in self._set.slots]

    def _drive(self) -> None:
        target = self._target
        if target and (target.result is not None or self._set.kernel.now_ns >= self._deadline_ns):
            self._target, self._result, self.outcome = None, target.result, Outcome.Succeeded


class CompletionSet:
    __slots__ = ("kernel", "slots")

    def __init__(self, kernel: Kernel, capacity: int = MAXIMUM_OPERATIONS) -> None:
        if not 1 <= capacity <= MAXIMUM_OPERATIONS:
            raise ValueError(f"a completion set holds 1 to {MAXIMUM_OPERATIONS} operations")
        self.kernel = kernel
        self.slots: list[WaitOperation | None] = [None] * capacity

    def wait(self, source: Task | Monitor | None, timeout_s: float = -1.0) -> WaitOperation:
        """A started operation."""
        operation = WaitOperation(self)
        operation.start(source, timeout_s)
        return operation

    async def wait_some(self, required: int = 1) -> list[WaitOperation]:
        """Newly terminal operations, in slot order: at least `required`, unless none is left pending."""
        operations = [operation for operation in self.slots if operation]
        while True:
            batch, pending = [], []
            for operation in operations:
                operation._drive()
                if operation._target:
                    operation._target.changed.watch()
                    pending.append(operation._deadline_ns)
                elif operation.outcome and not operation._reported:
                    batch.append(operation)
            if len(batch) >= required or not pending:
                for operation in batch:
                    operation._reported = True
                return batch
            await self.kernel.park(min(pending))

    async def wait_all(self) -> list[WaitOperation]:
        return await self.wait_some(len(self.slots))
