"""A capture for each rule: what happens, and any other rule that it must break with it."""

from flyology_scapy.capture.records import Recorder
from tests.analysis.story import CANARY, DRAIN, GREET, PREPARE, PROMOTE, SERVING, UPGRADED, story

REFUSED = "close; kill"
WITHDRAWN = "Cancel; Revoked; Drained; Compensation"
HANDOFF = f"spawn 1; {GREET}; Capability_Ready"

CASES = {
    "frame.truncated": "spawn 1; Hello; Ack cut=20; exit 1; close",
    "frame.wrong_length": f"spawn 1; Hello; Ack poke=48:0; {REFUSED}",
    "frame.bad_magic": f"spawn 1; Hello; Ack poke=0:0; {REFUSED}",
    "frame.unsupported_version": "spawn 1; Hello poke=5:2; exit 1; close",
    "frame.unknown_message": f"spawn 1; Hello; Ack poke=6:20; {REFUSED}",
    "frame.nonzero_reserved": f"spawn 1; Hello; Ack poke=47:1; {REFUSED}",
    "frame.invalid_identity": f"spawn 1; Hello; Ack poke=23:0; {REFUSED}",
    "frame.invalid_sequence": f"spawn 1; Hello; Ack poke=39:0; {REFUSED}",
    "frame.oversized_payload": f"spawn 1; Hello; Ack poke=40:9; {REFUSED}",
    "payload.wrong_length": f"{HANDOFF}; listener; Adopted; Prepared hex=00; {REFUSED}",
    "payload.nonzero_reserved": f"spawn 1; Hello; Ack; Provision poke=111:1; Expect; Failure bad; {REFUSED}",
    "payload.invalid_value": f"spawn 1; {CANARY}; {WITHDRAWN} hex=07; {REFUSED}",
    "payload.unexpected": f"spawn 1; {CANARY}; Promote; Ack hex=beef; {DRAIN}",
    "sender.wrong": f"spawn 1; Hello; Hello by=Agent; {REFUSED}",
    "sender.unused_kind": f"{SERVING}; Shutdown; Drained; exit 0; close",
    "authority.mismatch": f"spawn 1; Hello; Ack upgrade=2; {REFUSED}",
    "sequence.gap": f"spawn 1; {GREET}; Capability_Ready seq=3; {REFUSED}",
    "sequence.repeat": f"spawn 1; {GREET}; Capability_Ready seq=1; {REFUSED}",
    "order.unexpected": f"spawn 1; {GREET}; Ready; {REFUSED}",
    "proof.mismatch": f"spawn 1; {PREPARE}; Start; Ready poke=87:0; {WITHDRAWN}; exit 0",
    "handoff.unexpected": f"spawn 1; {GREET}; listener; Capability_Ready; Adopted; Prepared; {DRAIN}",
    "handoff.invalid": (
        f"{HANDOFF}; listener carried=Not_Listening; Failure 'socket is not listening'; {REFUSED}"
    ),
    "handoff.missing": f"{HANDOFF}; Adopted; listener; Prepared; {DRAIN}",
    "exit.status": f"{SERVING}; Drain; Drained; exit 3; close",
    "order.second_candidate": (
        f"spawn 1; {PREPARE}; spawn 2; {PREPARE}; on 1; Cancel; Ack; exit 0; close; on 2; {DRAIN}",
        *("capture.hole", "capture.late_start", "upgrade.uncertain"),
    ),
    "order.previous_not_drained": (
        f"{UPGRADED}; spawn 3; {PROMOTE}; spawn 4; {PREPARE}; Cancel; Ack; exit 0; close"
    ),
    "order.uncertain": f"{UPGRADED}; on 2; wait 1; Drain lost=1; Drained; exit 0; close",
    "upgrade.failed": f"spawn 1; {GREET}; Failure 'no such \x1b[31mschema <b>'; {REFUSED}",
    "upgrade.rollback_required": (
        f"{SERVING}; spawn 2; {CANARY}; Promote; Failure 'hook failed'; exit 1; close"
    ),
    "upgrade.not_ready": (
        f"spawn 1; {PREPARE}; Start; Revoked; Drained; Compensation; Failure late; exit 0; close"
    ),
    "upgrade.uncertain": f"spawn 1; {GREET}; wait 0.3; {REFUSED}",
    "active.died": f"{SERVING}; wait 1; crash; close",
    "active.uncertain": f"{SERVING}; wait 1; kill Unknown",
    "coordinator.died": f"{SERVING}; wait 1; close Process_Ended; exit 1",
    "order.late_reply": (
        f"spawn 1; {CANARY}; Promote; wait 0.3; Drain; Ack; {REFUSED}",
        "upgrade.rollback_required",
    ),
    "compensation.incomplete": f"spawn 1; {CANARY}; {WITHDRAWN} hex=05; exit 0; close",
    "drain.failed": f"{SERVING}; Drain; wait 0.4; Failure 'did not drain'; {REFUSED}",
    "drain.skipped": f"{SERVING}; wait 1; {REFUSED}",
    "hazard.poisoned_slot": (
        f"{SERVING}; spawn 2; {PREPARE}; Start; crash; close; spawn 3; kill",
        *("upgrade.failed", "upgrade.failed", "hazard.poisoned_slot"),
    ),
    "hazard.rollback_starved": (
        f"{UPGRADED}; on 2; Drain; wait 1; {REFUSED}; spawn 3; Hello; {REFUSED}",
        *("drain.failed", "upgrade.rollback_required"),
    ),
    "hazard.promoted_killed": (
        f"{SERVING}; spawn 2; {PROMOTE}; on 1; Drain; Failure no; exit 1; wait 0.2; close; on 2; {REFUSED}",
        "upgrade.rollback_required",
    ),
    "hazard.uncompensated_canary": f"spawn 1; {CANARY}; {DRAIN}",
    "hazard.cancel_without_time": (
        f"spawn 1; {PREPARE}; Start; wait 0.3; Cancel; {REFUSED}",
        "upgrade.failed",
    ),
    "capture.hole": f"spawn 1; {PREPARE}; Start; Ready lost=1; Promote; Ack; {DRAIN}",
    "capture.late_start": f"spawn 1; {PROMOTE}; {DRAIN}",
    "capture.unreadable_event": f"{SERVING}; garbled_event; {DRAIN}",
    "capture.unfinished": f"spawn 1; {GREET}",
    "capture.partial": f"{SERVING}; {DRAIN}",
    "capture.missing_upgrade": f"{SERVING}; spawn 4; {PROMOTE}; on 1; {DRAIN}",
}


def case(rule):
    """The records, and every rule that they break."""
    text, *others = (CASES[rule],) if isinstance(CASES[rule], str) else CASES[rule]
    records = story(
        text,
        Recorder.Tap
        if rule in ("capture.missing_upgrade", "active.uncertain", "order.uncertain")
        else Recorder.Strace,
    )
    return records[{"capture.late_start": 8, "capture.partial": 1}.get(rule, 0) :], [rule, *others]
