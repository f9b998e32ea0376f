"""A scenario: images, the operator's steps, client load and expectations. TOML keys are these field names."""

from typing import Literal, NamedTuple

from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.task_results import ExitCause
from flyology_scapy.protocol.wire import DIGEST_LENGTH, Compensation, Role
from flyology_sim.images import DEFAULT_TIMEOUT_S, Image

FORMAT_VERSION = 1

Action = Literal[
    "start_initial", "start_upgrade", "begin_canary", "cancel", "promote", "rollback", "shutdown",
    "snapshot", "sleep", "kill_active", "kill_candidate",
]  # fmt: skip
Doing = Literal[Action, "initialize", "finalize"]
Raised = Literal[
    "nothing", "Upgrade_Error", "Stale_Authority", "Invalid_Phase", "Identity_Exhausted",
    "Operation_Cancelled", "Program_Error",
]  # fmt: skip
STARTS = ("start_initial", "start_upgrade")


class Expect(NamedTuple):
    """What must hold after a step. None is not checked; `message` and `failure` are parts of the text."""

    raises: Raised | None = None
    message: bytes | None = None
    phase: Phase | None = None
    compensation: Compensation | None = None
    failure: bytes | None = None
    has_active: bool | None = None
    active_generation: int | None = None
    has_candidate: bool | None = None
    candidate_ready: bool | None = None
    candidate_admitted: bool | None = None
    rollback_available: bool | None = None


class Step(NamedTuple):
    """One thing that the operator does. A snapshot follows each.

    `image` and the provision are for the two starts; `epoch` defaults to the number of starts so far.
    `token_s` is when a cancellation token is requested. `seconds` is the wait of a sleep, or after a kill.
    `upgrade` and `generation` are the ids to go on from, and `coordinator` the id of one that is initialized.
    A rollback's `image` takes the place of the retained one.
    """

    do: Doing
    image: str = "app"
    timeout_s: float = DEFAULT_TIMEOUT_S
    token_s: float | None = None
    stale: bool = False
    seconds: float = 0.0
    signature: int = 1
    schema: int = 1
    epoch: int | None = None
    digest: bytes = bytes(DIGEST_LENGTH)
    role: Role = Role.Canary_Safe
    expect: Expect = Expect()
    coordinator: int | None = None
    upgrade: int | None = None
    generation: int | None = None


class Load(NamedTuple):
    """A client connects every `every_s`, until shutdown or `limit`, and takes `service_s` to serve."""

    every_s: float = 0.01
    service_s: float = 0.002
    limit: int = 1000


class TaskEnd(NamedTuple):
    """How a task of the n-th spawned image ends. With no cause, it never publishes."""

    image: int
    name: str
    cause: ExitCause | None = None


class Outcome(NamedTuple):
    """What must hold at the end. `accepting` counts images."""

    accepting: int | None = None
    clients_lost: int | None = None
    tasks: tuple[TaskEnd, ...] = ()


class Scenario(NamedTuple):
    """A step's image is the one of that name in `images`. `app` is a healthy one unless it is listed."""

    steps: tuple[Step, ...]
    images: tuple[Image, ...] = ()
    name: str = "scenario"
    about: str = ""
    version: int = FORMAT_VERSION
    coordinator: int = 1
    first_upgrade: int = 1
    first_generation: int = 1
    clients: Load | None = None
    expect: Outcome = Outcome()

    def images_by_name(self) -> dict[str, Image]:
        return {image.name: image for image in (Image(), *self.images)}
