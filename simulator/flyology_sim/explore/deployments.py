"""Random deployments. Each enables a random subset of the faults, so that none masks the rest for long."""

from random import Random
from typing import get_args

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.faults import WireAction, WireFault
from flyology_scapy.protocol.wire import HEADER_LENGTH, UNUSED_KINDS, Kind
from flyology_sim.images import DEFAULT_TIMEOUT_S, SITUATIONS, DescriptorFault, Fault, Image, KillFault
from flyology_sim.scenarios.model import STARTS, Action, Load, Scenario, Step

MISSING = "missing-executable"  # a setting of the image, not one of its faults
IMAGE_FAULTS = (
    *SITUATIONS,
    *(f"wire-{action}" for action in get_args(WireAction)),
    *("killed-at-a-frame", "bad-descriptor", MISSING),
)
OPERATOR_FAULTS = ("short-deadline", "token", "stale-authority", "kill-active", "kill-candidate")
FAULTS = IMAGE_FAULTS + OPERATOR_FAULTS

# Drawn more often: those that stand for many moments, and those that fire only in a later operation.
_FAVOURED = [name for name in IMAGE_FAULTS if name.startswith(("wire-", "killed-at-")) or "drain" in name]
_WEIGHTED = (*IMAGE_FAULTS, *_FAVOURED * 3)
_NAMES = {(type(fault), fault): name for name, fault in SITUATIONS.items()}
_FRAMES = (*((kind, 1) for kind in Kind if kind not in UNUSED_KINDS), (Kind.Acknowledgment, 2))
_BAD_HANDOFFS = (
    *(DescriptorFault((each,)) for each in Carried if each > Carried.Listener),
    *(DescriptorFault(()), DescriptorFault((Carried.Listener,) * 2), DescriptorFault(marker=b"\0")),
)
# Each with its weight.
_PLANS: dict[tuple[Action, ...], int] = {
    ("start_upgrade", "begin_canary", "promote"): 5,
    ("start_upgrade", "begin_canary", "cancel"): 2,
    ("rollback",): 2,
    ("start_upgrade", "begin_canary", "promote", "rollback"): 1,
    ("start_upgrade", "cancel"): 1,
    ("start_initial",): 1,
    ("cancel", "rollback", "start_initial"): 1,  # every way out of a failed upgrade
}
_ENDINGS: dict[tuple[Action, ...], int] = {
    ("start_initial", "shutdown"): 4,
    ("start_upgrade", "begin_canary", "shutdown"): 1,
    ("start_upgrade", "shutdown"): 1,
    ("shutdown",): 1,
}


def fault_name(fault: Fault) -> str:
    """Its name in FAULTS."""
    if isinstance(fault, WireFault):
        return f"wire-{fault.action}"
    return _NAMES.get((type(fault), fault)) or (
        "killed-at-a-frame" if isinstance(fault, KillFault) else "bad-descriptor"
    )


def deployment(random: Random) -> Scenario:
    """A first image, some attempts to replace it, and an ending in which nothing new goes wrong."""
    return _Deployment(random).scenario()


def random_fault(random: Random, name: str) -> Fault:
    """One of the faults that go by this name in IMAGE_FAULTS."""
    if name in SITUATIONS:
        return SITUATIONS[name]
    if name == "bad-descriptor":
        return random.choice(_BAD_HANDOFFS)
    kind, occurrence = random.choice(_FRAMES)
    if name == "killed-at-a-frame":
        seconds = _seconds(random) if random.random() < 0.4 else 0.0
        return KillFault(kind, random.choice(("before", "after")), occurrence, seconds)
    action: WireAction = next(each for each in get_args(WireAction) if name.endswith(each))
    offset = random.randrange(HEADER_LENGTH * 3 // 2) if action in ("split", "corrupt", "cut") else 0
    mask = random.choice((1, 2, 0xFF)) if action == "corrupt" else 0xFF
    seconds = _seconds(random) if action in ("delay", "split") else 0.0
    return WireFault(action, kind, occurrence, offset, mask, seconds)


def _seconds(random: Random) -> float:
    """Either inside one healthy exchange, or on the scale of the slow faults."""
    if random.random() < 0.5:
        return random.randrange(120) / 10_000
    return random.choice((0.1, 0.2, 0.35, 0.7, 1.5))


class _Deployment:
    def __init__(self, random: Random) -> None:
        self.random, self.chance, self.choice = random, random.random, random.choice
        self.image_faults = random.choices(_WEIGHTED, k=random.randint(1, 4))
        self.operator_faults = [name for name in OPERATOR_FAULTS if self.chance() < 0.3]
        self.images: list[Image] = []
        self.steps: list[Step] = []

    def scenario(self) -> Scenario:
        first: Action = "start_initial"
        for action in (first, *self.actions(_PLANS, self.random.randint(1, 5))):
            self.operate(action)
            self.interlude()
        self.steps += map(Step, self.actions(_ENDINGS, 1))
        clients = None
        if self.chance() < 0.15:
            clients = Load(self.choice((0.003, 0.05)), self.choice((0.002, 0.02)), limit=12)
        return Scenario(tuple(self.steps), tuple(self.images), clients=clients)

    def actions(self, plans: dict[tuple[Action, ...], int], count: int) -> list[Action]:
        chosen = self.random.choices(list(plans), list(plans.values()), k=count)
        return [action for plan in chosen for action in plan]

    def strikes(self, fault: str, chance: float) -> bool:
        return fault in self.operator_faults and self.chance() < chance

    def operate(self, action: Action) -> None:
        is_start = action in STARTS
        has_token = (is_start or action == "begin_canary") and self.strikes("token", 0.25)
        step = Step(
            action,
            self.image() if is_start and self.chance() < (0.5 if self.steps else 0.25) else "app",
            _seconds(self.random) if self.strikes("short-deadline", 0.25) else DEFAULT_TIMEOUT_S,
            _seconds(self.random) if has_token else None,
        )
        if not is_start and action != "rollback" and self.strikes("stale-authority", 0.1):
            self.steps.append(step._replace(stale=True))
        self.steps.append(step)

    def interlude(self) -> None:
        if self.strikes("kill-active", 0.1):
            self.steps.append(Step("kill_active"))
        elif self.strikes("kill-candidate", 0.15):
            self.steps.append(Step("kill_candidate"))
        elif self.chance() < 0.15:
            self.steps.append(Step("sleep", seconds=_seconds(self.random)))

    def image(self) -> str:
        names = dict.fromkeys(self.random.choices(self.image_faults, k=self.choice((1, 1, 2))))
        faults = [random_fault(self.random, name) for name in names if name != MISSING]
        image = Image(
            f"v{len(self.images) + 1}",
            tuple({_target(fault): fault for fault in faults}.values()),
            ready_timeout_s=self.choice((0.4, DEFAULT_TIMEOUT_S)),
            drain_timeout_s=self.choice((0.2, DEFAULT_TIMEOUT_S)),
            missing=MISSING in names,
        )
        self.images.append(image)
        return image.name


def _target(fault: Fault) -> object:
    """A scenario allows one fault for each hook, task and frame."""
    return (fault.kind, fault.occurrence) if isinstance(fault, WireFault) else (type(fault), fault[0])
