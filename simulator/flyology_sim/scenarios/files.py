"""Scenarios as TOML files, and the bundled ones."""

import os
import tomllib
from difflib import get_close_matches
from pathlib import Path

import tomli_w

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, read_text, replacing
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import DIGEST_LENGTH, MAXIMUM_DESCRIPTORS
from flyology_sim.images import DescriptorFault, HookFault, Image, TaskFault
from flyology_sim.scenarios.model import FORMAT_VERSION, Doing, Scenario, Step
from flyology_sim.scenarios.tables import Mistake, choose, from_toml, to_toml

BUNDLED = Path(__file__).parent / "bundled"
MAXIMUM_FILE_BYTES = 16 << 20

_PROVISION_KEYS = ("image", "signature", "schema", "epoch", "digest", "role")
_ACTIONS_OF_ONE_HOOK = {"ready": ("never", "once"), "request_stop": ("stops_then_raises",)}
_ID_KEYS = ("upgrade", "generation")
_STEP_KEYS: dict[Doing, tuple[str, ...]] = {
    "start_initial": (*_PROVISION_KEYS, "timeout_s", "token_s", *_ID_KEYS),
    "start_upgrade": (*_PROVISION_KEYS, "timeout_s", "token_s", *_ID_KEYS),
    "begin_canary": ("timeout_s", "token_s", "stale"),
    "cancel": ("timeout_s", "stale"),
    "promote": ("timeout_s", "stale"),
    "rollback": ("image", "timeout_s", *_ID_KEYS),
    "shutdown": ("timeout_s",),
    "snapshot": (),
    "sleep": ("seconds",),
    "kill_active": ("seconds",),
    "kill_candidate": ("seconds",),
    "initialize": ("coordinator", *_ID_KEYS),
    "finalize": (),
}


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def load_scenario(source: StrPath) -> Scenario:
    """A bundled scenario by its name, or a TOML file by its path."""
    source, names = os.fspath(source), bundled_names()
    path = BUNDLED / f"{source}.toml" if source in names else source
    close = [] if os.path.exists(path) else get_close_matches(source, names)
    hint = f"did you mean {' or '.join(close)}?" if close else "see 'flyshark simulate --list'"
    text = read_text(path, MAXIMUM_FILE_BYTES, "a scenario", f"no such file or bundled scenario; {hint}")
    return parse_scenario(text, source)


def parse_scenario(text: str, source: str = "scenario") -> Scenario:
    """`source` is the file that a mistake names. Its stem is the scenario's name, unless the text has one."""
    try:
        table = tomllib.loads(text)
        if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise Mistake("version", f"this release reads version {FORMAT_VERSION} only")
        name = os.fsencode(Path(source).stem).decode(errors="replace")
        scenario: Scenario = from_toml(Scenario, {"name": name} | table)
        _check(scenario)
    except ValueError as error:
        raise FlysharkError(f"{source}: {error}") from error
    except RecursionError as error:
        raise FlysharkError(f"{source}: nested too deeply to be a scenario") from error
    return scenario


def scenario_text(scenario: Scenario) -> str:
    return tomli_w.dumps({"version": scenario.version, "name": scenario.name} | to_toml(scenario))


def save_scenario(scenario: Scenario, path: StrPath) -> None:
    if len(data := scenario_text(scenario).encode()) > MAXIMUM_FILE_BYTES:
        limit = f"the {MAXIMUM_FILE_BYTES >> 20} MiB that a scenario may be"
        raise FlysharkError(f"{os.fspath(path)}: would be larger than {limit}")
    with replacing(path) as file:
        file.write(data)


def _check(scenario: Scenario) -> None:
    """Refuse what the types allow, but would be ignored or could not be run."""
    names = set()
    for number, image in enumerate(scenario.images, 1):
        if image.name in names:
            raise Mistake(f"images[{number}].name", f"another image is named {image.name!r}")
        names.add(image.name)
        _check_faults(image, f"images[{number}].faults")
    images = scenario.images_by_name()
    for number, step in enumerate(scenario.steps, 1):
        key = f"steps[{number}]"
        for name, default in Step._field_defaults.items():
            if getattr(step, name) != default:
                choose(key, name, ("do", *_STEP_KEYS[step.do], "expect"), f"key for {step.do}:")
        if step.image not in images:
            choose(f"{key}.image", step.image, images, "image")
        if len(step.digest) != DIGEST_LENGTH:
            raise Mistake(f"{key}.digest", f"expected {DIGEST_LENGTH} bytes, not {len(step.digest)}")


def _check_faults(image: Image, key: str) -> None:
    targets = set()
    for number, fault in enumerate(image.faults, 1):
        if isinstance(fault, HookFault):
            target = f"the hook {fault.hook}"
            actions = ("raises", "kills", "hangs", "returns", *_ACTIONS_OF_ONE_HOOK.get(fault.hook, ()))
            choose(f"{key}[{number}].action", fault.action, actions)
        elif isinstance(fault, TaskFault):
            target = "the task " + choose(f"{key}[{number}].task", fault.task, image.task_names, "task")
        elif isinstance(fault, WireFault):
            target = f"{fault.kind.name} number {fault.occurrence}"
        elif isinstance(fault, DescriptorFault):
            target = "the descriptor"
            if len(fault.carried) > MAXIMUM_DESCRIPTORS:
                raise Mistake(f"{key}[{number}].carried", f"more than {MAXIMUM_DESCRIPTORS} descriptors")
        else:
            continue
        if target in targets:
            raise Mistake(f"{key}[{number}]", f"{target} has a fault already")
        targets.add(target)
