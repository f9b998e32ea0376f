"""Records in forms that tests can compare, and what the tests of real processes share."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from flyology_scapy.capture.events import Close, Exit, Read, SendFailed, decode_event
from flyology_scapy.capture.source import Capture
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.wire import Kind, Status


def story(records):
    """(image, sender, frame or event), with the images numbered from 1 as they appear."""
    images = {}
    return [
        (
            images.setdefault(r.channel, len(images) + 1),
            r.sender,
            decode_event(r.data) if r.is_event else r.data,
        )
        for r in records
    ]


def by_image(rows):
    images = {}
    for image, sender, item in rows:
        images.setdefault(image, []).append((sender, item))
    return images


def without_reads(records):
    """Which reads get an event depends on how long they took."""
    return [r for r in records if not (r.is_event and isinstance(decode_event(r.data), Read))]


def outline(records, reads=False):
    """For each image, a line of words: > is from the coordinator, < from the agent."""
    return [
        " ".join("><"[sender] + _word(item) for sender, item in rows)
        for rows in by_image(story(records if reads else without_reads(records))).values()
    ]


def _word(item):
    if isinstance(item, bytes):
        status, frame = decode(item)
        return frame.kind.name.removesuffix("_Message") if status is Status.Decoded else status.name
    if isinstance(item, Exit):
        return f"Exit({item.code})" if not item.signal else f"Signal({item.signal},{item.killer.name})"
    if isinstance(item, Read):
        return item.reached.name
    if isinstance(item, SendFailed):
        return f"Unsent({Kind(item.kind).name.removesuffix('_Message') if item.kind else 'listener'})"
    return item.how.name if isinstance(item, Close) else type(item).__name__


def read_capture(path):
    return list(Capture(path).records())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited a minute in vain"
        time.sleep(0.01)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False


PEERS = [sys.executable, "-IS", str(Path(__file__).with_name("mock_peers.py"))]
PREPARATION = (
    ">Spawn >Hello <Acknowledgment >Provision >Expect_Capability <Capability_Ready >Descriptor "
    "<Capability_Adopted <Prepared"
)
PROMOTION = f"{PREPARATION} >Start_Canary <Ready >Promote <Acknowledgment"
WHOLE_LIFE = f"{PROMOTION} >Drain <Drained <Exit(0) >Closed"
