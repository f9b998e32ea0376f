"""A scenario that acts out a replay's operations and faults, and expects its outcomes.

The order of events is what must come out the same. Deadlines keep their recorded lengths; whatever made a
deadline pass becomes a slow hook or task, and idle time is left out.
"""

import posixpath
from collections.abc import Iterator

from flyology_scapy.capture.events import Call, Return
from flyology_scapy.model.state import LATEST, UNSEEN
from flyology_scapy.model.steps import Deed, Label, Mark
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import Kind
from flyology_scapy.text import shown
from flyology_sim.images import DEFAULT_TIMEOUT_S, Image
from flyology_sim.replay.modelled.agents import SHORT_S
from flyology_sim.replay.modelled.divergence import fault_behind
from flyology_sim.replay.modelled.draft import MARGIN_S, Draft, rounded, span_of
from flyology_sim.replay.modelled.result import Replay
from flyology_sim.replay.narration import Happening
from flyology_sim.replay.reconstruction import Course
from flyology_sim.replay.tracks import Track
from flyology_sim.scenarios.driver import OPERATIONS
from flyology_sim.scenarios.model import STARTS, Expect, Scenario, Step

UNTIMED_S = 4 * SHORT_S  # a deadline whose length the capture does not show
_DURING_SPAWN_S = 0.0001
_ACTIONS = {operation: action for action, operation in OPERATIONS.items()}


