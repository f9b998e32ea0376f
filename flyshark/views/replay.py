"""A replay as text: the steps, the outcomes, and where the model or a live peer parts from the capture."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import click

from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.rules import LOSS_OR_VIOLATION
from flyology_scapy.capture.events import Call, Event, Return
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import HEADER_LENGTH, Sender, Status
from flyology_scapy.text import counted, printable, shown
from flyology_sim.hosts.journal import Fired
from flyology_sim.replay import Replay
from flyology_sim.replay.live.comparison import ComparedStep, Difference
from flyology_sim.replay.modelled.timeline import Moment, Remark
from flyology_sim.replay.tracks import TrackPacket
from flyshark.views import wording
from flyshark.views.timeline import COLOURS, NS_PER_MS, describe

if TYPE_CHECKING:
    from flyology_sim.replay.live.at_agent import Played

LISTED_OUTCOMES = 100
_STDERR_LINES = 10
_COLOURS = COLOURS | {"hazard": "red"}


def steps(replay: Replay) -> Iterator[str]:
    """One line for each packet, and for each thing that the model did between packets."""
    yield f"{'ms':>10}  packet  image  event"
    first_ns = None
    for moment in replay.moments():
        label, text = _step(moment)
        if label:
            first_ns = moment.time_ns if first_ns is None else first_ns
            time = f"{(moment.time_ns - first_ns) / NS_PER_MS:.3f}" if moment.time_ns else ""
            line = printable(
                f"{time:>10}  {moment.packet or '':>6}  {moment.image or '':>5}  {label:<7} {text}"
            )
            yield click.style(line, fg=_COLOURS[label]) if label in _COLOURS else line


def _step(moment: Moment) -> tuple[str, str]:
    item = moment.item
    if isinstance(item, Remark):
        return "hazard" if item.is_hazard else "cause", f"{item.text} (inferred)"
    label, text = describe(moment.sender, item)
    if moment.packet or label in ("phase", "task"):
        return label, text
    return label, f"{text} ({'inferred' if isinstance(item, Call | Return | Fired) else 'assumed'})"


def summary(replay: Replay) -> Iterator[str]:
    outcomes = replay.outcomes()
    yield "Transactions (coordinator/upgrade/candidate)"
    images = {(track.channel, track.authority): track.number for track in replay.reconstruction.tracks}
    for each in outcomes[:LISTED_OUTCOMES]:
        phases = wording.outcome(each)
        yield f"  {each.authority}  image {images.get((each.channel, each.authority), '?')}  {phases}"
    if len(outcomes) > LISTED_OUTCOMES:
        yield f"  and {len(outcomes) - LISTED_OUTCOMES:,} more"
    tasks = [task.last for task in replay.tasks()]
    causes = Counter(ExitCause(task.cause).name if task.cause else "unfinished" for task in tasks)
    if tasks:
        parts = ", ".join(f"{count:,} {name}" for name, count in causes.most_common())
        inferred = " (inferred: task results never cross the wire)" * any(task.inferred for task in tasks)
        yield f"{counted(len(tasks), 'task')}: {parts}{inferred}"
    yield ""


def verdict(replay: Replay) -> Iterator[str]:
    doubts = (finding for finding in replay.report.findings if finding.rule is LOSS_OR_VIOLATION)
    for doubt in islice(doubts, LISTED_OUTCOMES):
        yield f"{wording.where(doubt.place, replay.names)}: {printable(doubt.message)}"
    if replay.divergence is None:
        packets = counted(replay.packet_count, "packet")
        yield click.style(f"OK: no divergence; the model accounts for all {packets}", fg="green")
        return
    packet, finding, expected = replay.divergence
    yield click.style(printable(f"DIVERGED at {place(packet, replay.names)}"), fg="red", bold=True)
    found, wanted = _pair(packet.sender, packet.item, expected)
    yield printable(f"  capture: {found}")
    if expected is not None:
        yield printable(f"  model:   {wanted}")
    yield printable(f"  {finding.rule.id}: {finding.message}")


def place(packet: TrackPacket, names: Sequence[str]) -> str:
    """An assumed packet has no number, so the next recorded one stands for it."""
    track = packet.track
    number = next((each.number for each in track.packets if each.order >= packet.order and each.number), 0)
    where = wording.where(Place(packet.order, packet.time_ns, packet.file, number), names)
    return f"{where}, image {track.number} ({track.authority})" if track.number and track.authority else where


def _text(sender: Sender, item: bytes | Event | None) -> str:
    if item is None:
        return "(nothing)"
    label, text = describe(sender, item)
    return text if label == "frame" else f"{label} {text}"


def _pair(sender: Sender, one: bytes | Event | None, other: bytes | Event | None) -> tuple[str, str]:
    """Two texts that differ if the items do."""
    texts = _text(sender, one), _text(sender, other)
    if texts[0] != texts[1] or not isinstance(one, bytes) or not isinstance(other, bytes) or one == other:
        return texts
    frames = decode(one)[1], decode(other)[1]
    if frames[0].authority != frames[1].authority:
        return f"{texts[0]}, as {frames[0].authority}", f"{texts[1]}, as {frames[1].authority}"
    start = HEADER_LENGTH if decode(one)[0] is Status.Decoded else 0
    at = next((i for i in range(start, len(one)) if one[i : i + 1] != other[i : i + 1]), len(one))
    first, second = (f"byte {at} is {data[at : at + 1].hex() or 'absent'}" for data in (one, other))
    return f"{texts[0]}, {first}", f"{texts[1]}, {second}"


def side_by_side(difference: Difference, names: Sequence[str]) -> Iterator[str]:
    yield click.style(printable(f"DIVERGED at {place(difference.packet, names)}"), fg="red", bold=True)
    *agreed, last = difference.rows
    cells = [(_text(row.sender, row.recorded), _text(row.sender, row.live)) for row in agreed]
    cells.append(_pair(last.sender, last.recorded, last.live))
    cells = [(printable(recorded), printable(live)) for recorded, live in cells]
    width = max(len("recorded"), *(len(recorded) for recorded, _ in cells))
    yield f"  packet  {'recorded':<{width}}    live"
    for row, (recorded, live) in zip(difference.rows, cells, strict=True):
        line = f"  {row.packet or '':>6}  {recorded:<{width}}  {'!' if row is last else ' '} {live}"
        yield click.style(line, fg="red") if row is last else line
    if output := difference.stderr.splitlines()[-_STDERR_LINES:]:
        yield "The agent's last output:"
        yield from (f"  {shown(line)}" for line in output)


def played(result: "Played") -> Iterator[str]:
    yield from map(_race, result.races[:LISTED_OUTCOMES])
    if result.difference:
        yield from side_by_side(result.difference, result.names)
    else:
        counts = f"{counted(result.matched, 'frame')} from {counted(result.images, 'image')}"
        yield click.style(f"OK: no divergence; {counts} as recorded", fg="green")


def _race(row: ComparedStep) -> str:
    side, item = ("recorded", row.recorded) if row.live is None else ("live", row.live)
    return printable(f"a legal race: only the {side} agent sent {_text(row.sender, item)[2:]}")
