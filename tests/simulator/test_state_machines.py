"""Random histories, each against a statement of the rules that shares no code with the simulator."""

from typing import get_args

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_sim import strategies
from flyology_sim.exceptions import AdaError, OperationCancelled, OperationError, ProgramError
from flyology_sim.hosts.journal import Fact
from flyology_sim.hosts.virtual import VirtualHost
from flyology_sim.images import Image
from flyology_sim.kernel.core import Kernel
from flyology_sim.scenarios.driver import Operator
from flyology_sim.scenarios.model import Action, Scenario, Step
from flyology_sim.scenarios.run import Run
from flyology_sim.tasks.operations import CompletionSet
from flyology_sim.tasks.results import Monitor, observe
from flyology_sim.tasks.task import Task


def cause_of(observation):
    return observation.result and observation.result.cause


class Monitors(RuleBasedStateMachine):
    tasks = Bundle("tasks")
    some_monitor = st.integers(0, 2)

    def __init__(self):
        super().__init__()
        self.kernel = Kernel()
        self.monitors = [Monitor() for _ in range(3)]
        self.watched, self.causes, self.reclaimed, self.unstarted = {}, {}, set(), set()
        self.group, self.waits = CompletionSet(self.kernel), []

    def teardown(self):
        self.kernel.close()

    @rule(target=tasks)
    def create(self):
        task = Task(self.kernel.context("tasks"), "task")
        self.causes[task] = None
        self.unstarted.add(task)
        return task

    @rule(
        task=tasks, cause=st.sampled_from([None, ExitCause.Normal_Completion, ExitCause.Unhandled_Exception])
    )
    def activate(self, task, cause):
        async def body():
            await self.kernel.sleep(0.5 if cause else -1)
            if cause is ExitCause.Unhandled_Exception:
                raise AdaError(b"boom", "ERROR")

        if task in self.unstarted and not task.terminated:
            task.activate(body)
            self.unstarted.remove(task)
            self.causes[task] = cause
            self.kernel.run(self.kernel.sleep(1))

    @rule(task=tasks)
    def abort(self, task):
        task.abort()
        self.kernel.run(self.kernel.sleep(1))
        if task not in self.unstarted:
            self.causes[task] = self.causes[task] or ExitCause.Abnormal_Completion

    @rule(task=tasks)
    def reclaim(self, task):
        task.reclaim()
        self.reclaimed.add(task)

    @rule(index=some_monitor, task=tasks)
    def attach(self, index, task):
        if index in self.watched or task in self.reclaimed:
            with pytest.raises(ProgramError):
                self.monitors[index].attach(task)
        else:
            self.monitors[index].attach(task)
            self.watched[index] = task

    @rule(index=some_monitor)
    def detach(self, index):
        self.monitors[index].detach()
        self.watched.pop(index, None)

    @rule(index=some_monitor, timeout_s=st.sampled_from([0, 2]))
    def wait(self, index, timeout_s):
        if index in self.watched:
            cause, began_ns = self.causes[self.watched[index]], self.kernel.now_ns
            assert cause_of(self.kernel.run(self.monitors[index].wait(timeout_s))) == cause
            assert self.kernel.now_ns - began_ns == (0 if cause else timeout_s * 10**9)

    @rule(index=some_monitor)
    def start_operation(self, index):
        if index in self.watched and len(self.waits) < 4:
            self.waits.append((self.group.wait(self.monitors[index], 1000), self.watched[index]))

    @rule(cancel=st.booleans())
    def finish_operations(self, cancel):
        cancelled = [operation for operation, _ in self.waits if cancel and operation.is_active]
        for operation in cancelled:
            operation.cancel()
        self.kernel.run(self.group.wait_all())
        while self.waits:
            operation, task = self.waits.pop()
            if operation in cancelled:
                with pytest.raises(OperationCancelled):
                    operation.finish()
            else:
                assert cause_of(operation.finish()) == self.causes[task]
            with pytest.raises(OperationError):
                operation.finish()
            operation.release()

    @invariant()
    def every_observer_sees_the_one_result(self):
        for index, monitor in enumerate(self.monitors):
            assert monitor.attached == (index in self.watched)
            if monitor.attached:
                assert cause_of(monitor.observe()) == self.causes[self.watched[index]]
        for task, cause in self.causes.items():
            if task in self.reclaimed:
                with pytest.raises(ProgramError):
                    observe(task)
            else:
                assert cause_of(observe(task)) == cause


