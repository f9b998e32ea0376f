"""The coordinator, with the control flow of Flyology's. Its hazards are kept, to predict the real one."""

from contextlib import suppress
from typing import NamedTuple

from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import (
    COORDINATOR_FAILURE_LIMIT,
    Provision,
    failure_text,
)
from flyology_scapy.protocol.policy import PROMOTION_COMMITTED, TERMINAL, TRANSITIONS, Command, Phase
from flyology_scapy.protocol.wire import DIGEST_LENGTH, U64_MAX, Compensation, Kind, Sender
from flyology_sim.exceptions import (
    AdaError,
    IdentityExhausted,
    InvalidPhase,
    OperationCancelled,
    ProgramError,
    StaleAuthority,
    UpgradeError,
)
from flyology_sim.hosts.interface import Host, Process
from flyology_sim.hosts.journal import Transition
from flyology_sim.images import DEFAULT_TIMEOUT_S, Image
from flyology_sim.kernel.core import NEVER, NS_PER_S
from flyology_sim.kernel.waiting import Token
from flyology_sim.peers.channel import check_cancelled, decode_payload, encode_payload
from flyology_sim.peers.slot import Slot, refuse_failure

_WITHDRAWING_PHASES = (Phase.Revoking_Admission, Phase.Draining_Candidate, Phase.Compensating)
_BY_POLICY = {key: Transition(*key, after) for key, after in TRANSITIONS.items()}
_CLOSED = b"process-generation coordinator is closed"


class Snapshot(NamedTuple):
    initialized: bool
    phase: Phase
    authority: Authority
    has_active: bool
    active_generation: int
    has_candidate: bool
    candidate_ready: bool
    candidate_admitted: bool
    compensation: Compensation
    rollback_available: bool
    desired_epoch: int
    desired_digest: bytes
    failure: bytes


