"""A simulated run as text: calls, phases, frames and tasks, in the order they happened."""

from collections import Counter
from collections.abc import Iterator

import click

from flyology_scapy.capture import events
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.payloads import Proof, Provision, decode_payload, failure_text
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import Kind, Sender, Status
from flyology_scapy.text import counted, printable, shown
from flyology_sim.hosts.journal import Fact, Fired, Item, Transition
from flyology_sim.images import DescriptorFault, Fault, HookFault, TaskFault
from flyology_sim.scenarios.expectations import expectation_count, unmet_expectations
from flyology_sim.scenarios.run import Run

NS_PER_MS = 1_000_000
COLOURS = {"call": "blue", "return": "blue", "phase": "cyan", "task": "magenta", "fault": "yellow"}
_STYLES = {label: click.style("%s", fg=colour) for label, colour in COLOURS.items()}
SERVING = {Fact.Accepting: "accepts clients", Fact.Stopped_Accepting: "stops accepting"}


def timeline(run: Run, setting: str = "", sees_inside: bool = True) -> Iterator[str]:
    """Styled lines, for `click.echo`, which drops the colour off a terminal."""
    title = f"{run.scenario.name} ({setting or f'seed {run.seed}'})"
    yield click.style(printable(f"{title}: {run.scenario.about}".removesuffix(": ")), bold=True)
    yield f"\n{'ms':>10}  image  event"
    fired, began_ns = set(), run.steps[0].began_ns if run.steps else 0
    for time_ns, image, sender, item in run.journal.framed():
        if isinstance(item, Fired):
            if (image, item) in fired:
                continue
            fired.add((image, item))
        label, text = describe(sender, item)
        if label:
            line = f"{(time_ns - began_ns) / NS_PER_MS:10.3f}  {image or '':>5}  {label:<7} {text}"
            yield _STYLES.get(label, "%s") % printable(line)
    yield ""
    yield from _totals(run, sees_inside)


def expectations_line(run: Run) -> str:
    total = expectation_count(run)
    held = total - len(unmet_expectations(run))
    return f"{held} of {counted(total, 'expectation')} held" if total else "no expectations"


def _totals(run: Run, sees_inside: bool) -> Iterator[str]:
    tasks = Counter(result.cause.name if result else "unfinished" for result in run.tasks().values())
    clients = Counter(str(client.outcome) for client in run.clients)
    for noun, tally in (("task", tasks), ("client", clients)):
        if tally:
            parts = ", ".join(f"{count:,} {name}" for name, count in tally.most_common())
            yield f"{counted(tally.total(), noun)}: {parts}"
    fired = {fault for _, fault in run.fired()}
    for image in run.scenario.images:
        for fault in image.faults:
            if fault not in fired:
                yield printable(f"a fault of {image.name} never fired: {_fault(fault)}")
    if sees_inside:
        accepting = ", ".join(f"image {image}" for image in run.accepting())
        yield f"accepting at the end: {accepting or 'no image'}"


def describe(sender: Sender, item: Item) -> tuple[str, str]:
    """A label and a text. The label is empty for what the timeline leaves out."""
    arrow = ">" if sender is Sender.Coordinator else "<"
    match item:
        case bytes():
            return "frame", f"{arrow} {_frame(item)}"
        case Transition(before, command, after):
            return "phase", f"{before.name} -> {after.name}" + (
                f" ({command.name})" if command is not None else ""
            )
        case Fired(fault):
            return "fault", _fault(fault)
        case Fact() if item in SERVING:
            return "server", SERVING[item]
        case events.Call():
            return "call", f"{item.operation.name} {shown(item.arguments)}".strip()
        case events.Return():
            name = shown(item.exception_name).rpartition(".")[2]
            raised = f" raised {name}: {shown(item.message)};" if name else ":"
            return "return", f"{item.operation.name}{raised} {item.phase.name}, {item.compensation.name}"
        case events.Spawn():
            return "spawn", f"{shown(item.executable)} as {events.authority_of(item)}"
        case events.SpawnFailed():
            return "spawn", f"{shown(item.executable)} failed: {shown(item.reason)}"
        case events.Descriptor():
            return "handoff", f"{arrow} {counted(item.descriptors, 'descriptor')}: {item.carried.name}"
        case events.Close():
            return "close", f"{item.how.name.lower().replace('_', '-')} by the {sender.name.lower()}"
        case events.Unread():
            return "unread", f"{counted(item.length, 'byte')} from the agent"
        case events.Read():
            is_end = item.reached is events.Reached.End_Of_File
            return "read", "the end of file" if is_end else "all that the agent sent"
        case events.SendFailed():
            return "send", f"of {Kind(item.kind).name if item.kind else 'the listener'} failed"
        case events.Exit():
            killer = ", from the coordinator" if item.killer is events.Killer.Coordinator else ""
            return "exit", f"signal {item.signal}{killer}" if item.signal else f"code {item.code}"
        case events.Task():
            text = f"{shown(item.name)} {ExitCause(item.cause).name if item.cause else 'created'}"
            if item.exception_name:
                text += f": {shown(item.exception_name)}: {shown(item.message)}"
            return "task", text + (" (inferred)" if item.inferred else "")
    return "", ""


def _frame(data: bytes) -> str:
    status, frame = decode(data)
    if status is not Status.Decoded:
        return f"{counted(len(data), 'byte')}: {status.name}"
    text = f"{frame.kind.name} #{frame.sequence}"
    if frame.kind is Kind.Failure_Message:
        return f"{text}: {shown(failure_text(frame.payload))}"
    status, payload = decode_payload(frame.kind, frame.payload)
    if isinstance(payload, Provision):
        return f"{text}: epoch {payload.topology_epoch}, {payload.role.name}"
    if isinstance(payload, Proof):
        return f"{text}: epoch {payload.epoch}"
    if payload is not None:
        return f"{text}: {payload.name}"
    return text if status is Status.Decoded else f"{text}: payload {status.name}"


def _fault(fault: Fault) -> str:
    if isinstance(fault, DescriptorFault):
        return f"the handoff carries {', '.join(kind.name for kind in fault.carried) or 'nothing'}"
    delay = f" ({fault.seconds:g} s)" if fault.seconds else ""
    if isinstance(fault, HookFault):
        return f"hook {fault.hook}: {fault.action}{delay}"
    if isinstance(fault, TaskFault):
        return f"task {fault.task} at {fault.when}: {fault.action}{delay}"
    if isinstance(fault, WireFault):
        return f"{fault.action} {fault.kind.name}{delay}"
    return f"kill {fault.when} {fault.kind.name if fault.kind else 'the start'}{delay}"
