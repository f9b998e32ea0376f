"""The part of a check that a person reads: the trouble first, within bounds, however long the capture."""

from collections import Counter
from collections.abc import Iterable

from flyology_scapy.analysis.check.checking import Settled
from flyology_scapy.analysis.check.results import Finding, Transaction
from flyology_scapy.analysis.check.rules import Rule, Severity


class Digest:
    """Keeps the first `limit` troubled transactions and findings of each severity; the rest fill any room."""

    def __init__(self, results: Iterable[Settled], limit: int) -> None:
        self.rule_counts: Counter[Rule] = Counter()
        troubled: list[Transaction] = []
        others: list[Transaction] = []
        findings: dict[Severity, list[Finding]] = {severity: [] for severity in Severity}
        for settled in results:
            troubled += [each for each in settled.judged if each.troubled][: limit - len(troubled)]
            if len(others) < limit:
                others += [each for each in settled.transactions() if not each.troubled][
                    : limit - len(others)
                ]
            self.rule_counts.update(finding.rule for finding in settled.findings)
            for finding in settled.findings:
                if len(kept := findings[finding.severity]) < limit:
                    kept.append(finding)
        self.transactions = sorted(troubled + others[: limit - len(troubled)], key=lambda each: each.start)
        self.findings = sorted((f for kept in findings.values() for f in kept), key=lambda each: each.place)

    @property
    def headline(self) -> Transaction | Finding | None:
        """What went wrong first, which is the likeliest cause of all that followed. None if nothing did."""
        transaction = next((each for each in self.transactions if each.troubled), None)
        finding = next((each for each in self.findings if each.severity >= Severity.failure), None)
        if transaction and not (finding and finding.place < transaction.start):
            return transaction
        return finding
