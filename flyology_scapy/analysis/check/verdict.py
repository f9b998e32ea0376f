"""A verdict on a transaction, and the wording that all verdicts share."""

import signal
from typing import NamedTuple

from flyology_scapy.analysis.check.channel import Breach, awaited
from flyology_scapy.analysis.check.image import Image, Refusal
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.capture.events import Killer
from flyology_scapy.protocol.conversation import State
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Compensation, Kind, Sender
from flyology_scapy.text import shown

# Two steps of one operation, with no wait between them, are closer than this even under strace.
PROMPT_S = 0.05
# The coordinator's reaper learns of an exit within this time. Until then, operations count on the dead image.
REAPING_S = 0.0005

_SIGNAL_NAMES = {int(member): member.name for member in signal.Signals}


class Verdict(NamedTuple):
    phases: frozenset[Phase]
    cause: str
    place: Place
    during: Phase
    culprit: Image | None = None  # set when the upgrade failed or may have
    compensation: Compensation | None = None  # where it is not what the channel last showed
    warnings: tuple[tuple[Place, Breach], ...] = ()

    def warning(self, place: Place, breach: Breach) -> "Verdict":
        return self._replace(warnings=(*self.warnings, (place, breach)))


def only(*phases: Phase) -> frozenset[Phase]:
    return frozenset(phases)


def is_prompt(earlier: Place, later: Place) -> bool | None:
    """Whether nothing was waited for in between; None without a fine enough clock."""
    seconds = later.seconds_since(earlier)
    return None if seconds is None else seconds < PROMPT_S


def is_before_reaping(death: Place, later: Place) -> bool:
    seconds = later.seconds_since(death)
    return later < death or (seconds is not None and seconds < REAPING_S)


def send_may_have_failed(image: Image) -> bool:
    """No record shows a failed send. Its only trace is a lane closed before its image can have been reaped.

    Polling for snapshots closes it nearly as soon, so the operator must also have been going on at once.
    """
    if not (image.died and image.closed) or image.orphaned:
        return False
    if image.closed < (image.exited or image.died):
        return True
    answered = image.sent.get(Kind.Ready_Message) or image.sent.get(Kind.Prepared_Message) or image.first
    return bool(is_prompt(answered, image.died)) and is_before_reaping(
        image.exited or image.died, image.closed
    )


def after(earlier: Place, later: Place) -> str:
    seconds = later.seconds_since(earlier)
    return "" if seconds is None else f" after {duration(seconds)}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def said(image: Image) -> str:
    if image.failure is None:
        return ""
    return f'"{shown(image.failure.payload)}"' if image.failure.payload else "a failure with no text"


def refused(image: Image, refusal: Refusal, who: str) -> str:
    return refusal.breach.message if refusal.breach else f"{who} reported {said(image)}"


def how_it_ended(image: Image) -> str:
    """A predicate, for an image that ended unasked."""
    if image.exit and image.exit.signal:
        ending = f"was killed by {_SIGNAL_NAMES.get(image.exit.signal, f'signal {image.exit.signal}')}"
    elif image.exit:
        ending = f"exited with {image.exit.code}"
    elif image.died:
        ending = "closed its control lane"
    else:
        return f"reported {said(image)}" if image.failure else "is gone"
    return f"reported {said(image)} and {ending}" if image.failure else ending


def waiting_for(image: Image) -> str:
    return awaited(image.state, Sender.Agent)


def may_have_died(image: Image) -> bool:
    """The coordinator let go of an image, and the recorder could not see whether it had died first."""
    if image.exit is None:
        return not image.sees_exits
    return image.exit.killer is Killer.Unknown and image.gone == image.exited


def death_of_active(image: Image, continued: bool) -> tuple[Place, bool] | None:
    """Where an undrained active image ended, and whether it is certain that it ended unasked.

    A coordinator lets go of its active image only when it finds it dead, or when it is itself finished.
    """
    if image.lingers and not (image.drains or image.orphaned):
        return (
            (image.gone, continued or image.gone != image.closed or not image.was_killed)
            if image.gone
            else None
        )
    if image.drains or image.orphaned or image.state is State.Drained:
        return None
    if image.died or image.failure:
        return image.gone or image.last_reply, True
    if image.gone and (continued or may_have_died(image)):
        return image.gone, continued
    return None
