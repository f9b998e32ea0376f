"""The model application: a server task that accepts clients, and worker tasks that answer them.

Run_Server supervises them through monitors. When one ends, it stops the rest and waits for them; it raises
if any ended badly. So a dead task fails readiness, and a stuck one misses the drain deadline.
"""

from collections import deque
from functools import lru_cache, partial

from flyology_scapy.capture.events import Task as TaskEvent
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.task_results import ExitCause, TaskResult
from flyology_scapy.protocol.wire import Compensation, Role
from flyology_sim.exceptions import AdaError, ProgramError, TaskingError
from flyology_sim.hosts.interface import Connection, ImageHost, Listener
from flyology_sim.hosts.journal import Fact, Fired
from flyology_sim.images import Hook, HookFault, Image, TaskFault
from flyology_sim.kernel.core import NEVER
from flyology_sim.kernel.waiting import Signal
from flyology_sim.tasks.results import Monitor
from flyology_sim.tasks.task import Task

START_UP_S = 0.0002  # so the agent's first poll finds it not yet ready, as with a real server


@lru_cache(maxsize=256)
def _task_event(name: str, result: TaskResult | None = None) -> TaskEvent:
    return TaskEvent.of(name.encode(), result)


class ModelApplication:
    def __init__(self, host: ImageHost, image: Image) -> None:
        self._host, self._kernel, self._names = host, host.kernel, image.task_names
        self._note = partial(host.journal.add, host.number)
        self._hook_faults = {fault.hook: fault for fault in image.faults if type(fault) is HookFault}
        self._task_faults = {fault.task: fault for fault in image.faults if type(fault) is TaskFault}
        self.readiness = Signal(host.kernel)
        self._work = Signal(host.kernel)  # a client was accepted, or a stop was requested
        self._clients: deque[Connection] = deque()
        self._in_service = 0
        self._ready_ns = NEVER
        self._accepting = self._stopping = False

    async def prepare(self, provision: Provision) -> None:
        if self._hook_faults:
            await self._misbehave("prepare")

    async def ready(self, provision: Provision) -> bool:
        fault = await self._misbehave("ready") if self._hook_faults else None
        if not self._accepting or self._in_service < len(self._names):
            return False
        if self._ready_ns < NEVER:
            return not (fault and fault.action == "once")
        if fault and fault.action == "never":
            return False
        self._ready_ns = self._kernel.now_ns
        if self._task_faults:
            self._work.notify()
        return True

    async def request_stop(self) -> None:
        fault = await self._misbehave("request_stop") if self._hook_faults else None
        self._stop()
        if fault and fault.action == "stops_then_raises":
            raise ProgramError(fault.message)

    async def promoted(self, authority: Authority) -> None:
        if self._hook_faults:
            await self._misbehave("promoted")
        self._note(Fact.Promoted)

    async def compensate(self, authority: Authority) -> Compensation:
        self._note(Fact.Compensating)
        fault = await self._misbehave("compensate")
        self._note(Fact.Compensated)
        return fault.result if fault else Compensation.Compensated

    async def run_server(self, listener: Listener, role: Role) -> None:
        self._note(Fact.Admitted)
        try:
            if self._hook_faults:
                await self._misbehave("run_server")
            await self._kernel.sleep(START_UP_S)
            await self._supervise(self._start_tasks(listener))
        except AdaError:
            self._note(Fact.Quiesced)
            raise
        self._note(Fact.Quiesced)

    def _start_tasks(self, listener: Listener) -> dict[str, Monitor]:
        context = self._host.context("server")
        monitors = {}
        for name in self._names:
            task, fault = Task(context, name), self._task_faults.get(name)
            self._note(_task_event(name))
            if fault and fault.action == "never_starts":
                self._note(Fired(fault))  # it never publishes, so nothing may wait for it
                continue
            monitors[name] = monitor = Monitor()
            monitor.attach(task)
            fails = fault is not None and fault.action == "fails_activation"
            try:
                task.activate(
                    partial(self._live, task, listener, fault),
                    partial(self._fail, fault) if fault and fails else None,
                )
            except TaskingError:
                self._stop()
        return monitors

    async def _supervise(self, monitors: dict[str, Monitor]) -> None:
        failed = False
        while monitors:
            for name, monitor in list(monitors.items()):
                if (result := monitor.observe().result) is None:
                    monitor.watch()
                    continue
                del monitors[name]
                self._note(_task_event(name, result))
                failed |= result.cause is not ExitCause.Normal_Completion
                self._stop()
            if monitors:
                await self._kernel.park()
        while self._clients:  # no worker was left to answer them
            self._clients.popleft().close()
        if failed:
            raise ProgramError(b"a supervised task failed")

    async def _live(self, task: Task, listener: Listener, fault: TaskFault | None) -> None:
        """Work until told to stop, or until the task's fault is due."""
        kernel, is_server = self._kernel, task.name == "server"
        started_ns = kernel.now_ns
        due_ns = self._due_ns(fault, started_ns) if fault else NEVER
        if started_ns < due_ns:
            self._in_service += 1
            if is_server and not self._stopping:
                self._accepting = True
                self._note(Fact.Accepting)
            self.readiness.notify()
        while kernel.now_ns < due_ns:
            if not is_server and self._clients:
                await self._clients.popleft().serve()
            elif self._stopping:
                break
            elif is_server and (client := listener.accept()):
                self._clients.append(client)
                self._work.notify()
            else:
                if is_server:
                    listener.watch()
                self._work.watch()
                await kernel.park(due_ns)
            if fault:
                due_ns = self._due_ns(fault, started_ns)
        if is_server:
            self._stop_accepting()
        if fault and fault.when == "drain":
            if fault.seconds:  # it may be killed before it acts, and the delay was a fault already
                self._note(Fired(fault))
            await kernel.sleep(fault.seconds)
        elif fault is None or kernel.now_ns < due_ns:
            return
        await self._act(task, fault)

    def _due_ns(self, fault: TaskFault, started_ns: int) -> int:
        since_ns = {"start": started_ns, "ready": self._ready_ns, "drain": NEVER}[fault.when]
        return min(NEVER, since_ns + self._kernel.deadline(fault.seconds) - self._kernel.now_ns)

    async def _act(self, task: Task, fault: TaskFault) -> None:
        if fault.action == "raises":
            self._fail(fault)
        self._note(Fired(fault))
        if fault.action == "aborts":
            task.abort()
        elif fault.action == "hangs":
            await self._kernel.sleep_until(NEVER)

    def _fail(self, fault: TaskFault) -> None:
        self._note(Fired(fault))
        raise AdaError(fault.message, fault.exception)

    async def _misbehave(self, hook: Hook) -> HookFault | None:
        fault = self._hook_faults.get(hook)
        if fault:
            self._note(Fired(fault))
            await self._kernel.sleep(-1 if fault.action == "hangs" else fault.seconds)
            if fault.action == "raises":
                raise ProgramError(fault.message)
            if fault.action == "kills":
                self._host.crash()
        return fault

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._stop_accepting()
            self._work.notify()

    def _stop_accepting(self) -> None:
        if self._accepting:
            self._accepting = False
            self._note(Fact.Stopped_Accepting)