class Coordinator:
    """Each operation has one deadline for all its steps. A negative timeout means none."""

    def __init__(self, host: Host, first: Authority) -> None:
        """`first` is the authority that the first transaction will get."""
        self._host, self._kernel = host, host.kernel
        self._listener = host.listen()
        self._slots = Slot(host), Slot(host)
        self._active = self._candidate = self._slots[0]
        self._next = self.authority = first
        self._phase = Phase.Stable
        self._initialized = True
        self._has_active = self._has_candidate = self._ready = self._admitted = False
        self._active_generation = first.candidate
        self._compensation = Compensation.Not_Required
        self._retained: tuple[Image, Provision] | None = None
        self._desired = 1, bytes(DIGEST_LENGTH)
        self._failure = b""

    @property
    def active_process(self) -> Process | None:
        return self._active.process if self._has_active else None

    @property
    def candidate_process(self) -> Process | None:
        return self._candidate.process if self._has_candidate else None

    @property
    def _free_slot(self) -> Slot:
        return self._slots[self._has_active and self._active is self._slots[0]]

    async def snapshot(self) -> Snapshot:
        """Not a mere look: it first reconciles images that have exited, which may kill the candidate."""
        await self._reconcile()
        return Snapshot(
            self._initialized, self._phase, self.authority, self._has_active, self._active_generation,
            self._has_candidate, self._ready, self._admitted, self._compensation, self._retained is not None,
            *self._desired, self._failure,
        )  # fmt: skip

    async def start_upgrade(
        self,
        image: Image,
        provision: Provision,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        token: Token | None = None,
    ) -> Authority:
        deadline_ns = self._kernel.deadline(timeout_s)
        await self._reconcile()
        check_cancelled(token)
        slot = await self._open_transaction(provision)
        try:
            await slot.spawn(image, provision, self.authority)
            check_cancelled(token)
            slot.adopt()
            self._apply(Command.Candidate_Started)
            await slot.channel.send(Kind.Hello)
            await slot.expect(Kind.Acknowledgment, deadline_ns, token)
            check_cancelled(token)
            await slot.channel.send(Kind.Provision, encode_payload(provision))
            await slot.channel.send(Kind.Expect_Capability)
            await slot.expect(Kind.Capability_Ready, deadline_ns, token)
            check_cancelled(token)
            slot.send_listener(self._listener)
            await slot.expect(Kind.Capability_Adopted, deadline_ns, token)
            slot.check_proof(await slot.expect(Kind.Prepared_Message, deadline_ns, token))
            check_cancelled(token)
            self._apply(Command.Candidate_Prepared)
        except OperationCancelled:
            self._apply(Command.Cancel_Upgrade)
            await self._discard_candidate()
            self._apply(Command.Candidate_Stopped)
            raise
        except AdaError as error:
            raise await self._abandon(error) from error
        return self.authority

    async def begin_canary(
        self, authority: Authority, timeout_s: float = DEFAULT_TIMEOUT_S, token: Token | None = None
    ) -> None:
        deadline_ns = self._kernel.deadline(timeout_s)
        await self._enter(authority)
        check_cancelled(token)
        if self._phase is not Phase.Prepared:
            raise InvalidPhase(b"candidate is not prepared")
        self._apply(Command.Start_Canary)
        self._admitted, self._compensation = True, Compensation.Compensation_Pending
        slot = self._candidate
        try:
            await slot.channel.send(Kind.Start_Canary_Message)
            frame = await slot.next_frame(deadline_ns, b"candidate readiness deadline expired", token)
            check_cancelled(token)
            if frame.kind is Kind.Admission_Revoked_Message:
                raise await self._follow_recovery(deadline_ns)
            if frame.kind is not Kind.Ready_Message:
                refuse_failure(frame)
                raise UpgradeError(b"candidate returned an invalid readiness response")
            slot.check_proof(frame)
            self._ready, self._compensation = True, Compensation.Not_Required
        except AdaError as error:
            if self._phase not in (*_WITHDRAWING_PHASES, *TERMINAL):
                with suppress(AdaError):  # after a timeout, this Cancel has no time left
                    await self.cancel(authority, self._remaining_s(deadline_ns))
            raise await self._abandon(error) from None

    async def cancel(self, authority: Authority, timeout_s: float = DEFAULT_TIMEOUT_S) -> Compensation:
        deadline_ns = self._kernel.deadline(timeout_s)
        await self._enter(authority)
        was_canary = self._phase is Phase.Canary
        if not was_canary and self._phase is not Phase.Prepared:
            raise InvalidPhase(b"candidate cannot be cancelled in this phase")
        self._apply(Command.Cancel_Upgrade)
        if was_canary:
            self._compensation = Compensation.Compensation_Pending
        slot = self._candidate
        try:
            await slot.channel.send(Kind.Cancel_Message)
            if was_canary:
                await self._await_revocation(deadline_ns)
                await self._follow_withdrawal(deadline_ns)
            else:
                await slot.expect(Kind.Acknowledgment, deadline_ns)
                self._apply(Command.Candidate_Stopped)
            await slot.wait_and_release(deadline_ns)
        except AdaError as error:
            raise await self._abandon(error) from error
        self._forget_candidate()
        return self._compensation

    async def promote(self, authority: Authority, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        deadline_ns = self._kernel.deadline(timeout_s)
        await self._enter(authority)
        if self._phase is not Phase.Canary or not self._ready:
            raise InvalidPhase(b"candidate is not ready for promotion")
        if self._has_active:
            self._retained = self._active.image, self._active.provision
        self._apply(Command.Promote_Upgrade)
        try:
            await self._candidate.channel.send(Kind.Promote_Message)
            await self._candidate.expect(Kind.Acknowledgment, deadline_ns)
            self._apply(Command.Previous_Drain_Started)
            if self._has_active:
                await self._active.drain(deadline_ns)
        except AdaError as error:  # either image may be serving, so neither is killed
            self._record_failure(error.message)
            self._apply(Command.Require_Rollback)
            raise UpgradeError(error.message) from error
        self._apply(Command.Previous_Drained)
        self._active, self._has_active, self._active_generation = self._candidate, True, authority.candidate
        self._forget_candidate()
        self._apply(Command.Commit_Finished)

    async def start_initial(
        self,
        image: Image,
        provision: Provision,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        token: Token | None = None,
    ) -> Authority:
        deadline_ns = self._kernel.deadline(timeout_s)
        authority = await self.start_upgrade(image, provision, timeout_s, token)
        await self.begin_canary(authority, self._remaining_s(deadline_ns), token)
        if token is not None and token.requested:
            await self.cancel(authority, self._remaining_s(deadline_ns))
            check_cancelled(token)
        await self.promote(authority, self._remaining_s(deadline_ns))
        return authority

    async def rollback_to_previous(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> Authority:
        deadline_ns = self._kernel.deadline(timeout_s)
        await self._reconcile()
        if not self._initialized:
            raise ProgramError(_CLOSED)
        if self._retained is None:
            raise InvalidPhase(b"no previous image artifact is retained")
        if self._phase not in (Phase.Completed, Phase.Rollback_Required):
            raise InvalidPhase(b"rollback requires a completed or uncertain promotion")
        newest = self._candidate if self._has_candidate else self._active if self._has_active else None
        forward = (newest.image, newest.provision) if newest else None
        for slot in self._slots:
            await self._retire(slot, deadline_ns)
        self._has_active = self._has_candidate = False
        self._become_stable()
        try:
            authority = await self.start_initial(*self._retained, self._remaining_s(deadline_ns))
        except AdaError:
            self._assign(Phase.Rollback_Required)
            raise
        self._retained = forward
        return authority

    async def shutdown(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        if not self._initialized:
            return
        await self._reconcile()
        errors = [await self._retire(slot, self._kernel.deadline(timeout_s)) for slot in self._slots]
        self._listener.close()
        self._initialized = self._has_active = self._has_candidate = False
        self._assign(Phase.Stable)
        if error := errors[0] or errors[1]:
            raise UpgradeError(error.message) from error

    async def finalize(self) -> None:
        """Go out of scope with no Shutdown: every image is killed, and none is drained."""
        for slot in self._slots:
            await slot.clean_up()
        self._listener.close()
        self._initialized = self._has_active = self._has_candidate = False

    def skip_to(self, upgrade: int, candidate: int) -> None:
        """Give the next transaction these ids, as if others had used up the ones between."""
        self._next = Authority(self._next.coordinator, upgrade, candidate)

    def retain(self, image: Image) -> None:
        """Replace the image that a rollback will start, if one is retained."""
        if self._retained:
            self._retained = image, self._retained[1]

    async def _open_transaction(self, provision: Provision) -> Slot:
        if not self._initialized:
            raise ProgramError(_CLOSED)
        if self._has_candidate:
            raise InvalidPhase(b"an upgrade candidate is already owned")
        if self._phase in TERMINAL:
            self._become_stable()
        slot = self._free_slot
        await slot.clean_up()
        coordinator, upgrade, candidate = self._next
        if upgrade > U64_MAX or candidate > U64_MAX:
            raise IdentityExhausted(b"process-generation identity space is exhausted")
        self.authority, self._next = self._next, Authority(coordinator, upgrade + 1, candidate + 1)
        self._candidate, self._has_candidate = slot, True
        self._desired = provision.topology_epoch, provision.digest
        self._apply(Command.Start_Upgrade)
        return slot

    async def _await_revocation(self, deadline_ns: int) -> None:
        slot = self._candidate
        frame = await slot.next_frame(deadline_ns, b"candidate revocation deadline expired")
        if frame.kind is Kind.Ready_Message:  # it crossed the Cancel, which still wins
            slot.check_proof(frame)
            await slot.expect(Kind.Admission_Revoked_Message, deadline_ns)
        elif frame.kind is not Kind.Admission_Revoked_Message:
            refuse_failure(frame)
            raise UpgradeError(b"candidate returned an invalid revocation response")

    async def _follow_withdrawal(self, deadline_ns: int) -> None:
        """From Admission_Revoked to Cancelled."""
        self._admitted = False
        self._apply(Command.Admission_Revoked)
        await self._candidate.expect(Kind.Drained_Message, deadline_ns)
        self._apply(Command.Candidate_Drained)
        frame = await self._candidate.expect(Kind.Compensation_Message, deadline_ns)
        _, result = decode_payload(frame.kind, frame.payload)
        if not isinstance(result, Compensation):
            raise UpgradeError(b"invalid compensation result")
        self._compensation = result
        self._apply(Command.Compensation_Finished)

    async def _follow_recovery(self, deadline_ns: int) -> UpgradeError:
        """The agent failed readiness, and withdraws by itself before it says why."""
        self._apply(Command.Cancel_Upgrade)
        await self._follow_withdrawal(deadline_ns)
        frame = await self._candidate.channel.receive(deadline_ns)
        if frame.kind is not Kind.Failure_Message:
            raise UpgradeError(b"candidate recovery omitted its readiness failure")
        await self._candidate.wait_and_release(deadline_ns)
        self._forget_candidate()
        self._record_failure(failure_text(frame.payload))
        return UpgradeError(failure_text(frame.payload))

    async def _abandon(self, error: AdaError) -> AdaError:
        """End a failed transaction, and give what to raise. Ready and admitted stay as they were."""
        self._record_failure(error.message)
        if (self._phase, Command.Record_Failure) in _BY_POLICY:
            self._apply(Command.Record_Failure)
        await self._discard_candidate()
        return error if isinstance(error, OperationCancelled) else UpgradeError(error.message)

    async def _retire(self, slot: Slot, deadline_ns: int) -> AdaError | None:
        """Drain the image if it can still be reached; it is killed in any case."""
        failure = None
        if slot.occupied and slot.channel.is_open:
            try:
                await slot.drain(deadline_ns)
            except AdaError as error:
                failure = error
        await slot.clean_up()
        return failure

    async def _enter(self, authority: Authority) -> None:
        await self._reconcile()
        if authority != self.authority:
            raise StaleAuthority(b"upgrade command has stale coordinator authority")

    async def _reconcile(self) -> None:
        active_died = self._has_active and self._active.has_exited()
        if self._has_candidate and self._candidate.has_exited():
            if self._phase is Phase.Canary or self._phase in _WITHDRAWING_PHASES:
                self._compensation = Compensation.Compensation_Pending
            await self._discard_candidate()
            self._forget_candidate()
            self._record_failure(b"candidate image exited unexpectedly")
            self._assign(Phase.Rollback_Required if self._phase in PROMOTION_COMMITTED else Phase.Failed)
        if active_died:
            await self._active.clean_up()
            self._has_active = False
            self._record_failure(b"active image exited unexpectedly")
            if self._has_candidate:
                await self._discard_candidate()
                self._forget_candidate()
            self._assign(Phase.Rollback_Required if self._retained else Phase.Failed)

    async def _discard_candidate(self) -> None:
        if self._has_candidate:
            await self._candidate.clean_up()
            self._has_candidate = False

    def _forget_candidate(self) -> None:
        self._has_candidate = self._ready = self._admitted = False

    def _become_stable(self) -> None:
        self._assign(Phase.Stable)
        self._ready = self._admitted = False
        self._compensation, self._failure = Compensation.Not_Required, b""

    def _record_failure(self, message: bytes) -> None:
        self._failure = self._failure or message[:COORDINATOR_FAILURE_LIMIT]

    def _apply(self, command: Command) -> None:
        transition = _BY_POLICY[self._phase, command]
        self._phase = transition.after
        self._host.journal.add(0, transition, Sender.Coordinator)

    def _assign(self, phase: Phase) -> None:
        if phase is not self._phase:
            self._host.journal.add(0, Transition(self._phase, None, phase), Sender.Coordinator)
            self._phase = phase

    def _remaining_s(self, deadline_ns: int) -> float:
        return -1.0 if deadline_ns >= NEVER else max(0, deadline_ns - self._kernel.now_ns) / NS_PER_S
