"""What came of a scenario: the operator's view, the ground truth, and the records of a capture."""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.capture.events import Task
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.protocol.task_results import ExitCause, TaskResult
from flyology_scapy.protocol.wire import Compensation
from flyology_sim.hosts.journal import Client, Fact, Fired, Journal, Transition
from flyology_sim.images import Fault
from flyology_sim.peers.coordinator import Snapshot
from flyology_sim.scenarios.model import Scenario, Step


def short_name(exception: str) -> str:
    """An exception's full Ada name, as a scenario spells it."""
    return exception.rpartition(".")[2].title() or "nothing"


class StepResult(NamedTuple):
    """`exception` is its full Ada name, or empty. `position` counts the journal's entries by the snapshot."""

    step: Step
    exception: str
    message: bytes
    returned: Compensation | None
    snapshot: Snapshot
    began_ns: int
    ended_ns: int
    position: int

    @property
    def raised(self) -> str:
        return short_name(self.exception)


class Run(NamedTuple):
    scenario: Scenario
    seed: int
    steps: list[StepResult]
    journal: Journal

    def records(self) -> Iterator[Record]:
        return self.journal.records(origin_id(Recorder.Model, repr((self.scenario, self.seed)).encode()))

    @property
    def clients(self) -> list[Client]:
        return self.journal.clients

    def facts(self, position: int | None = None) -> dict[int, list[Fact]]:
        """What had happened to each image, in order, by that position in the journal or by the end."""
        images: dict[int, list[Fact]] = {}
        for _, image, _, item in self.journal.entries[:position]:
            if type(item) is Fact:
                images.setdefault(image, []).append(item)
        return images

    def accepting(self, position: int | None = None) -> list[int]:
        """The images that were accepting clients."""
        return [
            image
            for image, facts in self.facts(position).items()
            if Fact.Accepting in facts and Fact.Stopped_Accepting not in facts and Fact.Exited not in facts
        ]

    def transitions(self) -> list[Transition]:
        return [item for _, _, _, item in self.journal.entries if type(item) is Transition]

    def fired(self) -> list[tuple[int, Fault]]:
        """Each fault that happened, once, with its image."""
        fired = ((image, item.fault) for _, image, _, item in self.journal.entries if type(item) is Fired)
        return list(dict.fromkeys(fired))

    def tasks(self) -> dict[tuple[int, str], TaskResult | None]:
        """Each task by image and name. Its result is None if it never published."""
        return {
            (image, item.name.decode()): _result_of(item)
            for _, image, _, item in self.journal.entries
            if type(item) is Task
        }


def _result_of(task: Task) -> TaskResult | None:
    if not task.cause:
        return None
    truncated = bool(task.name_truncated), bool(task.message_truncated)
    return TaskResult(ExitCause(task.cause), task.exception_name, task.message, *truncated)
