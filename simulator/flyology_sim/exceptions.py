"""Flyology's exceptions, under the names that GNAT reports."""

from flyology_scapy.protocol.payloads import AGENT_FAILURE_LIMIT
from flyology_scapy.text import wire_text

_COORDINATORS = "FLYOLOGY.PROCESS_GENERATIONS.COORDINATORS."
_TRANSPORT = "FLYOLOGY.PROCESS_GENERATIONS.TRANSPORT."
_HANDOFFS = "FLYOLOGY.IO.SOCKET_HANDOFFS."


class AdaError(Exception):
    """An exception occurrence. Its message is bytes, cut where GNAT cuts it."""

    name = ""

    def __init__(self, message: bytes = b"", name: str = "") -> None:
        self.message = message[:AGENT_FAILURE_LIMIT]
        self.name = name.upper() or self.name

    def __str__(self) -> str:
        return wire_text(self.message)


def name_and_message(error: Exception) -> tuple[bytes, bytes]:
    """Any exception as Ada would report it."""
    if isinstance(error, AdaError):
        return error.name.encode(), error.message
    return type(error).__name__.upper().encode(), str(error).encode(errors="backslashreplace")


def os_failure(action: str, error: OSError) -> bytes:
    return f"{action} failed (errno {error.errno})".encode()


class ProgramError(AdaError):
    name = "PROGRAM_ERROR"


class TaskingError(AdaError):
    name = "TASKING_ERROR"


class OperationCancelled(AdaError):
    name = "FLYOLOGY.CANCELLATION.OPERATION_CANCELLED"


class OperationError(AdaError):
    name = "FLYOLOGY.OPERATIONS.OPERATION_ERROR"


class CapacityError(AdaError):
    name = "FLYOLOGY.OPERATIONS.CAPACITY_ERROR"


class DeadlineExpired(AdaError):
    name = "FLYOLOGY.IO.TIMEOUT_ERROR"


class SpawnError(AdaError):
    name = "FLYOLOGY.SUBPROCESSES.SPAWN_ERROR"


class AgentError(AdaError):
    name = "FLYOLOGY.PROCESS_GENERATIONS.AGENTS.AGENT_ERROR"


class UpgradeError(AdaError):
    name = _COORDINATORS + "UPGRADE_ERROR"


class StaleAuthority(AdaError):
    name = _COORDINATORS + "STALE_AUTHORITY"


class InvalidPhase(AdaError):
    name = _COORDINATORS + "INVALID_PHASE"


class IdentityExhausted(AdaError):
    name = _COORDINATORS + "IDENTITY_EXHAUSTED"


class ProtocolError(AdaError):
    name = _TRANSPORT + "PROTOCOL_ERROR"


class SequenceError(AdaError):
    name = _TRANSPORT + "SEQUENCE_ERROR"


class TransportError(AdaError):
    name = _TRANSPORT + "TRANSPORT_ERROR"


class ValidationError(AdaError):
    name = _TRANSPORT + "VALIDATION_ERROR"


class HandoffProtocolError(AdaError):
    name = _HANDOFFS + "PROTOCOL_ERROR"


class HandoffValidationError(AdaError):
    name = _HANDOFFS + "VALIDATION_ERROR"


class HandoffSystemError(AdaError):
    name = _HANDOFFS + "OPERATING_SYSTEM_ERROR"
