"""Captures that both views are tried on."""

from flyology_scapy.capture.batch import batched
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.protocol.wire import Kind
from tests.analysis.story import CANARY, DRAIN, GREET, PROMOTE, SERVING, Story
from tests.support import CAPTURES

STUCK = CAPTURES / "real" / "previous_fails_to_drain.pcapng"
RAISING = CAPTURES / "simulated" / "worker-raises-in-canary.pcapng"

MARKUP = "</script><img src=x onerror=alert(1)>[bold red]{{7*7}}[/][@click=app.quit]<!--"
HOSTILE = MARKUP + "\x1b[2J\x1b]0\x07\x9b\u202e"
HOSTILE_SHOWN = MARKUP + r"\x1b[2J\x1b]0\x07\x9b\u202e"


def written(path, records):
    write_capture(path, batched(records))
    return path


def hostile(folder):
    """The text is in the file's name, a task's name and message, and the Failure_Message."""
    story = Story()
    story.tell(f"{SERVING}; spawn 2; {CANARY}")
    story._task(HOSTILE)
    story._task(HOSTILE, raises=HOSTILE)
    story._frame(Kind.Failure_Message, HOSTILE)
    records = story.tell("exit 1; close")
    return written(folder / "<b>[red]\x1b[2J.pcapng", records)


def long_life(path, upgrades, failing):
    """`failing` gives the Failure_Message of some of the upgrades."""
    story, active = Story(), 1
    story.tell(SERVING)
    for upgrade in range(2, upgrades + 1):
        if upgrade in failing:
            story.tell(f"spawn {upgrade}; {GREET}; Failure '{failing[upgrade]}'; close; kill")
        else:
            story.tell(f"spawn {upgrade}; {PROMOTE}; on {active}; {DRAIN}")
            active = upgrade
    return written(path, story.records)
