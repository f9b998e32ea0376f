"""Confirm, shrink and deduplicate suspects, on threads, while the campaign goes on.

Suspects with one symptom are taken in the order of their cases, so the findings do not depend on timing.
"""

import time
from binascii import crc32
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from math import inf
from typing import NamedTuple

from flyology_sim.fuzz.store import Finding, Progress, Reproducer, Suspect
from flyology_sim.fuzz.trials import (
    SECOND_CHANCE,
    AnyCase,
    Target,
    Trial,
    bounded,
    patience_for,
    side_by_side,
)
from flyology_sim.hosts.posix_signals import interrupts

THREADS = 8  # they mostly wait
RERUNS = 3  # for a fault that needs a race
MOST_PER_SYMPTOM = 8
MOST_SHRINKING_RUNS = 400


class _OutOfTime(Exception):
    pass


class _Confirmed(NamedTuple):
    case: AnyCase
    trial: Trial
    shrunk: bool


class Triage:
    """Only the thread that made it touches `progress`. `patience_s` grows when a silence proves to end."""

    def __init__(
        self, target: Target, progress: Progress, hang_s: float, keep: Callable[[Reproducer, Trial], None]
    ) -> None:
        self._target, self._progress, self._hang_s, self._keep = target, progress, hang_s, keep
        self._pool = ThreadPoolExecutor(THREADS)
        self._running: dict[str, tuple[Suspect, Future[_Confirmed | None]]] = {}
        self._stopping = False
        self.patience_s = min(target.patience_s, hang_s)
        self.shrinks_until = inf

    def advance(self, wait_s: float = 0.0) -> bool:
        """Keep what is confirmed, and start on what waits. False when nothing is under way."""
        wait([future for _, future in self._running.values()], wait_s, FIRST_COMPLETED)
        with interrupts.held():
            for suspect, future in list(self._running.values()):
                if future.done():
                    del self._running[suspect.symptom]
                    with suppress(_OutOfTime, CancelledError):
                        self._conclude(suspect, future.result())
            progress = self._progress
            progress.suspects = [suspect for suspect in progress.suspects if not self._is_explained(suspect)]
            for suspect in progress.suspects if time.time() < self.shrinks_until else ():
                if suspect.symptom not in self._running:
                    self._running[suspect.symptom] = suspect, self._pool.submit(self._confirm, suspect.case)
        return bool(self._running)

    def close(self) -> None:
        """A fault that is confirmed is kept as far as it has been shrunk. The rest stay suspects."""
        self._stopping, self.shrinks_until = True, 0.0
        self._pool.shutdown(cancel_futures=True)
        self.advance()

    def _is_explained(self, suspect: Suspect) -> bool:
        known = self._progress.explained.get(suspect.symptom, [])
        return len(known) >= MOST_PER_SYMPTOM or any(traits <= suspect.traits for traits in known)

    def _conclude(self, suspect: Suspect, confirmed: _Confirmed | None) -> None:
        progress = self._progress
        if confirmed is None:
            progress.unconfirmed += 1
            progress.silences.discard(suspect.symptom)
        else:
            case, trial, shrunk = confirmed
            verdict, identity = trial.verdict, repr((trial.family, sorted(trial.traits)))
            name = f"{verdict.judgement.replace(' ', '-')}-{crc32(identity.encode()):08x}"
            finding = Finding(
                name, verdict.judgement, verdict.message, verdict.expected, self._target.describe(case),
                suspect.number, shrunk, round(progress.seconds, 1),
            )  # fmt: skip
            same = next((other for other in progress.findings if other.name == name), None)
            if same is None or (not shrunk, finding.number) < (not same.shrunk, same.number):
                finding.after_s = (same or finding).after_s
                self._keep(Reproducer(finding, self._target.exact(case)), trial)
                others = (other for other in progress.findings if other is not same)
                progress.findings = sorted([*others, finding], key=lambda each: each.number)
            progress.explained.setdefault(suspect.symptom, []).append(trial.traits & suspect.traits)
        progress.suspects.remove(suspect)

    def _run(self, case: AnyCase, patience_s: float) -> Trial:
        found = side_by_side(
            lambda _, clock: bounded(self._target, case, clock, patience_s), [case], lambda: self._stopping
        )
        if not found:
            raise _OutOfTime
        return found[0]

    def _confirm(self, case: AnyCase) -> _Confirmed | None:
        reruns = (self._run(case, min(SECOND_CHANCE * self.patience_s, self._hang_s)) for _ in range(RERUNS))
        first = next((trial for trial in reruns if trial.verdict.failed or not self._note_pace(trial)), None)
        if first is None or not first.verdict.failed:
            return None
        whole = _Confirmed(first.instead or case, first, False)
        least = self._shrink(whole)
        # The long wait that makes a silence a hang is spent once, on the least case.
        for candidate in [least, whole][: 1 + (least.case != whole.case)]:
            if not candidate.trial.timed_out:
                return candidate
            trial = self._run(candidate.case, self._hang_s)
            if trial.verdict.failed:
                return candidate._replace(case=trial.instead or candidate.case, trial=trial)
            self._note_pace(trial)
        return None

    def _note_pace(self, trial: Trial) -> bool:
        """False if the target was slower than has been allowed for, which explains a suspect."""
        allowed_s = self.patience_s
        if trial.slowest_s > allowed_s:
            self.patience_s = min(patience_for(trial.slowest_s), self._hang_s)
        return trial.slowest_s <= allowed_s

    def _shrink(self, whole: _Confirmed) -> _Confirmed:
        least, tried = whole, {whole.case: True}

        def still_fails(case: AnyCase) -> bool:
            nonlocal least
            if time.time() >= self.shrinks_until or len(tried) > MOST_SHRINKING_RUNS:
                raise _OutOfTime
            if case not in tried:
                trial = self._run(case, self.patience_s)
                if trial.timed_out and not least.trial.timed_out:  # the machine may have stood still
                    trial = self._run(case, min(SECOND_CHANCE * self.patience_s, self._hang_s))
                tried[case] = trial.repeats(least.trial)
                if tried[case]:
                    least = _Confirmed(trial.instead or case, trial, False)
                return tried[case]
            return False

        with suppress(_OutOfTime):
            self._target.shrink(whole.case, still_fails)
            return least._replace(shrunk=True)
        return least
