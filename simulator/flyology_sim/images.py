"""An image to deploy: its settings, and what is wrong with it. Faults are explicit, never in the digest."""

from typing import Literal, NamedTuple

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import CAPABILITY_MARKER, Compensation, Kind

DEFAULT_TIMEOUT_S = 30.0

Hook = Literal["prepare", "run_server", "ready", "request_stop", "promoted", "compensate"]
HookAction = Literal["raises", "kills", "hangs", "returns", "never", "once", "stops_then_raises"]
TaskAction = Literal["raises", "returns", "aborts", "hangs", "fails_activation", "never_starts"]


class HookFault(NamedTuple):
    """The hook takes `seconds`, then acts.

    `never` and `once` are for Ready, `stops_then_raises` for Request_Stop, and `result` for Compensate.
    """

    hook: Hook
    action: HookAction = "returns"
    seconds: float = 0.0
    message: bytes = b"hook failed"
    result: Compensation = Compensation.Compensated


class TaskFault(NamedTuple):
    """The task (`server`, `worker-N`) acts `seconds` after its start, readiness or a stop request."""

    task: str
    action: TaskAction
    when: Literal["start", "ready", "drain"] = "start"
    seconds: float = 0.0
    exception: str = "PROGRAM_ERROR"
    message: bytes = b"task failed"


class KillFault(NamedTuple):
    """SIGKILL, `seconds` after a frame of `kind` is sent or about to be; with no kind, after the start."""

    kind: Kind | None = None
    when: Literal["before", "after"] = "after"
    occurrence: int = 1
    seconds: float = 0.0


class DescriptorFault(NamedTuple):
    """The coordinator hands this over in place of the listener."""

    carried: tuple[Carried, ...] = (Carried.Listener,)
    marker: bytes = CAPABILITY_MARKER


Fault = HookFault | TaskFault | KillFault | DescriptorFault | WireFault


class Send(NamedTuple):
    """Write bytes on the control lane."""

    data: bytes


class SendDescriptors(NamedTuple):
    """Write a marker with descriptors on the capability lane."""

    carried: tuple[Carried, ...] = (Carried.Listener,)
    marker: bytes = CAPABILITY_MARKER


class Await(NamedTuple):
    """Wait for the peer's next frame of this kind; with no kind, for a message on the capability lane."""

    kind: Kind | None = None


class Pause(NamedTuple):
    seconds: float


class Shut(NamedTuple):
    """Half-close one lane, or close both."""

    lane: Literal["control", "capability", "both"]


class Quit(NamedTuple):
    """A stand-in exits with this code; with none, it dies by SIGKILL."""

    code: int | None = None


ScriptStep = Send | SendDescriptors | Await | Pause | Shut | Quit


class Image(NamedTuple):
    """A `missing` image cannot be spawned. One with a `script` is a stand-in, which plays it as its agent."""

    name: str = "app"
    faults: tuple[Fault, ...] = ()
    workers: int = 2
    ready_timeout_s: float = DEFAULT_TIMEOUT_S
    drain_timeout_s: float = DEFAULT_TIMEOUT_S
    control_timeout_s: float | None = None
    missing: bool = False
    script: tuple[ScriptStep, ...] | None = None
    linger_s: float = 0.0  # from the agent's return to the process's exit

    @property
    def task_names(self) -> list[str]:
        return ["server", *[f"worker-{number}" for number in range(1, self.workers + 1)]]


SITUATIONS: dict[str, Fault] = {
    "prepare-raises": HookFault("prepare", "raises", message=b"preparation failed"),
    "prepare-slow": HookFault("prepare", seconds=2.0),
    "prepare-hangs": HookFault("prepare", "hangs"),
    "never-ready": HookFault("ready", "never"),
    "ready-once": HookFault("ready", "once"),
    "ready-slow": HookFault("ready", seconds=0.5),
    "ready-raises": HookFault("ready", "raises", message=b"readiness hook failed"),
    "ready-slow-raises": HookFault("ready", "raises", 0.5, b"slow readiness hook failed"),
    "promoted-raises": HookFault("promoted", "raises", message=b"promotion hook failed"),
    "promoted-slow": HookFault("promoted", seconds=1.0),
    "request-stop-raises": HookFault("request_stop", "raises", message=b"stop hook failed"),
    "compensate-raises": HookFault("compensate", "raises", message=b"compensation hook failed"),
    "compensation-fails": HookFault("compensate", result=Compensation.Compensation_Failed),
    "compensation-pending": HookFault("compensate", result=Compensation.Compensation_Pending),
    "irreversible-effects": HookFault("compensate", result=Compensation.Irreversible_Effects),
    "server-raises": TaskFault("server", "raises"),
    "server-returns": TaskFault("server", "returns"),
    "server-aborts": TaskFault("server", "aborts"),
    "server-raises-after-ready": TaskFault("server", "raises", "ready", 0.3),
    "server-returns-after-ready": TaskFault("server", "returns", "ready", 0.3),
    "server-never-drains": TaskFault("server", "hangs", "drain"),
    "server-raises-draining": TaskFault("server", "raises", "drain"),
    "server-drains-slowly": TaskFault("server", "returns", "drain", 0.3),
    "worker-raises-after-ready": TaskFault("worker-1", "raises", "ready", 0.3),
    "worker-never-drains": TaskFault("worker-1", "hangs", "drain"),
    "worker-fails-activation": TaskFault("worker-1", "fails_activation"),
    "worker-never-starts": TaskFault("worker-1", "never_starts"),
    "killed-in-prepare": HookFault("prepare", "kills"),
    "killed-in-run-server": HookFault("run_server", "kills"),
    "killed-in-ready": HookFault("ready", "kills"),
    "killed-in-request-stop": HookFault("request_stop", "kills"),
    "killed-in-promoted": HookFault("promoted", "kills"),
    "killed-in-compensate": HookFault("compensate", "kills"),
    "killed-after-ready": KillFault(Kind.Ready_Message, seconds=0.3),
    "killed-after-promotion": KillFault(Kind.Acknowledgment, occurrence=2, seconds=0.3),
}
