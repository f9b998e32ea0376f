"""Run a fuzzing campaign, or one finding of it again."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from math import inf
from pathlib import Path
from random import Random
from typing import NamedTuple

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision, encode_payload
from flyology_sim.campaign import Campaign
from flyology_sim.conform.cases import DEFAULT_PROVISION
from flyology_sim.conform.examination import examine_process
from flyology_sim.conform.oracle import Judgement
from flyology_sim.fuzz import store
from flyology_sim.fuzz.agents import probe_agent
from flyology_sim.fuzz.moves import Case, Misreply
from flyology_sim.fuzz.store import Finding, Progress, Reproducer, Suspect
from flyology_sim.fuzz.triage import RERUNS, Triage
from flyology_sim.fuzz.trials import SECOND_CHANCE, Cell, Target, Trial, Unit, run_unit, side_by_side
from flyology_sim.hosts.posix_process import resolve_command
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.images import ScriptStep
from flyology_sim.peers.script import PATIENCE_S
from flyology_sim.scenarios.tables import from_toml

DEFAULT_SECONDS = 30.0
DEFAULT_FOLDER = "fuzz-out"
GRACE_S = 5.0  # for shrinking, once the time is up
CASES_PER_UNIT = 16
# Each round is planned from the results of those before it, so its size must not depend on the jobs.
FIRST_ROUND, LARGEST_ROUND = 128, 4096
SAVING_EVERY_S = 5.0
MOST_NOTES = 40

Command = Sequence[str | os.PathLike[str]]


class Fuzzed(NamedTuple):
    """A campaign so far, earlier runs in its folder included. `fixed` has their findings that are gone.

    `suspects` failed once and await a rerun; the `unconfirmed` did not fail again.
    """

    folder: Path
    seed: int
    cases: int
    seconds: float
    covered: frozenset[Cell]
    cells: frozenset[Cell]
    responses: frozenset[tuple[str, str, str]]
    findings: list[Finding]
    notes: dict[str, int]
    suspects: int
    unconfirmed: int
    fixed: list[Finding]
    remark: str
    interrupted: bool = False


def fuzz(
    command: Command,
    folder: StrPath | None = None,
    *,
    seed: int | None = None,
    seconds: float | None = None,
    cases: int | None = None,
    coordinator: bool = False,
    provision: Provision = DEFAULT_PROVISION,
    captures: Sequence[StrPath] = (),
    timeout_s: float = PATIENCE_S,
    jobs: int | None = None,
    scheduler: str | None = None,
    watch: Callable[[Fuzzed], object] = lambda so_far: None,
) -> Fuzzed:
    """Fuzz for `seconds` more, or until the campaign has had `cases`. One that is in `folder` goes on.

    Ctrl-C ends it in good order, and sets `interrupted`. `timeout_s` is the silence that is a hang.
    """
    until = time.time() + (seconds or (inf if cases else DEFAULT_SECONDS))
    argv, seeds = resolve_command(command), []
    if captures:
        from flyology_sim.fuzz.seeds import seeds_in

        seeds = seeds_in(captures)
    with interrupts.unwinding(), ExitStack() as stack:
        campaign = stack.enter_context(Campaign(jobs, scheduler))
        provisions = [provision, *(case.provision for case in seeds)]
        target = _probe(argv, provisions, timeout_s, coordinator)
        folder = Path(folder) if folder is not None else _new_folder()
        stack.enter_context(store.claimed(folder))
        run = _Run(target, folder, _progress_in(folder, argv, coordinator, seed), timeout_s, watch)
        run.seed_with(seeds)
        try:
            run.recheck()
            run.work(campaign, cases, until)
        except KeyboardInterrupt:
            return run.finish()._replace(interrupted=True)
        except FlysharkError:
            run.finish()
            raise
        return run.finish()


def reproduce(finding: StrPath, command: Command, timeout_s: float = PATIENCE_S) -> Trial:
    """Play a finding, given as its folder or its file, at a command. It is there if `verdict.failed`."""
    path = Path(finding) / store.FINDING if os.path.isdir(finding) else Path(finding)
    argv, stored = resolve_command(command), store.load(path, Reproducer)
    play = stored.play
    if isinstance(play, Misreply):
        target = _probe(argv, [], timeout_s, coordinator=True)

        def once() -> Trial:
            return side_by_side(lambda case, clock: target.play(case, clock, timeout_s), [play])[0]
    else:
        try:
            steps = from_toml(tuple[ScriptStep, ...], play.script, "script")
            Authority.from_arguments(play.authority.arguments())
            encode_payload(play.accepted)
        except ValueError as error:
            raise FlysharkError(f"{path}: not a file of flyshark fuzz: {error}") from error

        def once() -> Trial:
            verdict, reaction, journal, _ = examine_process(
                argv, steps, play.authority, play.accepted, timeout_s
            )
            if (verdict.judgement, stored.finding.judgement) == (Judgement.STRICTER, Judgement.REFUSED_VALID):
                verdict = verdict._replace(judgement=Judgement.REFUSED_VALID)
            return Trial(verdict, journal=journal, stderr=reaction.stderr)

    for _ in range(RERUNS):
        if (trial := once()).verdict.failed:
            break
    return trial


def _probe(argv: list[str], provisions: Sequence[Provision], patience_s: float, coordinator: bool) -> Target:
    if not coordinator:
        return probe_agent(argv, provisions, patience_s)
    from flyology_sim.fuzz.coordinators import probe_coordinator  # it needs the checker, and so NumPy

    return probe_coordinator(argv, patience_s)


def _new_folder() -> Path:
    for number in count(1):
        folder = Path(DEFAULT_FOLDER + f"-{number}" * (number > 1))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _progress_in(folder: Path, argv: list[str], coordinator: bool, seed: int | None) -> Progress:
    if not (folder / store.CAMPAIGN).exists():
        return Progress(argv, coordinator, seed or 0)
    progress = store.load(folder / store.CAMPAIGN, Progress)
    if (progress.command, progress.coordinator) != (argv, coordinator):
        raise FlysharkError(f"{folder}: holds a campaign on another command; choose another folder")
    if seed not in (None, progress.seed):
        raise FlysharkError(f"{folder}: holds a campaign with seed {progress.seed}; choose another folder")
    return progress


class _Run:
    def __init__(
        self, target: Target, folder: Path, progress: Progress, hang_s: float,
        watch: Callable[[Fuzzed], object],
    ) -> None:  # fmt: skip
        self._target, self._folder, self._progress, self._watch = target, folder, progress, watch
        self._hang_s = hang_s
        self._triage = Triage(target, progress, self._hang_s, self._keep)
        self._began = time.monotonic() - progress.seconds
        self._saved = -inf
        self._fixed: list[Finding] = []

    def seed_with(self, seeds: list[Case]) -> None:
        progress = self._progress
        for case in seeds:
            if case not in progress.steering.corpus:
                progress.steering.corpus.append(case)
                progress.pending[-len(progress.steering.corpus)] = case

    def recheck(self) -> None:
        """The command may have been mended since its findings were made."""
        progress, patience_s = self._progress, min(SECOND_CHANCE * self._triage.patience_s, self._hang_s)
        for finding in progress.findings:
            kept = self._folder / finding.name
            if not (kept.is_dir() and reproduce(kept, progress.command, patience_s).verdict.failed):
                self._fixed.append(finding)
        if self._fixed:
            progress.findings = [finding for finding in progress.findings if finding not in self._fixed]
            progress.explained = {}

    def work(self, campaign: Campaign, cases: int | None, until: float) -> None:
        progress, triage = self._progress, self._triage
        triage.shrinks_until = until + GRACE_S
        self._save()
        while time.time() < until and (cases is None or progress.cases < cases):
            self._play_round(campaign, None if cases is None else cases - progress.cases, until)
        while triage.advance(0.2):
            self._report()

    def _play_round(self, campaign: Campaign, most: int | None, until: float) -> None:
        progress = self._progress
        if not progress.pending:
            size = min(max(FIRST_ROUND, progress.planned // 4), LARGEST_ROUND)
            numbers = range(progress.planned, progress.planned + size)
            random = Random(f"{progress.seed}/{progress.planned}")
            planned = list(self._target.plan(progress.seed, numbers, progress.steering, random))
            with interrupts.held():
                progress.pending, progress.planned = dict(zip(numbers, planned, strict=True)), numbers.stop
        waiting, silences = sorted(progress.pending)[:most], frozenset(progress.silences)
        parts = [waiting[start : start + CASES_PER_UNIT] for start in range(0, len(waiting), CASES_PER_UNIT)]
        units = (
            Unit(self._target, [progress.pending[n] for n in part], self._triage.patience_s, silences, until)
            for part in parts
        )
        for part, trials in zip(parts, campaign.map(run_unit, units), strict=True):
            with interrupts.held():
                for index in sorted(trials):
                    self._absorb(part[index], trials[index])
            self._triage.advance()
            self._report()

    def _absorb(self, number: int, trial: Trial) -> None:
        progress, verdict = self._progress, trial.verdict
        case = progress.pending.pop(number)
        progress.cases += 1
        self._target.learn(case, trial, progress.steering)
        progress.steering.responses.update(trial.responses)
        if trial.timed_out:
            progress.silences.add(trial.symptom)
        if verdict.failed:
            progress.suspects.append(Suspect(number, trial.instead or case, trial.symptom, trial.traits))
        elif verdict.is_note:
            note = re.sub(r' of [\d,]+ bytes?|: ".*|\w+ with (?=a stray)', "", verdict.message)
            if note in progress.notes or len(progress.notes) < MOST_NOTES:
                progress.notes[note] = progress.notes.get(note, 0) + 1

    def _keep(self, reproducer: Reproducer, trial: Trial) -> None:
        store.save_finding(self._folder, reproducer, trial, self._progress.command)
        self._saved = -inf

    def _save(self) -> None:
        self._progress.seconds = time.monotonic() - self._began
        store.save(self._folder / store.CAMPAIGN, self._progress)
        self._saved = time.monotonic()

    def _report(self) -> None:
        if time.monotonic() - self._saved > SAVING_EVERY_S:
            self._save()
        self._progress.seconds = time.monotonic() - self._began
        self._watch(self._so_far())

    def _so_far(self) -> Fuzzed:
        progress, cells = self._progress, self._target.cells()
        responses = frozenset(progress.steering.responses)
        return Fuzzed(
            self._folder, progress.seed, progress.cases, progress.seconds,
            cells & {response[:2] for response in responses}, cells, responses,
            progress.findings, progress.notes, len(progress.suspects), progress.unconfirmed, self._fixed,
            self._target.remark,
        )  # fmt: skip

    def finish(self) -> Fuzzed:
        with suppress(KeyboardInterrupt), interrupts.held():  # a second Ctrl-C must lose nothing either
            self._triage.close()
            self._save()
        return self._so_far()
