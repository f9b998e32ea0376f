"""Wire faults as they are written on a command line: `ACTION:KIND[,NAME=VALUE]...`."""

from typing import cast, get_args

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.faults import WireAction, WireFault
from flyology_scapy.protocol.wire import MAXIMUM_FRAME, Kind

MAXIMUM_DELAY_S = 3600
_RANGES = {
    "occurrence": (1, 2**32),
    "offset": (0, MAXIMUM_FRAME),
    "mask": (1, 0xFF),
    "seconds": (0, MAXIMUM_DELAY_S),
}
_DEFAULT_SECONDS = {"delay": 1.0, "split": 0.05}
_KINDS = {
    name: kind for kind in Kind for name in (kind.name.lower(), kind.name.lower().removesuffix("_message"))
}


def parse_fault(text: str) -> WireFault:
    head, *settings = (part.strip() for part in text.split(","))
    action, _, kind = head.lower().partition(":")
    if action not in get_args(WireAction):
        raise FlysharkError(
            f"fault '{text}': start with one of {', '.join(get_args(WireAction))}, then ':KIND'"
        )
    if kind not in _KINDS:
        raise FlysharkError(f"fault '{text}': the kind must be one of {', '.join(k.name for k in Kind)}")
    values: dict[str, float] = {"seconds": _DEFAULT_SECONDS.get(action, 0.0)}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in _RANGES:
            raise FlysharkError(f"fault '{text}': '{name}' is not one of {', '.join(_RANGES)}")
        low, high = _RANGES[name]
        try:
            values[name] = float(value) if name == "seconds" else int(value, 0)
        except ValueError:
            values[name] = -1
        if not low <= values[name] <= high:
            raise FlysharkError(f"fault '{text}': {name} must be a number from {low} to {high}")
    seconds = values.pop("seconds")
    integers = {name: int(value) for name, value in values.items()}
    return WireFault(cast(WireAction, action), _KINDS[kind], seconds=seconds, **integers)
