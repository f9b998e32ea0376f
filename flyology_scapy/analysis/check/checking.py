"""Check captures: how each upgrade ended, and which rules were broken."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from flyology_scapy.analysis.check.bulk import BulkChecker
from flyology_scapy.analysis.check.checker import Checker, Closed
from flyology_scapy.analysis.check.gate import Totals, Verdict, graver, gravity_of, subject_of
from flyology_scapy.analysis.check.repeats import Repeats
from flyology_scapy.analysis.check.results import Finding, Result, Transaction
from flyology_scapy.capture.batch import Batch
from flyology_scapy.capture.records import Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.text import counted

# How a capture's batches are taken from it: a caller may show progress, or keep them.
Reading = Callable[[Capture], Iterable[Batch]]

_BY_START, _BY_PLACE = attrgetter("start"), attrgetter("place")


class Settled:
    """Results that nothing later in the capture can change."""

    def __init__(self, judged: list[Result], repeats: Sequence[Repeats] = ()) -> None:
        self._judged, self._repeats = judged, repeats

    @cached_property
    def results(self) -> list[Result]:
        return list(chain(self._judged, *(each.results() for each in self._repeats)))

    def transactions(self) -> list[Transaction]:
        return sorted(filter(None, (each.transaction for each in self.results)), key=_BY_START)

    @cached_property
    def findings(self) -> list[Finding]:
        results = (
            self.results if "results" in vars(self) else self.like(lambda each: bool(each.findings)).results
        )
        return sorted((finding for each in results for finding in each.findings), key=_BY_PLACE)

    def like(self, is_wanted: Callable[[Result], bool]) -> "Settled":
        """Some of them, without building the rest. `is_wanted` sees one example of those that repeat."""
        repeats = [each for each in self._repeats if is_wanted(each.pattern.example)]
        return Settled(list(filter(is_wanted, self._judged)), repeats)

    def of_upgrade(self, upgrade: int) -> "Settled":
        results = Settled(self._judged, [each.of_upgrade(upgrade) for each in self._repeats]).results
        return Settled(
            [
                Result(
                    each if each and each.authority.upgrade == upgrade else None,
                    tuple(f for f in findings if f.upgrade == upgrade),
                )
                for each, findings in results
            ]
        )

    def count_in(self, totals: Totals) -> None:
        for result in self._judged:
            totals.add(result)
        for repeats in self._repeats:
            totals.add(repeats.pattern.example, len(repeats))
        totals.headline = graver(totals.headline, *filter(None, map(subject_of, self._judged)))
        gravest = max((each.pattern.gravity for each in self._repeats), default=0)
        if gravest > gravity_of(totals.headline) or (gravest and self._began_before(totals.headline)):
            rivals = (each.earliest() for each in self._repeats if each.pattern.gravity == gravest)
            for order, earliest in sorted(rivals, key=itemgetter(0)):
                if gravest > gravity_of(first := totals.headline) or (first and order < first[0].order):
                    totals.headline = graver(first, *filter(None, map(subject_of, earliest.results())))

    def _began_before(self, subject: Transaction | Finding | None) -> bool:
        return bool(subject and min(each.first_order for each in self._repeats) < subject[0].order)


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
        return self.totals.verdict is not None and bool(self.totals.frames or not self.damage)

    def require_whole(self) -> None:
        """After iterating, raise FlysharkError unless the results cover a whole input with traffic in it."""
        if self.damage:
            raise self.damage
        if not self.totals.records:
            raise no_traffic(self.names, self.totals.packets)
        if self.upgrade is not None and not self.totals.transactions:
            raise FlysharkError(f"{', '.join(self.names)}: no transaction has upgrade id {self.upgrade}")

    def require_judged(self) -> None:
        """After iterating, raise FlysharkError if a verdict of OK would be about nothing."""
        self.require_whole()
        if self.totals.verdict is None:
            raise FlysharkError(
                f"{_listed(self.names)}: nothing to judge: no upgrade begins or ends in its "
                f"{counted(self.totals.records, 'record')}; record from before the upgrade starts"
            )

    def _take(self, bulk: BulkChecker) -> Settled:
        settled = Settled(bulk.checker.results, bulk.repeats)
        bulk.checker.results, bulk.repeats = [], []
        if self.upgrade is not None:
            settled = settled.of_upgrade(self.upgrade)
        settled.count_in(self.totals)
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
        return self.damage is None and self.verdict is not None and not self.totals.fails()

    @property
    def verdict(self) -> Verdict | None:
        return self.totals.verdict


def collect(checking: Checking, results: Iterable[Settled] | None = None) -> Report:
    """Every result at once, in the order of the capture. Give `results` if it has been iterated."""
    transactions: list[Transaction] = []
    findings: list[Finding] = []
    for settled in checking if results is None else results:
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
        checking.require_judged()
    return report


def check_records(records: Iterable[Record], closed: Closed | None = None) -> Report:
    """Check a recorder's own records, such as a simulated run's, one by one."""
    records = [record if record.number else record._replace(number=n) for n, record in enumerate(records, 1)]
    checker, totals = Checker(closed), Totals()
    checker.feed_all(records, count())
    checker.finish()
    (settled := Settled(checker.results)).count_in(totals)
    totals.packets = totals.records = len(records)
    totals.frames = sum(not record.is_event for record in records)
    return Report(settled.transactions(), settled.findings, totals, ["-"])


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def no_traffic(names: list[str], packets: int) -> FlysharkError:
    return FlysharkError(
        f"{_listed(names)}: no Flyology traffic in {packets:,} packets. Flyology talks over socketpairs, "
        "which tcpdump cannot see: record it with 'flyshark trace' or 'flyshark tap'"
    )
