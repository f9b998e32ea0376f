"""Every rule that the checker knows. The ids are stable."""

from enum import IntEnum, StrEnum
from typing import NamedTuple

from flyology_scapy.protocol.conversation import LATE_REPLY
from flyology_scapy.protocol.wire import Status


class Severity(IntEnum):
    warning = 1  # a hazard, a late reply or a hole in the capture
    failure = 2  # an upgrade, an image or a coordinator failed, or may have
    error = 3  # something that no real peer sends


class Scope(StrEnum):
    """How much a rule must see. Wireshark's plugin has the first two."""

    frame = "frame"
    channel = "channel"
    capture = "capture"


class Rule(NamedTuple):
    id: str
    severity: Severity
    scope: Scope
    summary: str
    follows: bool = False  # an earlier error on the channel can cause this one, so it is then not reported


RULES: dict[str, Rule] = {}


def _rule(rule_id: str, severity: Severity, scope: Scope, summary: str, follows: bool = False) -> Rule:
    RULES[rule_id] = Rule(rule_id, severity, scope, summary, follows)
    return RULES[rule_id]


def _frame_error(rule_id: str, summary: str, follows: bool = False) -> Rule:
    return _rule(rule_id, Severity.error, Scope.frame, summary, follows)


def _channel_error(rule_id: str, summary: str, follows: bool = True) -> Rule:
    return _rule(rule_id, Severity.error, Scope.channel, summary, follows)


def _failure(rule_id: str, summary: str) -> Rule:
    return _rule(rule_id, Severity.failure, Scope.capture, summary)


def _warning(rule_id: str, summary: str, scope: Scope = Scope.capture) -> Rule:
    return _rule(rule_id, Severity.warning, scope, summary)


FRAME_RULES = {
    Status.Need_More_Data: _frame_error("frame.truncated", "The lane ended inside a frame.", follows=True),
    Status.Wrong_Length: _frame_error("frame.wrong_length", "Bytes follow the frame in its packet."),
    Status.Bad_Magic: _frame_error("frame.bad_magic", "The header does not begin with FLYU.", follows=True),
    Status.Unsupported_Version: _frame_error("frame.unsupported_version", "The version is not 1."),
    Status.Unknown_Message: _frame_error("frame.unknown_message", "The kind is not 1 to 19."),
    Status.Nonzero_Reserved: _frame_error("frame.nonzero_reserved", "A reserved header byte is not zero."),
    Status.Invalid_Identity: _frame_error("frame.invalid_identity", "A part of the authority is zero."),
    Status.Invalid_Sequence: _frame_error("frame.invalid_sequence", "The sequence number is zero."),
    Status.Oversized_Payload: _frame_error("frame.oversized_payload", "The payload is over 2,048 bytes."),
}
PAYLOAD_RULES = {
    Status.Wrong_Length: _frame_error("payload.wrong_length", "The payload has the wrong size for its kind."),
    Status.Nonzero_Reserved: _frame_error("payload.nonzero_reserved", "A provision's padding is not zero."),
    Status.Invalid_Value: _frame_error("payload.invalid_value", "A payload field is zero or out of range."),
}
STRAY_PAYLOAD = _frame_error("payload.unexpected", "A kind that has no payload carries one.")
WRONG_SENDER = _frame_error("sender.wrong", "The kind belongs to the other peer.")
UNUSED_KIND = _frame_error("sender.unused_kind", "Activate, Commit_Message or Shutdown_Message was sent.")

