"""What a check gives: transactions and findings."""

from typing import NamedTuple

from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.capture.events import Task
from flyology_scapy.model.silence import SECOND_NS, has_clock
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import failure_text
from flyology_scapy.protocol.policy import TERMINAL, Phase
from flyology_scapy.protocol.wire import Compensation
from flyology_scapy.text import wire_text


class Place(NamedTuple):
    """A record. Places compare by `order`, the record's index in the stream that was checked."""

    order: int
    time_ns: int
    file: int
    packet: int

    def seconds_since(self, earlier: "Place") -> float | None:
        """None where the capture has no clock, or one that counts whole seconds."""
        if has_clock(earlier.time_ns, self.time_ns):
            return (self.time_ns - earlier.time_ns) / SECOND_NS
        return None


class Finding(NamedTuple):
    place: Place
    rule: Rule
    upgrade: int | None
    message: str

    @property
    def severity(self) -> Severity:
        return self.rule.severity


class ImageTask(NamedTuple):
    """The last that was seen of a task. `image` is its image's generation."""

    image: int
    task: Task


class Transaction(NamedTuple):
    """One attempt at an upgrade, and how it ended."""

    start: Place
    authority: Authority
    possible_phases: tuple[Phase, ...]
    compensation: Compensation  # of the possible ones, that which most needs attention
    failure_bytes: bytes | None  # the payload of the Failure_Message that bears on the outcome
    cause: str  # why it ended so, and why the phase is in doubt if it is
    troubled: bool  # it failed, or may have
    is_rollback: bool
    during: Phase  # the phase in which the outcome was decided
    decided: Place
    end: Place  # the last record before the coordinator's next transaction
    timeline: tuple[tuple[Phase, Place], ...]  # where each phase began
    executable: bytes
    channel: int
    previous: Authority | None  # the image that was active when it began
    previous_channel: int | None
    tasks: tuple[ImageTask, ...]
    blamed_tasks: tuple[ImageTask, ...]  # those whose end, or failure to end, led to the trouble
    has_failed: bool  # on every reading of the capture
    is_unfinished: bool  # the capture may end before it has an outcome
    possible_compensations: tuple[Compensation, ...]

    @property
    def phase(self) -> Phase | None:
        """None where more than one phase fits the capture."""
        return self.possible_phases[0] if len(self.possible_phases) == 1 else None

    @property
    def failure(self) -> str | None:
        return None if self.failure_bytes is None else wire_text(failure_text(self.failure_bytes))

    @property
    def timings(self) -> list[tuple[Phase, float | None]]:
        """Seconds spent in each phase that was left, or in which the outcome was decided."""
        ends = [place for _, place in self.timeline[1:]] + [self.decided]
        spans = zip(self.timeline, ends, strict=False)  # the timeline may be empty
        return [
            (phase, end.seconds_since(began))
            for (phase, began), end in spans
            if end > began and phase not in TERMINAL
        ]


class Result(NamedTuple):
    """What one episode gives."""

    transaction: Transaction | None
    findings: tuple[Finding, ...]
