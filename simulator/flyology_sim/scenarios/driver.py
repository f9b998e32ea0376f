"""The operator: acts out a scenario's steps with our coordinator, on any host."""

from collections.abc import Callable

from flyology_scapy.capture.events import Call, Killer, Operation, Return
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import U64_MAX, Compensation, Sender
from flyology_sim.exceptions import AdaError
from flyology_sim.hosts.interface import Host
from flyology_sim.images import Image
from flyology_sim.kernel.waiting import Token
from flyology_sim.peers.coordinator import Coordinator
from flyology_sim.peers.script import exit_of
from flyology_sim.scenarios.model import STARTS, Doing, Load, Scenario, Step
from flyology_sim.scenarios.run import Run, StepResult

OPERATIONS: dict[Doing, Operation] = {
    "start_initial": Operation.Start_Initial,
    "start_upgrade": Operation.Start_Upgrade,
    "begin_canary": Operation.Begin_Canary,
    "cancel": Operation.Cancel,
    "promote": Operation.Promote,
    "rollback": Operation.Rollback_To_Previous,
    "shutdown": Operation.Shutdown,
}


class Operator:
    """Takes steps one at a time. The scenario gives the images and the identity; its steps are not read."""

    def __init__(self, host: Host, scenario: Scenario) -> None:
        self._host, self._kernel = host, host.kernel
        self._images = scenario.images_by_name()
        self._starts = 0
        first = Authority(scenario.coordinator, scenario.first_upgrade, scenario.first_generation)
        self.coordinator = Coordinator(host, first)

    async def take(self, step: Step) -> StepResult:
        began_ns = self._kernel.now_ns
        operation = OPERATIONS.get(step.do)
        if operation is None:
            await self._stand_by(step)
        journal, coordinator = self._host.journal, self.coordinator
        operation = operation or Operation.Snapshot
        arguments = step.image.encode() if step.do in STARTS else b""
        journal.add(0, Call(*coordinator.authority, operation, arguments), Sender.Coordinator)
        name, message, returned = "", b"", None
        try:
            returned = await self._call(step)
        except AdaError as error:
            name, message = error.name, error.message
        seen = await coordinator.snapshot()
        event = Return(*seen.authority, operation, seen.phase, seen.compensation, name.encode(), message)
        journal.add(0, event, Sender.Coordinator)
        return StepResult(
            step, name, message, returned, seen, began_ns, self._kernel.now_ns, len(journal.entries)
        )

    async def _stand_by(self, step: Step) -> None:
        """The steps that are no operation of the coordinator."""
        if step.do in ("initialize", "finalize"):
            await self.coordinator.finalize()
        if step.do == "initialize":
            identity = step.coordinator or self.coordinator.authority.coordinator
            first = Authority(identity, step.upgrade or 1, step.generation or step.upgrade or 1)
            self.coordinator = Coordinator(self._host, first)
        victims = {
            "kill_active": self.coordinator.active_process,
            "kill_candidate": self.coordinator.candidate_process,
        }
        if victim := victims.get(step.do):
            victim.kill(Killer.Other)
            await exit_of(self._kernel, victim)
        await self._kernel.sleep(step.seconds)

    async def _call(self, step: Step) -> Compensation | None:
        coordinator, image = self.coordinator, self._images[step.image]
        token = None if step.token_s is None else Token(self._kernel, self._kernel.deadline(step.token_s))
        if step.upgrade or step.generation:
            coordinator.skip_to(step.upgrade or step.generation or 1, step.generation or step.upgrade or 1)
        if step.do == "rollback" and step.image != Image().name:
            coordinator.retain(image)
        self._starts += step.do in STARTS
        provision = Provision(step.signature, step.schema, step.epoch or self._starts, step.digest, step.role)
        return await operate(coordinator, step, image, provision, token)


async def operate(
    coordinator: Coordinator, step: Step, image: Image, provision: Provision, token: Token | None
) -> Compensation | None:
    """Call the step's operation, if it is one. The image and the provision are for a start."""
    authority, timeout_s = coordinator.authority, step.timeout_s
    if step.stale:
        authority = authority._replace(upgrade=authority.upgrade - 1 or U64_MAX)
    match step.do:
        case "start_initial":
            await coordinator.start_initial(image, provision, timeout_s, token)
        case "start_upgrade":
            await coordinator.start_upgrade(image, provision, timeout_s, token)
        case "begin_canary":
            await coordinator.begin_canary(authority, timeout_s, token)
        case "cancel":
            return await coordinator.cancel(authority, timeout_s)
        case "promote":
            await coordinator.promote(authority, timeout_s)
        case "rollback":
            await coordinator.rollback_to_previous(timeout_s)
        case "shutdown":
            await coordinator.shutdown(timeout_s)
    return None


async def _send_clients(host: Host, load: Load) -> None:
    for _ in range(load.limit):
        await host.kernel.sleep(load.every_s)
        host.connect(load.service_s)


async def act_out(
    scenario: Scenario, host: Host, seed: int = 0, progress: Callable[[int, int], object] | None = None
) -> Run:
    """Images that the steps leave running are left to the host's owner."""
    operator = Operator(host, scenario)
    clients = host.kernel.context("clients")
    if scenario.clients:
        clients.spawn(_send_clients(host, scenario.clients))
    results = []
    for step in scenario.steps:
        if step.do == "shutdown":
            clients.stop()
        results.append(await operator.take(step))
        if progress:
            progress(len(results), len(scenario.steps))
    clients.stop()
    return Run(scenario, seed, results, host.journal)
