"""Results in words. The text view, the terminal UI and the report all say the same."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from flyology_scapy.analysis.check.gate import Totals, Verdict
from flyology_scapy.analysis.check.results import Finding, ImageTask, Place, Transaction
from flyology_scapy.analysis.check.rules import UNFINISHED, Severity
from flyology_scapy.capture.events import Task
from flyology_scapy.model.sight import ABILITIES
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Compensation
from flyology_scapy.text import counted, duration, printable, shown


def where(place: Place, names: Sequence[str]) -> str:
    return f"packet {place.packet}" + (f" of {printable(names[place.file])}" if len(names) > 1 else "")


def outcome(transaction: Transaction) -> str:
    return " or ".join(phase.name for phase in transaction.possible_phases)


def compensation(transaction: Transaction) -> str:
    possible = transaction.possible_compensations
    return (
        "any compensation"
        if len(possible) == len(Compensation)
        else " or ".join(each.name for each in possible)
    )


def title(transaction: Transaction) -> str:
    return f"upgrade {transaction.authority.upgrade}" + (" (a rollback)" if transaction.is_rollback else "")


def headline(totals: Totals, names: Sequence[str]) -> tuple[str, str, list[str]]:
    """The verdict in a word, what it is about, and its causes."""
    first, word = totals.headline, totals.verdict
    if word is None:
        return "NO VERDICT", "no upgrade begins or ends in this capture", []
    if first is None:
        warnings = totals.severities[Severity.warning]
        remark = f", with {counted(warnings, 'warning')}" if warnings else ""
        unseen = filter(None, (ABILITIES[recorder].unseen_failures for recorder in sorted(totals.recorders)))
        return word, f"nothing failed in {counted(totals.transactions, 'transaction')}{remark}", list(unseen)
    if isinstance(first, Finding):
        return word, f"{first.rule.id}, at {where(first.place, names)}", [first.message]
    if word is Verdict.Unfinished:
        return word, f"{title(first)} has no outcome yet, at {where(first.end, names)}", causes(first)
    subject = (
        f"{title(first)} ended {outcome(first)} in {first.during.name}, at {where(first.decided, names)}"
    )
    return word, subject, causes(first)


def causes(transaction: Transaction) -> list[str]:
    lines = [transaction.cause] if transaction.cause else []
    if transaction.failure_bytes and (said := shown(transaction.failure_bytes)) not in transaction.cause:
        lines.append(f'the agent reported "{said}"')
    return lines + [f"task {task_text(task)}" for task in transaction.blamed_tasks]


def task_text(entry: ImageTask) -> str:
    task = entry.task
    return f"{shown(task.name)} of image {entry.image} {task_ending(task)}{' (inferred)' * task.inferred}"


def task_ending(task: Task) -> str:
    if task.cause == ExitCause.Unhandled_Exception:
        if task.inferred:
            return "raised an exception"
        message = f': "{shown(task.message)}{"..." * task.message_truncated}"' if task.message else ""
        return f"raised {shown(task.exception_name)}{'...' * task.name_truncated}{message}"
    endings = {ExitCause.Normal_Completion: "completed", ExitCause.Abnormal_Completion: "was aborted"}
    return endings[ExitCause(task.cause)] if task.cause else "did not end"


def timings(transaction: Transaction) -> str:
    return " > ".join(
        phase.name if seconds is None else f"{phase.name} {duration(seconds)}"
        for phase, seconds in transaction.timings
    )


def totals_line(totals: Totals) -> str:
    phases = sorted(totals.phases.items(), key=lambda item: -item[1])
    outcomes = ", ".join(
        f"{count:,} {'uncertain' if phase is None else phase.name}" for phase, count in phases
    )
    if unfinished := totals.rules[UNFINISHED]:
        outcomes += f"; {unfinished:,} with no outcome"
    severities = totals.severities
    findings = ", ".join(counted(severities[severity], severity.name) for severity in reversed(Severity))
    transactions = counted(totals.transactions, "transaction") + (f" ({outcomes})" if outcomes else "")
    return (
        f"{counted(totals.packets, 'packet')}, {counted(totals.frames, 'frame')}, {transactions}; {findings}"
    )


def shell_word(path: Path) -> str:
    """The path as an argument in a command that the user may paste."""
    return printable(shlex.quote(f"./{path}" if str(path).startswith("-") else str(path)))
