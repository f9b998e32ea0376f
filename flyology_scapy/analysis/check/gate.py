"""The verdict on a whole capture, from the counts of its results."""

from collections import Counter
from enum import StrEnum

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.results import Finding, Result, Transaction
from flyology_scapy.analysis.check.rules import Rule, Severity
from flyology_scapy.capture.records import Recorder, recorder_of
from flyology_scapy.protocol.policy import Phase


class Verdict(StrEnum):
    Ok = "OK"
    Unfinished = "UNFINISHED"
    May_Have_Failed = "MAY HAVE FAILED"
    Failed = "FAILED"
    Violation = "VIOLATION"


def verdict_on(result: Transaction | Finding) -> Verdict:
    if isinstance(result, Transaction):
        if result.troubled:
            return Verdict.Failed if result.has_failed else Verdict.May_Have_Failed
        return Verdict.Unfinished if result.is_unfinished else Verdict.Ok
    if result.rule in rules.DOUBTS:
        return Verdict.May_Have_Failed
    return {Severity.error: Verdict.Violation, Severity.failure: Verdict.Failed}.get(
        result.severity, Verdict.Ok
    )


_GRAVITY = {
    Verdict.Ok: 0,
    Verdict.Unfinished: 1,
    Verdict.May_Have_Failed: 2,
    Verdict.Failed: 3,
    Verdict.Violation: 3,
}


def gravity_of(subject: Transaction | Finding | None) -> int:
    return _GRAVITY[verdict_on(subject)] if subject else 0


def subject_of(result: Result) -> Transaction | Finding | None:
    """What a verdict on this episode alone would be about. A failed upgrade outranks an error inside it."""
    findings = sorted(result.findings, key=lambda finding: finding.place)
    return graver(None, *filter(None, (result.transaction, *findings)))


def graver(
    first: Transaction | Finding | None, *later: Transaction | Finding
) -> Transaction | Finding | None:
    """The gravest, and of those the earliest, which is the likeliest cause of all that followed."""
    suspects = [each for each in (first, *later) if each and verdict_on(each) is not Verdict.Ok]
    return min(suspects, key=lambda each: (-gravity_of(each), each[0]), default=None)


class Totals:
    """`headline` is what the verdict is about, and None if the verdict is OK."""

    def __init__(self) -> None:
        self.packets = self.records = self.frames = self.troubled = 0
        self.phases: Counter[Phase | None] = Counter()  # None counts the uncertain
        self.rules: Counter[Rule] = Counter()
        self.recorders: set[Recorder] = set()
        self.headline: Transaction | Finding | None = None

    @property
    def transactions(self) -> int:
        return self.phases.total()

    @property
    def severities(self) -> Counter[Severity]:
        counts: Counter[Severity] = Counter()
        for rule, count in self.rules.items():
            counts[rule.severity] += count
        return counts

    @property
    def verdict(self) -> Verdict | None:
        """None with nothing to judge."""
        return verdict_on(self.headline) if self.headline else Verdict.Ok if self.transactions else None

    def fails(self, level: Severity = Severity.failure, allow_unfinished: bool = False) -> bool:
        """An upgrade with no outcome may yet fail, so it counts as a failure does."""
        if self.rules[rules.UNFINISHED] and not allow_unfinished and level <= Severity.failure:
            return True
        return any(rule.severity >= level and rule is not rules.UNFINISHED for rule in +self.rules)

    def add(self, result: Result, count: int = 1) -> None:
        if transaction := result.transaction:
            self.phases[transaction.phase] += count
            self.troubled += transaction.troubled * count
            self.recorders.add(recorder_of(transaction.channel))
        for finding in result.findings:
            self.rules[finding.rule] += count
