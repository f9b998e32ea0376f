"""A capture as a regression test: its outcomes and rule ids, with no times, pids or wording."""

import json
from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest

import msgspec

from flyology_scapy.analysis.check.checking import Report
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, has_content, read_bytes, replacing

MAXIMUM_FILE_BYTES = 256 << 20  # `check --json` prints less for ten million frames


class Outcome(msgspec.Struct, frozen=True):
    possible_phases: list[str]
    compensation: str
    upgrade: str | int = "?"  # a label: ids may differ from one recording to the next

    def __str__(self) -> str:
        return f"{' or '.join(sorted(self.possible_phases))}, compensation {self.compensation}"


def _label(wanted: Outcome, got: Outcome) -> str:
    if str(wanted.upgrade) in ("?", str(got.upgrade)):
        return f"upgrade {got.upgrade}"
    return f"upgrade {got.upgrade}, in the place of the file's upgrade {wanted.upgrade}"


class BrokenRule(msgspec.Struct, frozen=True):
    rule: str


class Expectation(msgspec.Struct, frozen=True):
    """A subset of what `check --json` prints, so that output serves as well."""

    transactions: list[Outcome]
    findings: list[BrokenRule]

    @classmethod
    def of(cls, report: Report) -> "Expectation":
        outcomes = [
            Outcome(
                [phase.name for phase in t.possible_phases], t.compensation.name, str(t.authority.upgrade)
            )
            for t in report.transactions
        ]
        return cls(outcomes, [BrokenRule(finding.rule.id) for finding in report.findings])

    @classmethod
    def load(cls, path: StrPath) -> "Expectation":
        data = read_bytes(
            path, MAXIMUM_FILE_BYTES, "an expected result", "does not exist; add --update to write it"
        )
        try:
            return msgspec.convert(json.loads(data), cls)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise FlysharkError(f"{path}: is not an expected result: {error}") from error

    def save(self, path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
        """Replaces only another expected result: a capture's name is a slip of the tab key away."""
        with replacing(path, inputs) as file:
            if has_content(path):
                try:
                    self.load(path)
                except FlysharkError as error:
                    raise FlysharkError(f"{error}; remove it, or choose another name") from error
            file.write(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    def differences(self, report: Report) -> list[str]:
        """One line for each way in which the report departs from this; none if it matches."""
        found = Expectation.of(report)
        lines = [
            f"{_label(wanted or got, got or wanted)}: "
            f"expected {wanted or 'no transaction'}; got {got or 'none'}"
            for wanted, got in zip_longest(self.transactions, found.transactions)
            if str(wanted) != str(got)
        ]
        wanted_rules, got_rules = (Counter(f.rule for f in each.findings) for each in (self, found))
        return lines + [
            f"rule {rule}: expected {wanted_rules[rule]}, got {got_rules[rule]}"
            for rule in sorted(wanted_rules | got_rules)
            if wanted_rules[rule] != got_rules[rule]
        ]
