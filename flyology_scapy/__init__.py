"""Read, check and build the traffic of Flyology process upgrades.

The Scapy layers are in `flyology_scapy.layers`.
"""

# Each name loads on first use: the tap imports this package, and must start without NumPy.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from flyology_scapy.analysis.check.checking import Checking as Checking
    from flyology_scapy.analysis.check.checking import Report as Report
    from flyology_scapy.analysis.check.checking import check as check
    from flyology_scapy.analysis.check.gate import Verdict as Verdict
    from flyology_scapy.analysis.check.results import Finding as Finding
    from flyology_scapy.analysis.check.results import Transaction as Transaction
    from flyology_scapy.analysis.check.rules import Severity as Severity
    from flyology_scapy.analysis.convert import convert as convert
    from flyology_scapy.capture.records import Record as Record
    from flyology_scapy.capture.source import Capture as Capture
    from flyology_scapy.errors import DamagedCapture as DamagedCapture
    from flyology_scapy.errors import FlysharkError as FlysharkError
    from flyology_scapy.protocol.frame import Authority as Authority
    from flyology_scapy.protocol.frame import Frame as Frame
    from flyology_scapy.protocol.frame import decode as decode
    from flyology_scapy.protocol.frame import encode as encode
    from flyology_scapy.protocol.policy import Phase as Phase
    from flyology_scapy.protocol.wire import Kind as Kind
    from flyology_scapy.protocol.wire import Status as Status

_MODULES = {
    "analysis.check.checking": ("Checking", "Report", "check"),
    "analysis.convert": ("convert",),
    "analysis.check.results": ("Finding", "Transaction"),
    "analysis.check.gate": ("Verdict",),
    "analysis.check.rules": ("Severity",),
    "capture.records": ("Record",),
    "capture.source": ("Capture",),
    "errors": ("DamagedCapture", "FlysharkError"),
    "protocol.frame": ("Authority", "Frame", "decode", "encode"),
    "protocol.policy": ("Phase",),
    "protocol.wire": ("Kind", "Status"),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
