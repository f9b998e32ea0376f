"""Check captures: how each upgrade ended, and which rules were broken."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flyology_scapy.analysis.check.bulk import BulkChecker
from flyology_scapy.analysis.check.checker import Checker
from flyology_scapy.analysis.check.repeats import Repeats
from flyology_scapy.analysis.check.results import Finding, Transaction
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.batch import Batch
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.policy import Phase

# How a capture's batches are taken from it: a caller may show progress, or keep them.
Reading = Callable[[Capture], Iterable[Batch]]

_BY_START, _BY_PLACE = attrgetter("start"), attrgetter("place")


class Settled(NamedTuple):
    """Results that nothing later in the capture can change."""

    judged: list[Transaction]
    repeats: list[Repeats]  # untroubled, and never the subject of a finding
    findings: list[Finding]

    def transactions(self) -> list[Transaction]:
        return sorted(chain(self.judged, *self.repeats), key=_BY_START)


class Totals:
    def __init__(self) -> None:
        self.packets = self.records = self.frames = self.troubled = 0
        self.phases: Counter[Phase | None] = Counter()  # None counts the uncertain
        self.severities: Counter[Severity] = Counter()

    @property
    def transactions(self) -> int:
        return self.phases.total()

    def fails(self, level: Severity = Severity.failure) -> bool:
        return any(severity >= level for severity in self.severities)

    def add(self, settled: Settled) -> None:
        self.phases.update(transaction.phase for transaction in settled.judged)
        self.troubled += sum(transaction.troubled for transaction in settled.judged)
        for repeats in settled.repeats:
            self.phases[repeats.model.transaction.phase] += len(repeats)
        self.severities.update(finding.rule.severity for finding in settled.findings)


class Checking:
    """A check under way, in constant memory: iterate it once, for results as they are settled.

    Damage to an input does not stop the check of what could be read; it is left in `damage`.
    """

    def __init__(self, capture: Capture, upgrade: int | None = None, reading: Reading = iter) -> None:
        self._capture, self._reading, self.upgrade = capture, reading, upgrade
        self.names = capture.names
        self.totals = Totals()
        self.damage: DamagedCapture | None = None

    def __iter__(self) -> Iterator[Settled]:
        bulk = BulkChecker(Checker())
        try:
            for batch in self._reading(self._capture):
                self.totals.records += len(batch)
                self.totals.frames += len(batch) - int(np.count_nonzero(batch.is_event))
                bulk.feed(batch)
                yield self._take(bulk)
        except DamagedCapture as damage:
            self.damage = damage
        self.totals.packets = self._capture.packets
        bulk.finish()
        yield self._take(bulk)

    @property
    def has_verdict(self) -> bool:
        """After iterating: enough was read to say anything."""
        if self.upgrade is not None and not self.totals.transactions:
            return False
        return bool(self.totals.frames if self.damage else self.totals.records)

    def require_whole(self) -> None:
        """After iterating, raise FlysharkError unless the results cover a whole input with traffic in it."""
        if self.damage:
            raise self.damage
        if not self.totals.records:
            raise no_traffic(self.names, self.totals.packets)
        if self.upgrade is not None and not self.totals.transactions:
            raise FlysharkError(f"{', '.join(self.names)}: no transaction has upgrade id {self.upgrade}")

    def _take(self, bulk: BulkChecker) -> Settled:
        results = bulk.checker.results
        settled = Settled(results.transactions, bulk.repeats, sorted(results.findings, key=_BY_PLACE))
        results.transactions, results.findings, bulk.repeats = [], [], []
        if (upgrade := self.upgrade) is not None:
            repeated = (repeats.of_upgrade(upgrade) for repeats in settled.repeats)
            judged = [t for t in chain(settled.judged, *repeated) if t.authority.upgrade == upgrade]
            settled = Settled(
                judged, [], [finding for finding in settled.findings if finding.upgrade == upgrade]
            )
        self.totals.add(settled)
        return settled


class Report(NamedTuple):
    transactions: list[Transaction]
    findings: list[Finding]
    totals: Totals
    names: list[str]  # of the inputs, by a place's `file`
    damage: DamagedCapture | None = None

    @property
    def ok(self) -> bool:
        """What `flyshark check` exits with 0 for."""
        return self.damage is None and not self.totals.fails()


def collect(checking: Checking) -> Report:
    """Every result at once, in the order of the capture."""
    transactions: list[Transaction] = []
    findings: list[Finding] = []
    for settled in checking:
        transactions += settled.transactions()
        findings += settled.findings
    transactions.sort(key=_BY_START)
    findings.sort(key=_BY_PLACE)
    return Report(transactions, findings, checking.totals, checking.names, checking.damage)


def check(*paths: StrPath, upgrade: int | None = None) -> Report:
    """Check captures or strace logs, merged by time.

    Raises FlysharkError if there is nothing to judge. A file that is cut short is judged up to the cut, and
    its report has `damage`.
    """
    checking = Checking(Capture(*paths), upgrade)
    report = collect(checking)
    if not checking.has_verdict:
        checking.require_whole()
    return report


def check_records(records: Iterable[Record]) -> Report:
    """Check a recorder's own records, such as a simulated run's, one by one."""
    records = [record if record.number else record._replace(number=n) for n, record in enumerate(records, 1)]
    checker, totals = Checker(), Totals()
    checker.feed_all(records, count())
    checker.finish()
    settled = Settled(checker.results.transactions, [], sorted(checker.results.findings, key=_BY_PLACE))
    totals.add(settled)
    totals.packets = totals.records = len(records)
    totals.frames = sum(not record.is_event for record in records)
    return Report(settled.transactions(), settled.findings, totals, ["-"])


def no_traffic(names: list[str], packets: int) -> FlysharkError:
    inputs = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
    return FlysharkError(
        f"{inputs}: no Flyology traffic in {packets:,} packets. Flyology talks over socketpairs, which "
        "tcpdump cannot see: record it with 'flyshark trace' or 'flyshark tap'"
    )
