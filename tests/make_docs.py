"""Rewrite the parts of docs/ that come from the code's tables: `python -m tests.make_docs`."""

import re

from flyology_scapy.analysis.check.rules import RULES
from flyology_scapy.protocol.conversation import TABLE
from flyology_scapy.protocol.policy import TRANSITIONS, Command
from flyology_scapy.protocol.wire import HEADER, PAYLOADS, UNUSED_KINDS, Kind, Sender, sender_of
from tests.support import ROOT


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def diagram(first, edges):
    lines = [f"    {start.name} --> {end.name}: {label}" for start, end, label in edges]
    return "\n".join(["```mermaid", "stateDiagram-v2", f"    [*] --> {first}", *lines, "```"])


def rules():
    rows = [(f"`{rule.id}`", rule.severity.name, rule.scope, rule.summary) for rule in RULES.values()]
    return table(("Rule", "Severity", "Scope", "Meaning"), rows)


def header():
    rows = [(f.offset, f.size, f"`{f.name}`", f.status.name) for f in HEADER.fields]
    return table(("Offset", "Size", "Field", "If it is wrong"), rows)


def kinds():
    payloads = {kind: layout.name for kind, layout in PAYLOADS.items()} | {Kind.Failure_Message: "text"}
    senders = {kind: "nobody" if kind in UNUSED_KINDS else sender_of(kind).name.lower() for kind in Kind}
    return table(
        ("Code", "Kind", "From", "Payload"), [(int(k), k.name, senders[k], payloads.get(k, "")) for k in Kind]
    )


def phases():
    failures = (Command.Record_Failure, Command.Require_Rollback)
    return diagram("Stable", [(a, b, c.name) for (a, c), b in TRANSITIONS.items() if c not in failures])


def conversation():
    rows = [row for row in TABLE.values() if "Failed" not in row.state.name + row.next_state.name]
    arrows = {Sender.Coordinator: "→", Sender.Agent: "←"}
    return diagram("Spawned", [(r.state, r.next_state, f"{arrows[r.sender]} {r.kind.name}") for r in rows])


PARTS = {part.__name__: part for part in (rules, header, kinds, phases, conversation)}


def refreshed(text):
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{PARTS[found[2]]()}\n{found[3]}", text, flags=re.S)


if __name__ == "__main__":
    for page in ROOT.glob("docs/*.md"):
        if (text := refreshed(old := page.read_text())) != old:
            page.write_text(text)