AUTHORITY_MISMATCH = _channel_error("authority.mismatch", "The authority is not the channel's.", False)
SEQUENCE_GAP = _channel_error("sequence.gap", "The sequence number is ahead of the count.")
SEQUENCE_REPEAT = _channel_error("sequence.repeat", "The sequence number was already used.")
UNEXPECTED_FRAME = _channel_error("order.unexpected", "No real peer sends this kind at this point.")
PROOF_MISMATCH = _channel_error("proof.mismatch", "The epoch or digest is not the one provisioned.")
HANDOFF_UNEXPECTED = _channel_error(
    "handoff.unexpected", "A descriptor was sent that nobody was waiting for."
)
HANDOFF_INVALID = _channel_error("handoff.invalid", "The handoff is not one byte F with one listener.", False)
HANDOFF_MISSING = _channel_error("handoff.missing", "The agent adopted a listener that was not sent.")
EXIT_STATUS = _rule(
    "exit.status",
    Severity.failure,
    Scope.channel,
    "The image finished its work, then exited with a code other than 0, which counts as a failure.",
    follows=True,
)
SECOND_CANDIDATE = _rule(
    "order.second_candidate", Severity.error, Scope.capture, "An upgrade began while another had a candidate."
)
PREVIOUS_NOT_DRAINED = _rule(
    "order.previous_not_drained",
    Severity.error,
    Scope.capture,
    "A promotion left the previous image serving.",
)

UPGRADE_FAILED = _failure("upgrade.failed", "The upgrade ended Failed.")
ROLLBACK_REQUIRED = _failure("upgrade.rollback_required", "The upgrade ended Rollback_Required.")
NOT_READY = _failure("upgrade.not_ready", "The upgrade was cancelled because the candidate failed readiness.")
UNCERTAIN = _failure(
    "upgrade.uncertain", "The upgrade may have failed: it does on some readings of the capture."
)
ACTIVE_DIED = _failure("active.died", "The active image ended, or gave up, without being drained.")
COORDINATOR_DIED = _failure("coordinator.died", "The coordinator's process ended while it had images.")
SERVICE_UNCERTAIN = _failure("active.uncertain", "The active image, or its coordinator, may have died.")
LOSS_OR_VIOLATION = _failure("order.uncertain", "Either a peer broke a rule, or the capture lacks a record.")
MISSING_UPGRADE = _failure("capture.missing_upgrade", "Upgrade ids were used that left no trace.")

LATE = _warning(LATE_REPLY, "A reply came after the coordinator had stopped waiting for it.", Scope.channel)
INCOMPLETE_COMPENSATION = _warning("compensation.incomplete", "A cancelled canary's effects were not undone.")
DRAIN_FAILED = _warning("drain.failed", "An image did not drain cleanly in a rollback or a shutdown.")
DRAIN_SKIPPED = _warning("drain.skipped", "The coordinator killed the active image without draining it.")
POISONED_SLOT = _warning(
    "hazard.poisoned_slot", "A slot is poisoned, or an image was killed with no Hello for that reason."
)
ROLLBACK_STARVED = _warning("hazard.rollback_starved", "A stuck image used up the rollback's deadline.")
PROMOTED_KILLED = _warning("hazard.promoted_killed", "The previous image's end got the promoted one killed.")
UNCOMPENSATED_CANARY = _warning("hazard.uncompensated_canary", "An admitted canary ended uncompensated.")
CANCEL_WITHOUT_TIME = _warning("hazard.cancel_without_time", "After a readiness timeout, Cancel got no time.")
HOLE = _warning("capture.hole", "The capture lacks something that was sent.", Scope.channel)
LATE_START = _warning("capture.late_start", "The capture begins in the middle of a channel.", Scope.channel)
UNREADABLE_EVENT = _warning("capture.unreadable_event", "An event's packet is damaged.", Scope.frame)
UNFINISHED = _warning("capture.unfinished", "The capture ends before a transaction has an outcome.")
PARTIAL = _warning("capture.partial", "The recording was made in a way that hides some failures.")

# These say that something may have failed, not that it did.
DOUBTS = frozenset({UNCERTAIN, SERVICE_UNCERTAIN, LOSS_OR_VIOLATION, MISSING_UPGRADE})
# These are left out for an image whose error accounts for them.
CONSEQUENCES = frozenset({ACTIVE_DIED, DRAIN_FAILED, POISONED_SLOT, HOLE})
