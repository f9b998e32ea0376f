"""The bugs of buggy_agent.py, each with the steps that it needs and no others."""

import sys
from pathlib import Path

AGENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("buggy_agent.py"))]

_LISTENING = ["Hello", "Provision", "Expect_Capability"]
_PREPARED = [*_LISTENING, "the listener"]
_CANARY = [*_PREPARED, "Start_Canary_Message"]
_ACTIVE = [*_CANARY, "Promote_Message"]

# Where more than one step would do, it is given as "...".
BUGS = {
    # A particular value, and three or more steps
    "epoch-32-bits": [f"topology_epoch = {2**32}", *_CANARY],
    "digest-as-text": ["digest = ...", *_CANARY],
    "shadow-uncompensated": ["role = Shadow", *_CANARY, "Cancel_Message"],
    "fenced-commit": ["role = Fenced", *_CANARY, "Commit_Message"],
    "cancel-active-exit": ["role = Active_Only", *_ACTIVE, "Cancel_Message"],
    "signed-candidate": [f"candidate = {2**63}", *_ACTIVE, "..."],
    "full-cancel": [*_CANARY, "Cancel_Message (payload of 2,048 bytes)"],
    "drain-of-255": [*_ACTIVE, "Drain_Message (payload of 255 bytes)"],
    "sequence-16-bits": [*_CANARY, "... (sequence xor ...)"],
    "split-inside-length": [*_CANARY, "... (split at 41)"],
    "promote-200": [*_CANARY, "Promote_Message (200 times)"],
    "reply-sequence-8-bits": [*_CANARY, "Promote_Message (251 times)"],
    # The rest
    "long-hello": ["Hello (payload of 1,001 bytes)"],
    "upgrade-as-float": ["upgrade = ...", "Hello (upgrade ...)"],
    "last-reserved-byte": [*_PREPARED, "Cancel_Message (reserved_tail xor 0x1)"],
    "obeys-repeated-promote": [*_ACTIVE, "Promote_Message (sequence -1)"],
    "drops-second-frame": [*_CANARY, "Promote_Message (in one write with the next)", "..."],
    "poison-exits-0-when-active": [*_ACTIVE, "..."],
    "lingers-after-second-start": [*_CANARY, "Start_Canary_Message"],
    "pipe-crashes": [*_LISTENING, "descriptor Not_A_Socket"],
}
