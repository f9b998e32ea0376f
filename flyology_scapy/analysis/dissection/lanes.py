"""A channel's transaction: where it begins, and the steps of its phase that its own frames do not show.

The Wireshark plugin mirrors this file.
"""

from struct import Struct
from typing import TYPE_CHECKING

from flyology_scapy.capture.events import Close, Closing, Exit, Killer
from flyology_scapy.protocol.conversation import DONE, State
from flyology_scapy.protocol.policy import TERMINAL, Phase, phase_after_failure
from flyology_scapy.protocol.wire import Sender

if TYPE_CHECKING:
    from flyology_scapy.analysis.dissection.moves import Node

NAME = Struct(">QQQ")  # an authority as it lies in a header, so that names order as authorities do
NO_STAMP = bytes(24)

_ACTIVE, _DRAINING, _DRAINED = State.Active, State.Draining, State.Drained
_COMPLETED, _ROLLBACK = Phase.Completed, Phase.Rollback_Required


class Lane:
    """One image's channel. `outcome`, once set, overrides the phase that its own frames give."""

    __slots__ = (
        "earlier",
        "gone",
        "label",
        "latest",
        "name",
        "node",
        "outcome",
        "promoted",
        "proof",
        "spawned",
        "successor",
    )

    def __init__(self, index: int, node: "Node", name: bytes, spawned: bool) -> None:
        self.node, self.name, self.spawned = node, name, spawned
        self.label = index.to_bytes(8) + (name or bytes(NAME.size))
        self.proof: bytes | None = None
        self.latest = self.earlier = NO_STAMP  # the last two commands
        self.outcome: Phase | None = None
        self.promoted = self.gone = False
        self.successor: Lane | None = None  # the promotion that waits for this image to drain

    def is_replaced_by_hello(self, name: bytes) -> bool:
        """Whether a first Hello with this authority begins another transaction on the same channel id."""
        state = self.node.state
        if not self.name or (self.spawned and state is State.Spawned):
            return False
        return self.gone or state in DONE or not (self.spawned or name == self.name)

    def promote(self, serving: "Lane | None") -> "Lane | None":
        """Its promotion is acknowledged, or long past. Gives the image that serves from now on."""
        self.promoted = True
        is_serving = serving is not None and serving.node.state is _ACTIVE and not serving.gone
        if self.node.state is not _ACTIVE:
            self.outcome = self.outcome or _COMPLETED
            return serving
        if serving and is_serving and serving.name < self.name:
            serving.successor = self
        else:
            self.outcome = self.outcome or _COMPLETED
        return self

    def move_after_promotion(self) -> None:
        state = self.node.state
        if state is _ACTIVE:
            return
        self.outcome = self.outcome or _ROLLBACK  # it fails or is drained while the previous image lingers
        if (successor := self.successor) and state is not _DRAINING:
            successor.outcome = successor.outcome or (_COMPLETED if state is _DRAINED else _ROLLBACK)

    def end(self, sender: Sender, event: Close | Exit) -> None:
        """An image that the coordinator lets go keeps its phase: a cancellation and a failure look alike."""
        if isinstance(event, Exit):
            by_itself, is_unclean = event.killer is Killer.Other, bool(event.code or event.signal)
        else:
            by_itself, is_unclean = sender is Sender.Agent, False
            if event.how is Closing.Process_Ended:
                self.successor = None
        state, phase = self.node.state, self.node.phase
        if successor := self.successor:
            if state is not _DRAINED:
                successor.outcome = successor.outcome or _ROLLBACK
            elif is_unclean and not self.gone:
                successor.outcome = _ROLLBACK
        if by_itself and phase and not (self.gone or self.outcome or state in DONE or phase in TERMINAL):
            self.outcome = phase_after_failure(phase)
        self.gone = True