DELAYS = st.sampled_from([0.0, 0.001, 0.5])
NEXT_STEPS = {Phase.Prepared: ["begin_canary"], Phase.Canary: ["promote", "cancel"]}


class Coordinators(RuleBasedStateMachine):
    host = None

    @initialize(seed=st.integers(0, 1000), faults=st.lists(strategies.faults(), min_size=3, max_size=3))
    def begin(self, seed, faults):
        images = tuple(Image(str(n), (fault,), 2, 1.0, 1.0) for n, fault in enumerate(faults))
        self.host, scenario = VirtualHost(seed), Scenario((), images)
        self.operator, self.run = Operator(self.host, scenario), Run(scenario, seed, [], self.host.journal)
        self.take(Step("snapshot"))

    def teardown(self):
        if self.host:
            self.host.kernel.close()

    def take(self, step):
        result = self.host.kernel.run(self.operator.take(step), "coordinator")
        self.run.steps.append(result)
        self.seen = result.snapshot
        return result

    @rule(image=st.sampled_from(["app", "0", "1", "2"]), choice=st.integers(0, 1))
    def go_on(self, image, choice):
        for _ in range(3):
            self.take(Step(NEXT_STEPS.get(self.seen.phase, ["start_upgrade"])[-choice], image, timeout_s=2))

    @rule(
        do=st.sampled_from([action for action in get_args(Action) if action != "shutdown"]),
        timeout_s=st.sampled_from([0.0, 0.003, 2.0]),
        token_s=st.none() | DELAYS,
        seconds=DELAYS,
    )
    def do_anything(self, do, timeout_s, token_s, seconds):
        self.take(Step(do, timeout_s=timeout_s, token_s=token_s, seconds=seconds))

    @rule(do=st.sampled_from(["begin_canary", "cancel", "promote"]))
    def a_stale_authority_changes_nothing(self, do):
        before, deaths = self.seen, self.deaths_unnoticed()
        assert self.take(Step(do, stale=True)).raised == "Stale_Authority"
        assert self.seen == before or deaths

    @rule(really=st.integers(0, 5))
    def shutdown_leaves_no_image(self, really):
        if really == 5:
            self.take(Step("shutdown"))
            assert not self.alive() and not self.seen.initialized

    def alive(self):
        return [image for image, facts in self.run.facts().items() if Fact.Exited not in facts]

    def deaths_unnoticed(self):
        return self.seen.has_active + self.seen.has_candidate - len(self.alive())

    @invariant()
    def no_image_is_leaked(self):
        assert self.deaths_unnoticed() >= 0

    @invariant()
    def operations_end_in_a_resting_phase(self):
        assert self.seen.phase in TERMINAL | {Phase.Stable, Phase.Prepared, Phase.Canary}
        assert self.seen.has_candidate or self.seen.phase not in (Phase.Prepared, Phase.Canary)

    @invariant()
    def authorities_are_never_reused(self):
        upgrades = [result.snapshot.authority.upgrade for result in self.run.steps]
        assert upgrades == sorted(upgrades) and len(self.run.facts()) <= upgrades[-1]

    @invariant()
    def compensation_follows_quiescence(self):
        for facts in self.run.facts().values():
            if Fact.Compensating in facts:
                assert Fact.Quiesced in facts[: facts.index(Fact.Compensating)]


TestMonitors = Monitors.TestCase
TestCoordinators = Coordinators.TestCase
