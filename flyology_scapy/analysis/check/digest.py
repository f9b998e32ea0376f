"""The part of a check that a person reads: the trouble first, within bounds, however long the capture."""

from collections.abc import Iterable

from flyology_scapy.analysis.check.checking import Settled
from flyology_scapy.analysis.check.results import Finding, Result, Transaction
from flyology_scapy.analysis.check.rules import Severity


class Digest:
    """Keeps the first `limit` troubled transactions and findings of each severity; the rest fill any room."""

    def __init__(self, results: Iterable[Settled], limit: int) -> None:
        transactions: dict[bool, list[Transaction]] = {True: [], False: []}
        findings: dict[Severity, list[Finding]] = {severity: [] for severity in Severity}

        def has_room(result: Result) -> bool:
            if result.transaction and len(transactions[_needs_attention(result.transaction)]) < limit:
                return True
            return any(len(findings[finding.severity]) < limit for finding in result.findings)

        for settled in results:
            wanted = settled.like(has_room)
            for transaction in wanted.transactions():
                if len(listed := transactions[_needs_attention(transaction)]) < limit:
                    listed.append(transaction)
            for finding in wanted.findings:
                if len(kept := findings[finding.severity]) < limit:
                    kept.append(finding)
        first = transactions[True] + transactions[False]
        self.transactions = sorted(first[:limit], key=lambda each: each.start)
        self.findings = sorted((f for kept in findings.values() for f in kept), key=lambda each: each.place)


def _needs_attention(transaction: Transaction) -> bool:
    return transaction.troubled or transaction.is_unfinished
