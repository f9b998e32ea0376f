"""Act out a scenario with our coordinator, real processes and real clients."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.protocol.frame import Frame, decode
from flyology_scapy.protocol.payloads import AGENT_FAILURE_LIMIT, decode_payload, failure_text
from flyology_scapy.protocol.wire import AGENT_KINDS, Compensation, Kind
from flyology_scapy.text import counted, shown
from flyology_sim.hosts.posix import write_journal
from flyology_sim.hosts.posix_process import resolve_command
from flyology_sim.hosts.posix_scenario import ForeignAgentHost, OwnAgentHost, inside_faults, is_our_agent
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.scenarios.driver import act_out
from flyology_sim.scenarios.expectations import unmet_expectations
from flyology_sim.scenarios.model import STARTS, Outcome, Scenario
from flyology_sim.scenarios.run import Run, StepResult
from flyology_sim.simulation import simulate

MODEL_SEEDS = 20  # enough to meet both sides of the model's races


class RealRun(NamedTuple):
    """`run.scenario` has only the expectations that could be checked, and `unchecked` names the rest.

    `findings` is empty if all went as expected. `output` has the end of what each image printed.
    """

    run: Run
    sees_inside: bool
    findings: list[str]
    unchecked: list[str]
    output: dict[int, bytes]


def run_scenario(
    scenario: Scenario,
    argv: Sequence[str | os.PathLike[str]],
    *,
    capture: StrPath | None = None,
    request: bytes | None = None,
    answer: bytes = b"",
    any_application: bool = False,
) -> RealRun:
    """Every image is the command `argv`. The capture is written even if the run is interrupted.

    `any_application` is for a scenario written for the model application, as the bundled ones are: a foreign
    agent's failure wording and compensation result are then not held against it.
    Raises FlysharkError for a fault that cannot be caused in this agent.
    """
    command = resolve_command(argv)
    ours = is_our_agent(command)
    if not ours:
        _refuse_inside_faults(scenario)
    host = OwnAgentHost(command) if ours else ForeignAgentHost(command)
    host.clients.request, host.clients.answer = request, answer
    run, interruption = None, None
    output = nullcontext() if capture is None else replacing(capture, [command[0]])
    with interrupts.unwinding(), output as file:
        try:
            with host:
                try:
                    run = host.clock.run(act_out(scenario, host), "coordinator")
                finally:
                    if isinstance(host, OwnAgentHost):
                        host.catch_up()
                    end = len(host.journal.entries)
            del host.journal.entries[end:]  # our clearing up is no part of the story
        except KeyboardInterrupt as error:
            interruption = error
        if file:
            write_journal(file, host.journal)
    if interruption or run is None:
        raise interruption or KeyboardInterrupt
    expect, unchecked = _checkable(run, ours)
    run = run._replace(scenario=scenario._replace(expect=expect))
    if any_application and not ours:
        run = run._replace(steps=list(_with_its_own_words(run)))
    findings = [*_surprises(run), *(f"unmet: {line}" for line in unmet_expectations(run))]
    printed = {process.number: process.stderr for process in host.processes if process.stderr}
    return RealRun(run, ours, findings, unchecked, printed)


def _refuse_inside_faults(scenario: Scenario) -> None:
    images = scenario.images_by_name()
    for name in dict.fromkeys(step.image for step in scenario.steps if step.do in STARTS):
        if not images[name].missing and (faults := list(inside_faults(images[name]))):
            raise FlysharkError(
                f"{scenario.name}: image {name}: cannot cause {', '.join(faults)} inside a foreign agent; "
                "only 'flyshark agent' can act this out"
            )


def _checkable(run: Run, sees_inside: bool) -> tuple[Outcome, list[str]]:
    expect, unchecked = run.scenario.expect, []
    if not sees_inside:
        if expect.accepting is not None or expect.tasks:
            names = ["accepting"] * (expect.accepting is not None) + ["tasks"] * bool(expect.tasks)
            unchecked.append(f"{' and '.join(names)}: a foreign agent's inside cannot be seen")
        expect = expect._replace(accepting=None, tasks=())
    fates = Counter(client.outcome for client in run.clients)
    if fates["accepted"] and not fates["served"] and not fates["lost"]:
        unchecked.append("lost requests: none was ever answered, so give a --request that the server knows")
        expect = expect._replace(clients_lost=None)
    return expect, unchecked


def _with_its_own_words(run: Run) -> Iterator[StepResult]:
    """Where the model's application chose a text or a result, expect what this agent's chose."""
    texts, results = _chosen_by_the_application(run)
    model_texts, model_results = _chosen_by_the_application(simulate(run.scenario))
    for result in run.steps:
        expect, seen = result.step.expect, result.snapshot
        if expect.compensation in model_results and seen.compensation in results:
            expect = expect._replace(compensation=seen.compensation)
        if expect.message and any(expect.message in text for text in model_texts) and result.message in texts:
            expect = expect._replace(message=result.message)
        if expect.failure and any(expect.failure in text for text in model_texts) and seen.failure in texts:
            expect = expect._replace(failure=seen.failure)
        yield result._replace(step=result.step._replace(expect=expect))


def _frames(run: Run) -> list[Frame]:
    return [decode(item)[1] for _, _, _, item in run.journal.framed() if isinstance(item, bytes)]


def _chosen_by_the_application(run: Run) -> tuple[set[bytes], set[object]]:
    frames = _frames(run)
    texts = (failure_text(frame.payload) for frame in frames if frame.kind is Kind.Failure_Message)
    results = (decode_payload(frame.kind, frame.payload)[1] for frame in frames)
    return (
        {text[:AGENT_FAILURE_LIMIT] for text in texts},
        {result for result in results if isinstance(result, Compensation)},
    )


def _ending(result: StepResult) -> str:
    return result.snapshot.phase.name + (f" with {result.raised}" if result.exception else "")


def _surprises(run: Run) -> Iterator[str]:
    """What the scenario says nothing of, and the model never does."""
    lost = _lost(run) if run.scenario.expect.clients_lost is None else 0
    strange, models = (
        list(range(len(run.steps))),
        (simulate(run.scenario, seed) for seed in range(MODEL_SEEDS)),
    )
    for model in models:
        strange = [index for index in strange if _ending(model.steps[index]) != _ending(run.steps[index])]
        lost = 0 if _lost(model) else lost
        if not (strange or lost):
            return
    for index in strange[:1]:
        if (expect := run.steps[index].step.expect).phase is not None or expect.raises:
            break  # the scenario knows better what this agent does
        found, expected = _ending(run.steps[index]), _ending(model.steps[index])
        step = f"step {index + 1} ({run.steps[index].step.do})"
        yield f"{step} ended {found}{_reason(run, run.steps[index])}; the model ends {expected}"
    if lost:
        yield f"the upgrade lost {counted(lost, 'request')}; the model loses none"


def _reason(run: Run, result: StepResult) -> str:
    if not result.message:
        return ""
    replies = [frame.kind for frame in _frames(run) if frame.kind in AGENT_KINDS]
    is_refused = replies[:2] == [Kind.Acknowledgment, Kind.Failure_Message]
    advice = " (if the agent rejects the provision, see --signature and --provision-from)"
    return f': "{shown(result.message)}"' + advice * (is_refused and result is run.steps[0])


def _lost(run: Run) -> int:
    return sum(client.outcome == "lost" for client in run.clients)
