"""A scenario that acts out a replay's operations and faults, and expects its outcomes.

The order of events is what must come out the same. Deadlines keep their recorded lengths; whatever made a
deadline pass becomes a slow hook or task, and idle time is left out.
"""

import posixpath
from collections.abc import Iterator
from typing import cast

from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.text import shown
from flyology_sim.exceptions import OperationCancelled
from flyology_sim.images import DEFAULT_TIMEOUT_S, Image
from flyology_sim.replay.agents import SHORT_S
from flyology_sim.replay.draft import MARGIN_S, Draft, rounded, span_of
from flyology_sim.replay.findings import Cause, Incident
from flyology_sim.replay.modelled import Explained, Replay
from flyology_sim.replay.operations import Inferred
from flyology_sim.replay.tracks import Track
from flyology_sim.scenarios.model import STARTS, Expect, Raised, Scenario, Step
from flyology_sim.scenarios.run import short_name

UNTIMED_S = 4 * SHORT_S  # a deadline whose length the capture does not show
_DURING_SPAWN_S = 0.0001


class _Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.starts: dict[int, Draft] = {}  # by the index of the step that starts it
        self._drafts: dict[Track, Draft] = {}
        self._now_s = 0.0  # never less than the simulator's time at this step

    def add(self, coordinator: Explained) -> None:
        for operation in coordinator.operations:
            if coordinator.divergence and operation.at > coordinator.divergence.packet.at:
                break
            if operation.first:
                self._initialize(operation, coordinator)
            if (track := operation.image) and (conduct := coordinator.conducts.get(track)):
                self._drafts[track] = Draft(track, conduct.image, conduct.next_kind, self._now_s)
            self._add(operation, is_sure=operation.is_finished and coordinator.has_passed(operation))

    def _initialize(self, operation: Inferred, coordinator: Explained) -> None:
        assert operation.first
        identity, upgrade, generation = operation.first
        is_first = operation is coordinator.operations[0]
        unseen = next((each.image for each in coordinator.operations if each.retains_unseen), None)
        earlier = 2 if operation.retains_unseen else int(bool(is_first and unseen))
        earlier = min(earlier, upgrade - 1, generation - 1)  # promotions that leave that image retained
        self.steps.append(
            Step(
                "initialize", coordinator=identity, upgrade=upgrade - earlier, generation=generation - earlier
            )
        )
        for _ in range(earlier):
            self._take(_provisioned(Step("start_initial"), unseen) if unseen else Step("start_initial"))

    def _take(self, step: Step) -> None:
        self.steps.append(step)
        waited_s = step.token_s or (step.timeout_s if step.timeout_s != DEFAULT_TIMEOUT_S else 0)
        self._now_s += MARGIN_S + step.seconds + 2 * waited_s

    def _add(self, operation: Inferred, is_sure: bool) -> None:
        step, track = Step(operation.do, stale=operation.is_stale), operation.image
        if operation.do in STARTS and track:
            step = _provisioned(step, track)
        if operation.skips and track and track.authority:
            step = step._replace(upgrade=track.authority.upgrade, generation=track.authority.candidate)
        if (span_s := span_of(operation.began_ns, operation.ended_ns) or 0) > DEFAULT_TIMEOUT_S / 2:
            step = step._replace(timeout_s=rounded(2 * span_s))
        if operation.error and operation.error.name == OperationCancelled.name:
            step = step._replace(token_s=0.0)  # unless an incident says when
        after: list[Step] = []
        for incident in operation.incidents:
            if (draft := self._drafts.get(incident.track)) is None:
                continue
            if incident.fault:
                draft.add(incident.fault)
            elif incident.cause is Cause.Death_Noticed and incident.is_first:
                self._take(self._death(draft, incident))
            elif incident.cause is Cause.Death_Noticed:
                after.append(self._death(draft, incident))
            elif incident.cause in (Cause.Deadline, Cause.Token):
                step = self._interrupted(step, draft, incident, operation)
            else:
                draft.kill_during(incident)
        if track in self._drafts:
            self.starts[len(self.steps)] = self._drafts[track]
        error, seen = operation.error, operation.snapshot
        raises = cast(Raised, short_name(error.name if error else ""))
        expect = Expect(raises, phase=seen.phase, compensation=seen.compensation)
        if after:
            after[-1] = after[-1]._replace(expect=expect._replace(raises=None) if is_sure else Expect())
        if (
            step.do == "snapshot"
            and self.steps
            and self.steps[-1].do in ("sleep", "kill_active", "kill_candidate")
        ):
            step = self.steps.pop()
        self._take(step._replace(expect=expect) if is_sure and not after and step.do != "finalize" else step)
        for each in after:
            self._take(each)

    def _interrupted(self, step: Step, draft: Draft, incident: Incident, operation: Inferred) -> Step:
        if not incident.frames_sent:
            return step._replace(token_s=_DURING_SPAWN_S)
        span_s = span_of(operation.began_ns, incident.time_ns)
        seconds = UNTIMED_S if span_s is None else rounded(max(span_s, MARGIN_S))
        draft.stall(incident, seconds)
        if incident.cause is Cause.Token:
            return step._replace(token_s=seconds)
        return step._replace(timeout_s=max(seconds, (step.token_s or 0) + MARGIN_S))

    def _death(self, draft: Draft, incident: Incident) -> Step:
        if draft.is_killed:
            return Step("sleep", seconds=MARGIN_S)
        if draft.ends_by_itself:
            return Step("sleep", seconds=draft.wait_for_end(self._now_s))
        return Step("kill_candidate" if incident.is_candidate else "kill_active")


def _provisioned(step: Step, track: Track) -> Step:
    signature, schema, epoch, digest, role = track.provision or Provision()
    return step._replace(signature=signature, schema=schema, epoch=epoch, digest=digest, role=role)


def _named(starts: dict[int, Draft]) -> Iterator[tuple[int, Image]]:
    """Images that are alike share a name."""
    named: dict[tuple[str, str], Image] = {}
    for index, draft in starts.items():
        image, stem = draft.finish(), shown(posixpath.basename(draft.track.executable)) or "image"
        yield index, named.setdefault((stem, repr(image)), image._replace(name=f"{stem}-{len(named) + 1}"))


def scenario_of(replay: Replay, name: str = "replay", about: str = "") -> Scenario:
    """Several coordinators are acted out one after another. It stops at a divergence."""
    builder = _Builder()
    for coordinator in replay.coordinators:
        builder.add(coordinator)
    steps, images = builder.steps, {}
    for index, image in _named(builder.starts):
        steps[index], images[image.name] = steps[index]._replace(image=image.name), image
    if not steps:
        return Scenario((Step("snapshot"),), name=name, about=about)
    first = steps[0]
    return Scenario(
        tuple(steps[1:]) or (Step("snapshot"),), tuple(images.values()), name, about,
        coordinator=first.coordinator or 1, first_upgrade=first.upgrade or 1,
        first_generation=first.generation or 1,
    )  # fmt: skip
