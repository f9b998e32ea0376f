"""The UI's text. It is all `Text`, never markup, so that nothing from a capture can style or drive it."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from flyology_scapy.analysis.check.gate import Verdict
from flyology_scapy.analysis.check.results import Finding, ImageTask, Transaction
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.analysis.dissection import Summary
from flyology_scapy.analysis.dissection.printing import seconds
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Compensation
from flyology_scapy.text import counted, duration, printable, shown
from flyshark.views import wording
from flyshark.views.tui.session import Session

RED, GREEN, AMBER, BLUE, TEAL, GREY = "#ff8087", "#5fd191", "#f0b84f", "#7db1ff", "#55c6d1", "#98a4b5"
SEVERITY_COLOURS = {Severity.error: "#ef8fe8", Severity.failure: RED, Severity.warning: AMBER}
MARKS = {Severity.error: "E", Severity.failure: "F", Severity.warning: "W"}
WIDE = 120  # columns from which the packet list has both ends and the length
BAR_WIDTH = 24
TASKS_LISTED = 200

KEYS = {
    "Move": [
        ("↑ ↓", "a line; also j, k, PgUp, PgDn, Home and End. ← → pan"),
        ("Tab", "between the list, the fields and the bytes"),
        ("1 2 3", "packets, transactions, findings"),
        ("Enter", "follow a transaction, or go to a finding's packet"),
    ],
    "Jump": [
        ("n N", "to the next or previous finding or troubled transaction"),
        ("r", "to a request's reply, or a reply's request"),
        ("t", "to this packet's transaction, with its phases and tasks"),
    ],
    "Narrow": [
        ("/", "filter, as in Wireshark; → completes a field's name"),
        ("", "flyology.kind == Failure_Message || flyology.rule"),
        ("f", "follow this packet's transaction, or stop following"),
        ("Esc", "show every packet again"),
    ],
    "Marks": [("E F W", "a packet with an error, a failure or a warning")],
}


def help_text() -> Text:
    text = Text()
    for heading, keys in KEYS.items():
        text.append(f"{heading}\n", "bold")
        for key, meaning in keys:
            text.append(f"  {key:<{max(len(key) + 1, 7)}}", BLUE).append(f"{meaning}\n")
    return text.append("\nq quits. Any of Esc, ? and q closes this.", GREY)


def hints(*pairs: str) -> Text:
    """Each is a key, a space, and its meaning."""
    split = (pair.partition(" ") for pair in pairs)
    return Text("  ").join(Text.assemble((key, f"bold {BLUE}"), " ", meaning) for key, _, meaning in split)


def verdict(session: Session) -> Text:
    if not session.done.is_set():
        capture, totals = session.archive.capture, session.totals
        share = f" {capture.bytes_read / total:.0%}" if (total := capture.bytes_total) else ""
        so_far = f"{counted(totals.transactions, 'transaction')}, {totals.troubled:,} troubled so far"
        return Text.assemble((f"Reading{share}", f"bold {BLUE}"), f"  {so_far}\n", (_names(session), GREY))
    word, subject, causes = wording.headline(session.totals, session.names)
    colour = {Verdict.Ok: AMBER if session.error else GREEN, Verdict.Unfinished: AMBER, None: AMBER}.get(
        session.totals.verdict, RED
    )
    text = Text.assemble((word, f"bold {colour}"), (f" {subject}\n", "bold"))
    if session.error:
        text.append(printable(f"Read only in part: {session.error}") + "\n" * bool(causes), AMBER)
    elif not causes:
        text.append(_names(session), GREY)
    return text.append("; ".join(causes[:3]))


def _names(session: Session) -> str:
    return printable(", ".join(session.names[:8]))


def packet_heading(width: int, digits: int) -> str:
    ends = f"{'Source':>14}   {'Destination':14} {'Len':>4}" if width >= WIDE else f"{'Peer':10}"
    return f"  {'No.':>{digits}} {'Time':>10}  {ends} Info"


def packet(
    line: Summary, is_down: bool, is_event: bool, severity: Severity | None, width: int, digits: int
) -> Text:
    if width >= WIDE:
        ends = f"{line.source:>14} → {line.destination:14} {line.length:4}"
    else:
        is_outward = line.source.startswith("coordinator")
        ends = f"{'→ ' + line.destination if is_outward else '← ' + line.source:10}"
    colour = SEVERITY_COLOURS[severity] if severity else ""
    word, space, rest = line.info.partition(" ")
    return Text.assemble(
        (f"{MARKS[severity] if severity else ' '} ", f"bold {colour}"),
        (f"{line.number:{digits}} {seconds(line.time_ns)[:-3]:>10}  {ends} ", colour or GREY),
        (word, f"bold {colour}" if severity else GREY if is_event else BLUE if is_down else GREEN),
        (space + rest, colour or (GREY if is_event else "")),
    )


TRANSACTION_HEADING = f"  {'Authority':14} {'Outcome':19} {'Took':>9}  Cause"


def transaction(each: Transaction) -> Text:
    took = each.decided.seconds_since(each.start)
    return Text.assemble(
        ("F " if each.troubled else "  ", f"bold {RED}"),
        f"{each.authority!s:14} ",
        (f"{wording.outcome(each):19} ", _colour(each)),
        (f"{'' if took is None else duration(took):>9}  ", GREY),
        each.cause,
    )


def transaction_details(each: Transaction, names: Sequence[str], inferred: Sequence[ImageTask]) -> Text:
    facts = [shown(each.executable), f"from {wording.where(each.start, names)}"]
    if each.possible_compensations != (Compensation.Not_Required,):
        facts.append(wording.compensation(each))
    heading = Text.assemble(
        (f"{wording.title(each)} ", "bold"), (wording.outcome(each), f"bold {_colour(each)}")
    )
    lines = [heading.append("  " + "  ".join(filter(None, facts)), GREY), *map(Text, wording.causes(each))]
    lines += _phase_bars(each)
    tasks = each.tasks or inferred
    if tasks:
        note = "" if each.tasks else "  inferred by a replay: task results never cross the wire"
        lines.append(Text.assemble(("Tasks", "bold"), (note, GREY)))
    for entry in tasks[:TASKS_LISTED]:
        is_bad = entry in each.blamed_tasks or entry.task.cause > ExitCause.Normal_Completion
        lines.append(Text(f"  {wording.task_text(entry)}", RED if is_bad else TEAL))
    if len(tasks) > TASKS_LISTED:
        lines.append(Text(f"  and {counted(len(tasks) - TASKS_LISTED, 'more task')}", GREY))
    return Text("\n").join(lines)


def _phase_bars(each: Transaction) -> Iterator[Text]:
    timings, elapsed = each.timings, 0.0
    total = sum(max(took or 0, 0) for _, took in timings)
    if timings:
        yield Text("Phases", "bold")
    for phase, took in timings:
        line = Text(f"  {phase.name:19}")
        if took is not None and took >= 0 and total:
            left = min(int(elapsed / total * BAR_WIDTH), BAR_WIDTH - 1)
            line.append(f"{duration(took):>9}  {' ' * left}")
            line.append("━" * round(took / total * BAR_WIDTH) or "╸", BLUE)
            elapsed += took
        yield line


def _colour(each: Transaction) -> str:
    return RED if each.troubled else GREEN if each.phase is Phase.Completed else AMBER


FINDING_HEADING = f"  {'Packet':>7}  {'Rule':27} Message"


def finding(each: Finding) -> Text:
    colour = SEVERITY_COLOURS[each.severity]
    return Text.assemble(
        (f"{MARKS[each.severity]} ", f"bold {colour}"),
        (f"{each.place.packet:7}  ", GREY),
        (f"{each.rule.id:27} ", colour),
        each.message,
    )


def finding_note(each: Finding) -> Text:
    return Text.assemble((f"{each.rule.id} ", f"bold {SEVERITY_COLOURS[each.severity]}"), each.message)


def finding_details(each: Finding, names: Sequence[str]) -> Text:
    about = "" if each.upgrade is None else f", upgrade {each.upgrade}"
    return Text.assemble(
        (f"{each.severity.name} {each.rule.id}", f"bold {SEVERITY_COLOURS[each.severity]}"),
        f" at {wording.where(each.place, names)}{about}\n{each.message}\n\n",
        (each.rule.summary, GREY),
    )