class _ScenarioBuilder:
    def __init__(self, replay: Replay) -> None:
        self.steps: list[Step] = []
        self.starts: dict[int, Draft] = {}  # by the index of the step that starts it
        self._inferred = replay.images
        self._damage = {each.packet.track: fault_behind(each) for each in replay.divergences}
        self._drafts: dict[Track, Draft] = {}
        self._now_s = 0.0  # never less than the simulator's time at this step
        self._due: Authority | None = None  # what the simulator will give its next transaction
        # Of the operation in progress.
        self._step: Step | None = None
        self._began_ns = 0
        self._deaths: list[Step] = []

    def add(self, course: Course) -> None:
        self._initialize(course)
        is_closed = False
        for happening in course.happenings:
            match happening.what:
                case Call(operation=operation):
                    self._finish()
                    self._step, self._began_ns = Step(_ACTIONS.get(operation, "snapshot")), happening.time_ns
                case Return():
                    self._finish(happening)
                case Deed.Spawn if happening.track:
                    self._start(happening.track, is_closed)
                    is_closed = False
                case Mark(label=Label.Initialized):
                    is_closed = True
                case Mark(label=Label.Finalized):
                    self._take(Step("finalize"))
                case Mark() as mark:
                    self._meet(mark, happening)
        self._finish()

    def _initialize(self, course: Course) -> None:
        """With the promotions that the capture lacks, where the path needs their images."""
        starts = [each for each in course.happenings if each.what is Deed.Spawn]
        first = starts[0].track if starts else None
        keeps_image = first is course.first and max(course.legs[0].route.entry.images, default=0) > LATEST
        if not (first and first.authority) or keeps_image:  # the steps so far have left that one serving
            return
        unseen = _unseen_promotions(course)
        upgrade, generation = (max(1, each - unseen) for each in first.authority[1:])
        identity = first.authority.coordinator
        self._take(Step("initialize", coordinator=identity, upgrade=upgrade, generation=generation))
        self._due = Authority(identity, upgrade + unseen, generation + unseen)
        restored = next((each.track for each in starts if each.state.is_rolling_back), None)
        for _ in range(unseen):
            self._take(_provisioned(Step("start_initial"), restored) if restored else Step("start_initial"))

    def _start(self, track: Track, is_initialized: bool) -> None:
        assert self._step and track.authority
        identity, upgrade, generation = track.authority
        if is_initialized:
            self._take(Step("initialize", coordinator=identity, upgrade=upgrade, generation=generation))
        elif track.authority != self._due:
            self._step = self._step._replace(upgrade=upgrade, generation=generation)
        self._due = Authority(identity, upgrade + 1, generation + 1)
        if self._step.do in STARTS:
            self._step = _provisioned(self._step, track)
        self.starts[len(self.steps)] = self._drafts[track] = Draft(track, self._inferred[track], self._now_s)
        if fault := self._damage.get(track):
            self._drafts[track].damage(fault)

    def _meet(self, mark: Mark, happening: Happening) -> None:
        draft = self._drafts.get(happening.track) if happening.track else None
        if mark.label is Label.Found_Dead:
            self._deaths.append(self._death(draft, is_active=bool(mark.detail)))
        elif draft is None:
            return
        elif mark.label in (Label.Deadline_Passed, Label.Token_Fired):
            self._interrupt(mark, draft, happening)
        elif mark.label is Label.Send_Failed:
            draft.kill_during(Kind(mark.detail) if mark.detail else None)
        elif mark.label in (Label.Lane_Ended, Label.Bad_Exit):
            draft.kill_during()
        elif mark.label is Label.Refused_Reply and happening.state.slot.has_given_up:
            draft.give_up()

    def _interrupt(self, mark: Mark, draft: Draft, happening: Happening) -> None:
        if (step := self._step) is None:
            return
        if not (slot := happening.state.slot).commands:
            self._step = step._replace(token_s=_DURING_SPAWN_S)
            return
        span_s = span_of(self._began_ns, happening.time_ns)
        seconds = UNTIMED_S if span_s is None else rounded(max(span_s, MARGIN_S))
        is_token = mark.label is Label.Token_Fired
        # A token that was noticed between two waits fired during the first.
        draft.stall(slot, seconds, has_read_it=is_token and not mark.detail)
        if is_token:
            self._step = step._replace(token_s=seconds)
        else:
            self._step = step._replace(timeout_s=max(seconds, (step.token_s or 0) + MARGIN_S))

    def _death(self, draft: Draft | None, is_active: bool) -> Step:
        if draft and draft.is_killed:
            return Step("sleep", seconds=MARGIN_S)
        if draft and draft.ends_by_itself:
            return Step("sleep", seconds=draft.wait_for_end(self._now_s))
        return Step("kill_active" if is_active else "kill_candidate")

    def _finish(self, returned: Happening | None = None) -> None:
        """The simulator takes a snapshot after every step, so a death is a step of its own."""
        step, deaths, self._step, self._deaths = self._step, self._deaths, None, []
        if step is None or (step.do in STARTS and len(self.steps) not in self.starts):
            return  # or the recorder missed the image that it started
        span_s = span_of(self._began_ns, returned.time_ns) if returned else None
        if span_s and span_s > DEFAULT_TIMEOUT_S / 2 and step.timeout_s == DEFAULT_TIMEOUT_S:
            step = step._replace(timeout_s=rounded(2 * span_s))
        steps = deaths if step.do == "snapshot" else [step, *deaths]
        if returned and type(returned.what) is Return:
            compensation = None if step.do == "shutdown" else returned.state.compensation
            expect = Expect(phase=returned.what.phase, compensation=compensation)
            steps[-1] = steps[-1]._replace(expect=expect)
        for each in steps:
            self._take(each)

    def _take(self, step: Step) -> None:
        self.steps.append(step)
        waited_s = step.token_s or (step.timeout_s if step.timeout_s != DEFAULT_TIMEOUT_S else 0)
        self._now_s += MARGIN_S + step.seconds + 2 * waited_s


def _unseen_promotions(course: Course) -> int:
    """One leaves an image serving, and one before that leaves an image retained."""
    entry = course.legs[0].route.entry
    is_serving = entry.slot_of(UNSEEN) is not None
    uses_retained = any(
        each.state.retained == UNSEEN
        and (each.state.is_rolling_back or (type(each.what) is Mark and each.what.label is Label.Found_Dead))
        for each in course.happenings
    )
    # Promotions fill the two slots in turn, and the slots are drained in order.
    if entry.active is None:
        return 2 * uses_retained
    return is_serving + (uses_retained or entry.active == 1)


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
    """Several coordinators are acted out one after another."""
    builder = _ScenarioBuilder(replay)
    for course in replay.reconstruction.courses:
        builder.add(course)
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
