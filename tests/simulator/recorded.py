"""The recordings' scripts, in the simulator's terms."""

import re

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.wire import Compensation, Kind, Role
from flyology_sim.images import (
    SITUATIONS,
    Await,
    HookFault,
    Image,
    Pause,
    Quit,
    Send,
    SendDescriptors,
    Shut,
)
from flyology_sim.scenarios.model import STARTS, Scenario, Step

CARRIED = {
    "listener": Carried.Listener,
    "tcp_not_listening": Carried.Not_Listening,
    "udp": Carried.Not_A_Stream,
    "pipe": Carried.Not_A_Socket,
}
NAMED_MODES = {
    0x07: "compensate-raises", 0xFE: "compensation-fails", 0x10: "prepare-raises", 0x20: "promoted-raises",
    0x21: "promoted-slow", 0x30: "server-never-drains", 0x31: "server-raises-draining",
    0x39: "server-drains-slowly", 0x32: "server-raises", 0x33: "server-returns",
    0x34: "server-raises-after-ready", 0xFB: "server-returns-after-ready", 0x35: "request-stop-raises",
    0x36: "ready-raises", 0x37: "ready-slow", 0x38: "ready-once", 0x3A: "ready-slow-raises",
    0x40: "killed-in-prepare", 0x41: "killed-in-run-server", 0x42: "killed-in-ready",
    0x43: "killed-in-request-stop", 0x44: "killed-in-promoted", 0x45: "killed-in-compensate",
    0x46: "killed-after-ready", 0x47: "killed-after-promotion", 0xF9: "never-ready", 0xFF: "never-ready",
    0xFC: "prepare-slow",
}  # fmt: skip
MODES = {
    **{mode: SITUATIONS[name] for mode, name in NAMED_MODES.items()},
    **{int(result): HookFault("compensate", result=result) for result in Compensation},
    0x11: HookFault("prepare", "raises", message=b"0123456789" * 300),
    0x12: HookFault(
        "prepare", "raises", message=b'caf\xe9 na\xefve \xff\x80 "quoted" back\\slash\t\n\x007 end'
    ),
    0x13: HookFault("prepare", "raises", message=b""),
    0x14: HookFault("prepare", "raises", message=("x" + "é" * 150).encode()),
    0x15: HookFault("prepare", "raises", 0.1, b"slow preparation failed"),
}


def script_step(row):
    match row:
        case {"send": "control", "hex": data}:
            return Send(bytes.fromhex(data))
        case {"send": "capability", "hex": marker, "fds": kinds}:
            return SendDescriptors(tuple(CARRIED[kind] for kind in kinds), bytes.fromhex(marker))
        case {"await": kind}:
            return Await(None if kind == "descriptor" else Kind[kind])
        case {"pause_ms": pause}:
            return Pause(pause / 1000)
        case {"shutdown_write": lane} | {"close": lane}:
            return Shut(lane)
        case {"exit": code}:
            return Quit(None if code == "SIGKILL" else code)
    raise ValueError(row)


def scenario_of(lines, stand_in=None):
    """A recorded script. The line `stand-in` makes the next image play that script."""
    steps, images, identity, settings = [], [], {"coordinator": 17}, {}
    script = None
    for line in lines:
        do, *words = line.split()
        given = dict(word.lstrip("-").split("=") for word in words if "=" in word)
        if do == "init":
            keys = {"id": "coordinator", "upgrade": "first_upgrade", "generation": "first_generation"}
            identity = {keys[key]: int(value) for key, value in given.items()}
        elif do == "agent":
            settings = {f"{key.replace('-', '_')}_s": float(value) for key, value in given.items()}
            settings["missing"] = words[0] == "./missing"
        elif do == "stand-in":
            script = stand_in
        elif do == "kill-image":
            steps.append(Step(f"kill_{given['which']}", seconds=0.15))
        else:
            token_s = int(given["token"]) / 1000 if "token" in given else None
            timeout_s, seconds = float(given.get("timeout", 30)), int(given.get("ms", 0)) / 1000
            step = Step(do, timeout_s=timeout_s, token_s=token_s, stale="stale" in given, seconds=seconds)
            if do in STARTS:
                mode, epoch = int(given.get("mode", "0"), 16), int(given.get("epoch", len(images) + 1))
                faults = (MODES[mode],) if mode else ()
                images.append(Image(f"image-{len(images) + 1}", faults, script=script, **settings))
                script = None
                digest, role = bytes([mode, epoch]).ljust(32, b"\0"), Role[given.get("role", "Canary_Safe")]
                step = step._replace(
                    image=images[-1].name, signature=0xF1, epoch=epoch, digest=digest, role=role
                )
            steps.append(step)
    return Scenario(tuple(steps), tuple(images), **identity)


def comparable(text):
    """Source locations and the operating system's words are not modelled."""
    if re.search(r"\.adb:\d+$|^cancellation was requested$", text):
        return "<cancelled>"
    return "<os>" if re.search(r"errno|Broken pipe|reset by peer", text) else text


def outcome_of(result):
    """A step's exception and snapshot, keyed as in the recordings."""
    snapshot = result.snapshot._asdict()
    snapshot |= snapshot.pop("authority")._asdict()
    del snapshot["desired_digest"]
    snapshot |= {key: snapshot[key].name for key in ("phase", "compensation")}
    snapshot["failure"] = snapshot["failure"].decode("latin-1")
    exception = {"name": result.exception, "message": result.message.decode("latin-1")}
    return recorded_outcome({"exception": exception if result.exception else None, "snapshot": snapshot})


def recorded_outcome(row):
    exception, snapshot = row["exception"], row["snapshot"]
    return {
        "exception": exception and (exception["name"], comparable(exception["message"])),
        **snapshot,
        "failure": comparable(snapshot["failure"]),
    }
