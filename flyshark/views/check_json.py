"""`check --json`: one object, written in constant memory."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TextIO

from flyology_scapy.analysis.check.checking import Settled
from flyology_scapy.analysis.check.gate import Totals, verdict_on
from flyology_scapy.analysis.check.results import Finding, Transaction
from flyology_scapy.capture.events import Task
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Compensation
from flyology_scapy.text import wire_text

_IN_MEMORY_BYTES = 16 << 20


def write(
    results: Iterable[Settled], totals: Totals, names: Sequence[str], details: bool, out: TextIO
) -> None:
    """The totals come first in the object and last in time, so the lists wait in temporary files."""
    with _spool() as transactions, _spool() as findings:
        for settled in results:
            _append(transactions, [_transaction(each, details) for each in settled.transactions()])
            _append(findings, [_finding(each, names) for each in settled.findings])
        out.write("{" + _members(packets=totals.packets, frames=totals.frames, verdict=totals.verdict))
        for key, spool in (("transactions", transactions), ("findings", findings)):
            out.write(f',\n "{key}": [')
            spool.seek(0)
            copyfileobj(spool, out)
            out.write("]")
        out.write("}\n")


def _spool() -> "SpooledTemporaryFile[str]":
    return SpooledTemporaryFile(_IN_MEMORY_BYTES, "w+", encoding="ascii")


def _append(spool: IO[str], items: list[str]) -> None:
    if items:
        spool.write((",\n  " if spool.tell() else "\n  ") + ",\n  ".join(items))


def _members(**values: Any) -> str:
    return json.dumps(values)[1:-1]


@lru_cache(maxsize=256)
def _outcome(
    phases: tuple[Phase, ...], compensation: Compensation, failure: str | None, data: bytes | None
) -> str:
    return _members(
        phase=phases[0].name if len(phases) == 1 else None,
        possible_phases=[phase.name for phase in phases],
        compensation=compensation.name,
        failure=failure,
        failure_hex=None if data is None else data.hex(),
    )


@lru_cache(maxsize=256)
def _task(task: Task) -> tuple[str, str]:
    has_raised = task.cause == ExitCause.Unhandled_Exception
    return _members(name=wire_text(task.name)), _members(
        status=task.status.name,
        cause=ExitCause(task.cause).name if task.cause else None,
        exception_name=wire_text(task.exception_name) if has_raised else None,
        message=wire_text(task.message) if has_raised else None,
        inferred=bool(task.inferred),
    )


def _transaction(each: Transaction, details: bool) -> str:
    coordinator, upgrade, candidate = each.authority
    outcome = _outcome(each.possible_phases, each.compensation, each.failure, each.failure_bytes)
    tasks = ", ".join(
        [f'{{{_task(task)[0]}, "image": "{image}", {_task(task)[1]}}}' for image, task in each.tasks]
    )
    ids = f'"coordinator": "{coordinator}", "upgrade": "{upgrade}", "candidate": "{candidate}"'
    return f'{{{ids}, {outcome}, "tasks": [{tasks}]{", " + _details(each) if details else ""}}}'


def _details(each: Transaction) -> str:
    return _members(
        cause=each.cause or None,
        during=each.during.name,
        packet=each.decided.packet,
        verdict=verdict_on(each),
        possible_compensations=[compensation.name for compensation in each.possible_compensations],
        rollback=each.is_rollback,
        blamed_tasks=[wire_text(task.name) for _, task in each.blamed_tasks],
        timings=[{"phase": phase.name, "seconds": seconds} for phase, seconds in each.timings],
    )


def _finding(finding: Finding, names: Sequence[str]) -> str:
    place, rule, upgrade, message = finding
    return json.dumps(
        {
            "severity": rule.severity.name,
            "rule": rule.id,
            "file": names[place.file],
            "packet": place.packet,
            "upgrade": None if upgrade is None else str(upgrade),
            "message": message,
        }
    )
