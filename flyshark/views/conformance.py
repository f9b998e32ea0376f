"""A conformance run as text, JSON and JUnit."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

import click

from flyology_scapy.text import counted, printable, wire_text
from flyology_sim.conform.oracle import reply_name, summary
from flyology_sim.conform.suite import STATUSES, Conformance, Result
from flyshark.views.real_run import last_lines

JSON_VERSION = 1
MOST_GROUPS = 12
MOST_NAMED = 4
_LABELS = {"failed": ("FAIL", "red"), "known": ("known", "yellow"), "note": ("note", "cyan")}


def _judgement(result: Result) -> str | None:
    return result.examined.verdict.judgement.value if result.examined else None


def _headline(result: Result) -> str:
    return printable(f"{_judgement(result)}: {result.message}" if result.examined else result.message)


def _observed(result: Result) -> str:
    assert result.examined
    verdict, reaction = result.examined.verdict, result.examined.reaction
    return summary([reply_name(reply) for reply in reaction.replies[verdict.matched :]], reaction.exit)


def _details(result: Result, captures: Mapping[str, str]) -> Iterator[str]:
    assert result.examined
    if expected := result.examined.verdict.expected:
        yield f"expected  {expected}"
        yield f"got       {_observed(result)}"
    for line in last_lines(result.examined.reaction.stderr):
        yield f"printed   {line}"
    if path := captures.get(result.case.id):
        yield f"capture   {printable(path)}"


def _groups(results: list[Result], verbose: bool) -> list[list[Result]]:
    """One fault fails many cases. Those whose messages differ only in kinds and numbers go together."""
    groups: dict[object, list[Result]] = {}
    for result in results:
        stimulus = result.case.id.partition("/")[2]
        shape = re.sub(r'".*"|\d+|\b[A-Z][a-z]\w+', "", result.message)
        key = _judgement(result), shape, stimulus.startswith("bad_") and stimulus
        groups.setdefault(result.case.id if verbose else key, []).append(result)
    return list(groups.values())


def text_lines(report: Conformance, captures: Mapping[str, str], verbose: bool = False) -> Iterator[str]:
    for status, (label, colour) in _LABELS.items():
        groups = _groups([result for result in report.results if result.status == status], verbose)
        for first, *others in groups if verbose else groups[:MOST_GROUPS]:
            yield f"{click.style(label, fg=colour, bold=True)} {first.case.id}: {_headline(first)}"
            if status == "failed":
                yield from (f"     {line}" for line in _details(first, captures))
            if others:
                rest = f" and {len(others) - MOST_NAMED} more" * (len(others) > MOST_NAMED)
                yield f"     also      {', '.join(other.case.id for other in others[:MOST_NAMED])}{rest}"
        if not verbose and (hidden := sum(map(len, groups[MOST_GROUPS:]))):
            yield f"{label}: {counted(hidden, 'more case')}; -v shows all"
    for why, count in Counter(r.message for r in report.results if r.status == "skipped").items():
        yield click.style(printable(f"skipped {counted(count, 'case')}: {why}"), fg="yellow")
    yield from (f"now passes, though listed as known: {case_id}" for case_id in report.fixed)
    if any(_judgement(result) == "hang" for result in report.failures):
        yield "If the application is only slow, give it longer with --timeout."
    totals = report.totals
    parts = ", ".join(f"{totals[status]} {name}" for status, name in STATUSES.items() if totals[status])
    line = f"{counted(len(report.results), 'case')} in {report.seconds:.1f} s: {parts}"
    yield click.style(line, fg="red" if report.failures else "green", bold=True)


def _case_object(result: Result, captures: Mapping[str, str]) -> dict[str, Any]:
    failed = result.examined if result.examined and result.examined.verdict.failed else None
    return {
        "id": result.case.id,
        "status": result.status,
        "judgement": _judgement(result),
        "message": result.message,
        "expected": failed.verdict.expected if failed else None,
        "got": _observed(result) if failed else None,
        "output": wire_text(failed.reaction.stderr[-2000:]) if failed else None,
        "capture": captures.get(result.case.id),
        "seconds": round(result.seconds, 3),
    }


def as_json(report: Conformance, captures: Mapping[str, str]) -> str:
    *numbers, digest, role = report.provision
    provision = dict(
        zip(report.provision._fields, [*map(str, numbers), digest.hex(), role.name], strict=True)
    )
    return json.dumps(
        {
            "version": JSON_VERSION,
            "provision": provision,
            "timeout": round(report.patience_s, 3),
            "seconds": round(report.seconds, 3),
            "totals": {status: report.totals[status] for status in STATUSES},
            "fixed": report.fixed,
            "cases": [_case_object(result, captures) for result in report.results],
        }
    )


def as_junit(report: Conformance, captures: Mapping[str, str]) -> bytes:
    """A known failure is a skip there, as pytest writes an expected failure."""
    totals, root = report.totals, ElementTree.Element("testsuites")
    counts = {"tests": len(report.results), "failures": totals["failed"], "errors": 0}
    counts["skipped"] = totals["skipped"] + totals["known"]
    attributes = {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(
        root, "testsuite", attributes, name="flyshark conform", time=f"{report.seconds:.3f}"
    )
    for result in report.results:
        state = result.case.id.partition("/")[0]
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"conform.{state}", name=result.case.id, time=f"{result.seconds:.3f}"
        )
        if result.status == "failed":
            failure = ElementTree.SubElement(
                case, "failure", message=_headline(result), type=_judgement(result) or ""
            )
            failure.text = "\n".join(_details(result, captures))
        elif result.status == "note":
            ElementTree.SubElement(case, "system-out").text = _headline(result)
        elif result.status != "passed":
            reason = "known failure: " * (result.status == "known") + _headline(result)
            ElementTree.SubElement(case, "skipped", message=reason)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"
