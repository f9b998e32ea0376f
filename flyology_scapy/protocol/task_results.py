"""How a task ended, as Flyology.Task_Results keeps it."""

from enum import IntEnum
from typing import NamedTuple

EXCEPTION_NAME_CAPACITY = 96
EXCEPTION_MESSAGE_CAPACITY = 128


class ObservationStatus(IntEnum):
    Not_Terminal = 0
    Terminal = 1


class ExitCause(IntEnum):
    Normal_Completion = 1
    Unhandled_Exception = 2
    Abnormal_Completion = 3


class TaskResult(NamedTuple):
    """The exception fields are empty unless the cause is Unhandled_Exception."""

    cause: ExitCause
    exception_name: bytes = b""
    message: bytes = b""
    name_truncated: bool = False
    message_truncated: bool = False

    @classmethod
    def raised(cls, exception_name: bytes, message: bytes) -> "TaskResult":
        """Both are cut by bytes, even inside a character, and the name is upper case."""
        return cls(
            ExitCause.Unhandled_Exception,
            exception_name.upper()[:EXCEPTION_NAME_CAPACITY],
            message[:EXCEPTION_MESSAGE_CAPACITY],
            len(exception_name) > EXCEPTION_NAME_CAPACITY,
            len(message) > EXCEPTION_MESSAGE_CAPACITY,
        )
