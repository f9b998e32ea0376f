"""Every case of task-results.json, acted out in the recorded order."""

import inspect
from contextlib import suppress

import pytest

from flyology_sim.exceptions import AdaError, CapacityError, ProgramError
from flyology_sim.kernel.core import Kernel
from flyology_sim.tasks.operations import CompletionSet
from flyology_sim.tasks.results import Monitor, Observation, observe, wait
from flyology_sim.tasks.task import Task
from tests.support import recording

ROWS = recording("task-results.json")
PROBE_ERROR = "Task_Results_Probe.My_MixedCase_Error"


class Probe:
    def __init__(self, kernel):
        self.kernel, self.cases = kernel, {}

    def task(self, body=None, seconds=0, master=None):
        task = Task(self.kernel.context("tasks"), "probe", master)
        task.activate((lambda: body(task)) if body else lambda: self.kernel.sleep(seconds))
        return task

    def raising(self, name, message):
        async def body(_):
            raise AdaError(message, name)

        return self.task(body)

    async def case(self, name, action, operation=None):
        began_ns = self.kernel.now_ns
        row = {"outcome": operation.outcome.name} if operation else {}
        try:
            value = action()
            value = await value if inspect.isawaitable(value) else value
            row |= fields_of(value) if isinstance(value, Observation) else {"value": value}
        except AdaError as error:
            row["raised"] = {"name": error.name, "message": str(error)}
        self.cases[name] = row | {"elapsed_ms": (self.kernel.now_ns - began_ns) // 1_000_000}


def fields_of(observation):
    if (result := observation.result) is None:
        return {"status": observation.status.name}
    return {
        "status": observation.status.name,
        "cause": result.cause.name,
        "name": result.exception_name.decode(),
        "name_length": len(result.exception_name),
        "name_truncated": result.name_truncated,
        "message_hex": result.message.hex(),
        "message_length": len(result.message),
        "message_truncated": result.message_truncated,
    }


async def endings(probe):
    case, task = probe.case, probe.task(seconds=1)
    await case("observe_running", lambda: observe(task))
    await case("wait_zero_running", lambda: wait(task, 0))
    await case("wait_100ms_running", lambda: wait(task, 0.1))
    await case("normal_wait_negative_timeout", lambda: wait(task, -1))
    await case("normal_observe_again", lambda: observe(task))
    await case("normal_wait_zero", lambda: wait(task, 0))
    task.abort()
    await probe.kernel.sleep(1)
    await case("abort_after_completion", lambda: observe(task))
    for row in ROWS:
        if "input_name" in row:
            task = probe.raising(row["input_name"].title(), bytes.fromhex(row["input_message_hex"]))
            await case(row["case"], lambda task=task: wait(task))
    await case("raise_without_message", lambda: wait(probe.raising(PROBE_ERROR, b"")))

    async def handles(_):
        with suppress(AdaError):
            raise ProgramError(b"handled")

    async def aborts(own):
        own.abort()
        raise ProgramError(b"went on after its abort")

    async def leaves_a_dependent(own):
        probe.task(seconds=1, master=own)

    waiting = []

    async def leaves_one_waiting(own):
        waiting.append(probe.task(Task.terminate_alternative, master=own))
        await probe.kernel.sleep(1)

    await case("handled_exception", lambda: wait(probe.task(handles)))
    task = probe.task(seconds=-1)
    await probe.kernel.sleep(1)
    task.abort()
    await case("abort", lambda: wait(task))
    await case("self_abort", lambda: wait(probe.task(aborts)))
    task = probe.task(leaves_a_dependent)
    await case("body_done_dependent_still_running", lambda: wait(task, 0.5))
    await case("dependent_finished", lambda: wait(task))
    await wait(probe.task(leaves_one_waiting))
    await case("terminate_alternative", lambda: observe(waiting[0]))


async def activations(probe):
    def elaborate():
        raise AdaError(b"activation", PROBE_ERROR)

    case, context, monitor = probe.case, probe.kernel.context("tasks"), Monitor()
    task = Task(context, "fails")
    monitor.attach(task)
    await case("failed_activation_activator", lambda: task.activate(pytest.fail, elaborate))
    await case("failed_activation_terminated", lambda: task.terminated)
    await case("failed_activation_observe", lambda: observe(task))
    await case("failed_activation_wait_100ms", lambda: wait(task, 0.1))
    task.reclaim()
    await case("failed_activation_monitor_after_reclamation", monitor.observe)
    task, monitor = Task(context, "never starts"), Monitor()
    await case("before_activation_observe", lambda: observe(task))
    monitor.attach(task)
    task.reclaim()
    await case("never_started_monitor_observe", monitor.observe)
    await case("never_started_monitor_wait_100ms", lambda: monitor.wait(0.1))
    task = Task(context, "aborted")
    task.abort()
    await case("aborted_before_activation", lambda: wait(task, 1))


async def monitors(probe):
    case, monitor, other, task = probe.case, Monitor(), Monitor(), probe.task(seconds=1)
    await case("attached_initially", lambda: monitor.attached)
    await case("observe_detached", monitor.observe)
    await case("wait_detached", monitor.wait)
    await case("attach_null", lambda: monitor.attach(None))
    await case("observe_null", lambda: observe(None))
    await case("wait_null", lambda: wait(None))
    await case(
        "observe_environment_task", lambda: observe(Task(probe.kernel.context("main"), "", owned=False))
    )
    monitor.attach(task)
    await case("attach_twice", lambda: monitor.attach(task))
    await case("attached_after_attach_twice", lambda: monitor.attached)
    await case("monitor_wait_100ms_running", lambda: monitor.wait(0.1))
    await wait(task)
    other.attach(task)
    await case("attach_after_completion", other.observe)
    task.reclaim()
    await case("monitor_after_reclamation", monitor.observe)
    await case("monitor_wait_after_reclamation", monitor.wait)
    monitor.detach()
    monitor.detach()
    await case("attached_after_detach_twice", lambda: monitor.attached)
    await case("other_monitor_after_detach", other.observe)
    monitor.attach(probe.task(seconds=1))
    await case("monitor_reused", monitor.observe)


async def operations(probe):
    case, group, task = probe.case, CompletionSet(probe.kernel, 1), probe.task(seconds=1)
    operation = group.wait(task, 0)
    await case("operation_zero_timeout", operation.finish, operation)
    operation.start(task, 0.1)
    await group.wait_all()
    await case("operation_timeout", operation.finish, operation)
    operation.start(task)
    operation.cancel()
    await case("operation_cancelled", operation.finish, operation)
    await case("target_after_cancelled_operation", lambda: observe(task))
    await case("operation_finish_twice", operation.finish)
    await case("operation_from_detached_monitor", lambda: operation.start(Monitor()))
    with Monitor() as monitor:
        monitor.attach(task)
        operation.start(monitor)
    await case("operation_finish_while_pending", operation.finish)
    await group.wait_all()
    await case("operation_outlives_source_monitor", operation.finish, operation)
    operation.start(task)
    operation.cancel()
    await case("operation_cancelled_after_terminal", operation.finish, operation)


@pytest.fixture
def probe():
    with Kernel() as kernel:
        yield Probe(kernel)


def test_every_recorded_case(probe):
    for part in (endings, activations, monitors, operations):
        probe.kernel.run(part(probe))
    for row in ROWS:
        found = dict(probe.cases[row["case"]])
        expected = {k: v for k, v in row.items() if k not in ("lane", "case") and not k.startswith("input_")}
        elapsed_ms = found.pop("elapsed_ms")
        if "elapsed_ms" in row:
            assert elapsed_ms == pytest.approx(expected.pop("elapsed_ms"), abs=20), row["case"]
        if row["case"] == "raise_without_message":  # GNAT's message is then a source location
            expected |= {"message_hex": "", "message_length": 0}
        if ".adb:" in row.get("raised", {}).get("message", ""):
            found["raised"], expected["raised"] = found["raised"]["name"], expected["raised"]["name"]
        assert found == expected, row["case"]


def test_reclaiming_a_task_fails_a_wait_on_it(probe):
    task = Task(probe.kernel.context("tasks"), "never starts")

    async def reclaim(_):
        await probe.kernel.sleep(1)
        task.reclaim()

    probe.task(reclaim)
    with pytest.raises(ProgramError, match="wait failed"):
        probe.kernel.run(wait(task))


def test_a_set_is_bounded_and_reports_each_operation_once(probe):
    group = CompletionSet(probe.kernel, 2)
    slow, quick = group.wait(probe.task(seconds=2)), group.wait(task := probe.task(seconds=1))
    with pytest.raises(CapacityError):
        group.wait(task)
    assert [probe.kernel.run(group.wait_some()) for _ in range(3)] == [[quick], [slow], []]
    slow.release()
    assert group.wait(task).is_terminal
