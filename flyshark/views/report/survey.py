"""What a report tells of, however long the capture: each kind of trouble before more of the same."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter

from flyology_scapy.analysis.check.checking import Checking, Settled
from flyology_scapy.analysis.check.digest import Digest
from flyology_scapy.analysis.check.results import Finding, Transaction
from flyology_scapy.analysis.check.rules import Rule
from flyology_scapy.protocol.policy import Phase

LISTED = 100  # transactions
FINDINGS_LISTED = 30  # of each severity, besides the first of each rule
KINDS = 50

Kind = tuple[tuple[Phase, ...], Phase, str]
_NUMBER = re.compile(r"\d[\d.]*( m?s\b)?")
_BY_START = attrgetter("start")


class Survey:
    """Runs the check. `transactions` are in order of interest, and `findings` in the capture's."""

    def __init__(self, checking: Checking) -> None:
        self.totals, self.names = checking.totals, checking.names
        self.kinds: Counter[Kind] = Counter()  # troubled transactions that ended alike
        self.examples: dict[Kind, Transaction] = {}
        self.first_findings: dict[Rule, Finding] = {}
        self._remarked: list[Transaction] = []  # untroubled, but the subject of a finding
        digest = Digest(self._noting(checking), LISTED)
        self.damage = checking.damage

        ranks = (
            self.examples.values(),
            (each for each in digest.transactions if each.troubled),
            self._remarked,
            digest.transactions,
        )
        ranked = dict.fromkeys(each for rank in ranks for each in sorted(rank, key=_BY_START))
        self.transactions = sorted(ranked, key=self._is_headline, reverse=True)[:LISTED]

        seen: Counter[int] = Counter()
        findings = dict.fromkeys(self.first_findings.values())
        for finding in digest.findings:
            seen[finding.severity] += 1
            if seen[finding.severity] <= FINDINGS_LISTED:
                findings[finding] = None
        self.findings = sorted(findings, key=attrgetter("place"))

    def _is_headline(self, each: Transaction) -> bool:
        first = self.totals.headline
        if isinstance(first, Finding):
            return first.upgrade == each.authority.upgrade and each.start <= first.place <= each.end
        return each == first

    def _noting(self, results: Iterable[Settled]) -> Iterator[Settled]:
        for settled in results:
            remarked = settled.like(lambda result: bool(result.findings))
            upgrades = {finding.upgrade for finding in remarked.findings}
            for finding in remarked.findings:
                self.first_findings.setdefault(finding.rule, finding)
            for each in remarked.transactions():
                if each.troubled:
                    kind = (each.possible_phases, each.during, _NUMBER.sub("", each.cause))
                    if kind in self.examples or len(self.examples) < KINDS:
                        self.kinds[kind] += 1
                        self.examples.setdefault(kind, each)
                elif each.authority.upgrade in upgrades and len(self._remarked) < LISTED:
                    self._remarked.append(each)
            yield settled
