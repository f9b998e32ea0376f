"""`check` for a person: the verdict and its cause, then each transaction, then each finding."""

from collections import Counter
from collections.abc import Iterator, Sequence

from click import style

from flyology_scapy.analysis.check.digest import Digest
from flyology_scapy.analysis.check.gate import Totals, Verdict
from flyology_scapy.analysis.check.results import Transaction
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation
from flyology_scapy.text import counted, shown
from flyshark.views import wording

LISTED = 100
SEVERITY_COLOURS = {Severity.error: "magenta", Severity.failure: "red", Severity.warning: "yellow"}


def verdict(totals: Totals, names: Sequence[str]) -> Iterator[str]:
    word, subject, causes = wording.headline(totals, names)
    colour = {Verdict.Ok: "green", Verdict.Unfinished: "yellow", None: "yellow"}.get(totals.verdict, "red")
    yield f"{style(word, fg=colour, bold=True)}: {subject}"
    yield from (f"  {cause}" for cause in causes)


def lines(digest: Digest, totals: Totals, names: Sequence[str]) -> Iterator[str]:
    yield from verdict(totals, names)
    if digest.transactions:
        yield style("\nTransactions (coordinator/upgrade/candidate)", bold=True)
        for transaction in digest.transactions:
            yield from _transaction(transaction, names, is_headline=transaction == totals.headline)
        if unlisted := totals.transactions - len(digest.transactions):
            yield f"  and {unlisted:,} more; --json lists all, and --upgrade N picks one"
    if digest.findings:
        yield style("\nFindings", bold=True)
        yield from _findings(digest, totals, names)
    yield f"\n{wording.totals_line(totals)}"


def _transaction(transaction: Transaction, names: Sequence[str], is_headline: bool) -> Iterator[str]:
    colour = "red" if transaction.troubled else "green" if transaction.phase is Phase.Completed else "yellow"
    facts = [str(transaction.authority), style(wording.outcome(transaction), fg=colour)]
    if transaction.is_rollback:
        facts.append("(a rollback)")
    if transaction.possible_compensations != (Compensation.Not_Required,):
        facts.append(wording.compensation(transaction))
    facts += [shown(transaction.executable), f"from {wording.where(transaction.start, names)}"]
    yield "  " + "  ".join(filter(None, facts))
    details = [] if is_headline else wording.causes(transaction)
    if timings := wording.timings(transaction):
        details.append(style(timings, dim=True))
    ended = [each for each in transaction.tasks if each.task.cause and each not in transaction.blamed_tasks]
    details += (f"task {wording.task_text(each)}" for each in ended)
    yield from (f"      {detail}" for detail in details)


def _findings(digest: Digest, totals: Totals, names: Sequence[str]) -> Iterator[str]:
    for place, rule, upgrade, message in digest.findings:
        severity = style(rule.severity.name, fg=SEVERITY_COLOURS[rule.severity])
        about = "" if upgrade is None else f", upgrade {upgrade}"
        yield f"  {severity} {rule.id} at {wording.where(place, names)}{about}"
        yield f"      {message}"
    unlisted = totals.rules - Counter(finding.rule for finding in digest.findings)
    for rule, count in unlisted.most_common():
        yield f"  and {counted(count, 'more finding')} of {rule.id}"
