"""Run the conformance suite on a real agent."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.payloads import Provision, failure_text
from flyology_scapy.protocol.wire import Kind
from flyology_scapy.text import shown
from flyology_sim.conform.cases import DEFAULT_PROVISION, IMPATIENT_PROMOTION, UPGRADE, Case, all_cases
from flyology_sim.conform.examination import Examined, examine
from flyology_sim.conform.oracle import Judgement, Verdict
from flyology_sim.hosts.posix import PosixHost
from flyology_sim.hosts.posix_clock import RealClock
from flyology_sim.hosts.posix_process import resolve_command
from flyology_sim.hosts.posix_signals import interrupts
from flyology_sim.kernel.core import NS_PER_S
from flyology_sim.peers.script import PATIENCE_S

JOBS_PER_CORE = 4  # a case mostly waits
MAXIMUM_JOBS = 64  # each holds five descriptors
HANGS_TO_CONFIRM = 3  # a hang is tried again, until this many have proved real

Status = Literal["passed", "note", "failed", "known", "skipped"]
STATUSES: dict[Status, str] = {
    "failed": "failed",
    "known": "failed as known",
    "passed": "passed",
    "note": "passed with a note",
    "skipped": "skipped",
}


class Result(NamedTuple):
    """`known` is a failure that was listed as known. A `skipped` case was not run, and `message` says why."""

    case: Case
    status: Status
    message: str = ""
    examined: Examined | None = None
    seconds: float = 0.0


class Conformance(NamedTuple):
    """`patience_s` is the silence that counted as a hang. `fixed` has the known failures that now pass."""

    provision: Provision
    results: list[Result]
    patience_s: float
    fixed: list[str]
    seconds: float

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def totals(self) -> Counter[Status]:
        return Counter(result.status for result in self.results)


def matches(case_id: str, patterns: Iterable[str]) -> bool:
    """A pattern is an id with shell wildcards, or a state, or the start of an id up to its colon."""
    return any(fnmatchcase(case_id, p) or fnmatchcase(case_id, p + "[/:]*") for p in patterns)


def select_cases(provision: Provision = DEFAULT_PROVISION, select: Sequence[str] = ()) -> list[Case]:
    cases = all_cases(provision)
    _refuse_idle(select, cases)
    return [case for case in cases if not select or matches(case.id, select)]


def _refuse_idle(patterns: Sequence[str], cases: Sequence[Case]) -> None:
    for pattern in patterns:
        if not any(matches(case.id, [pattern]) for case in cases):
            raise FlysharkError(f"no case matches '{pattern[:200]}'; see 'flyshark conform --list'")


def conform(
    argv: Sequence[str | os.PathLike[str]],
    provision: Provision = DEFAULT_PROVISION,
    *,
    select: Sequence[str] = (),
    known: Sequence[str] = (),
    timeout_s: float = PATIENCE_S,
    jobs: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Conformance:
    """A hang is `timeout_s` of silence.

    Raises FlysharkError if the agent cannot be started, or rejects the provision.
    """
    everything, chosen = all_cases(provision), select_cases(provision, select)
    _refuse_idle(known, everything)
    jobs = jobs or min(JOBS_PER_CORE * (os.cpu_count() or 1), MAXIMUM_JOBS // 2)
    suite = _Suite(
        resolve_command(argv), provision, timeout_s, jobs, lambda done: progress(done, len(chosen))
    )
    began_ns = suite.clock.start_ns()
    with interrupts.unwinding(), suite.clock.kernel:
        suite.clock.run(suite.run({case.id: case for case in everything}, chosen))
    wanted = {case.id for case in chosen}
    if any(suite.results[case.id].status == "skipped" for case in chosen):
        wanted.add(UPGRADE)  # it is the reason
    results = [suite.results[case.id] for case in everything if case.id in wanted]
    listed = {result.case.id: result.status for result in results if matches(result.case.id, known)}
    fixed = [case_id for case_id, status in listed.items() if status == "passed" and case_id in known]
    results = [r._replace(status="known") if listed.get(r.case.id) == "failed" else r for r in results]
    seconds = (suite.clock.start_ns() - began_ns) / NS_PER_S
    return Conformance(provision, results, timeout_s, fixed, seconds)


class _Suite:
    def __init__(
        self,
        argv: list[str],
        provision: Provision,
        patience_s: float,
        jobs: int,
        progress: Callable[[int], object],
    ) -> None:
        self.argv, self._provision, self._patience_s = argv, provision, patience_s
        self._jobs, self._progress = jobs, progress
        self.clock = RealClock()
        self.results: dict[str, Result] = {}
        self._hangs = 0

    async def run(self, cases: dict[str, Case], chosen: list[Case]) -> None:
        """A healthy upgrade comes first, and shows which states can be reached."""
        await self._run_all([cases[UPGRADE]])
        upgrade = self._examined(UPGRADE)
        self._refuse_rejection(upgrade)
        verdict = upgrade.verdict
        reached = verdict.matched
        if verdict.judgement is Judgement.NOT_READY:  # legal, but half of the suite would go untested
            reached = cases[IMPATIENT_PROMOTION].reached_after
            judgement, message = Judgement.REFUSED_VALID, verdict.message
            if not upgrade.reaction.exit:
                judgement = Judgement.HANG
                message = "neither became ready nor withdrew after Start_Canary_Message"
            self._overrule(UPGRADE, Verdict(judgement, message, reached, None, "Ready_Message"))
        for case in chosen:
            if case.reached_after > reached and case.id != UPGRADE:
                why = f"the state cannot be reached, as {UPGRADE} failed on the way"
                self.results[case.id] = Result(case, "skipped", why)
        await self._run_all([case for case in chosen if case.id not in self.results])

    def _examined(self, case_id: str) -> Examined:
        examined = self.results[case_id].examined
        assert examined
        return examined

    def _overrule(self, case_id: str, failure: Verdict) -> None:
        examined = self._examined(case_id)._replace(verdict=failure)
        self.results[case_id] = self.results[case_id]._replace(
            status="failed", message=failure.message, examined=examined
        )

    def _refuse_rejection(self, examined: Examined) -> None:
        frames = [reply.frame for reply in examined.reaction.replies]
        last = frames[1] if len(frames) == 2 and examined.verdict.matched == 1 else None
        if last and last.kind is Kind.Failure_Message:
            signature, schema, epoch, _, role = self._provision
            raise FlysharkError(
                f"the agent rejects the provision (signature {signature}, schema {schema}, epoch {epoch}, "
                f'{role.name}): "{shown(failure_text(last.payload))}"; give one that it takes, with '
                "--signature, --schema, --epoch, --digest and --role, or --provision-from CAPTURE"
            )

    async def _run_all(self, cases: list[Case]) -> None:
        waiting = deque(cases)

        async def work() -> None:
            while waiting:
                case = waiting.popleft()
                self.results[case.id] = await self._run_one(case)
                self._progress(len(self.results))

        context = self.clock.kernel.context("cases")
        for worker in [context.spawn(work()) for _ in range(min(self._jobs, len(cases)))]:
            await worker

    async def _run_one(self, case: Case) -> Result:
        began_ns = self.clock.start_ns()
        examined = await self._examine(case)
        if examined.verdict.judgement is Judgement.HANG and self._hangs < HANGS_TO_CONFIRM:
            examined = await self._examine(case)  # the whole machine may have stood still
            self._hangs += examined.verdict.judgement is Judgement.HANG
        verdict = examined.verdict
        status: Status = "failed" if verdict.failed else "note" if verdict.is_note else "passed"
        return Result(case, status, verdict.message, examined, (self.clock.start_ns() - began_ns) / NS_PER_S)

    async def _examine(self, case: Case) -> Examined:
        with PosixHost(self.argv, self.clock) as host:
            listener = host.listen()
            if case.client:
                host.connect(0)
            examined = await examine(
                host, case.steps, case.authority, self._provision, self._patience_s, listener=listener
            )
        if examined.verdict.failed or all(client.outcome == "waiting" for client in host.journal.clients):
            return examined
        message = "took a client from the listener before Start_Canary_Message admitted it"
        matched = examined.verdict.matched
        return examined._replace(verdict=Verdict(Judgement.ACCEPTED_INVALID, message, matched))
