"""What the real agent may do with a script: one prediction for each way its application and timing can go."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import Kind
from flyology_sim.conform.stimuli import Stimulus
from flyology_sim.hosts.virtual import VirtualHost
from flyology_sim.images import SITUATIONS, Image
from flyology_sim.peers.script import Player

SETTLING_S = 0.05  # of virtual time, in which the model does all that it will

Application = Literal["healthy", "unready", "fails_readiness", "fails"]

# What an application may do with a provision that it is not known to accept.
_FAILURES = (
    "prepare-raises", "promoted-raises", "ready-once", "request-stop-raises", "server-raises-draining",
)  # fmt: skip


class Prediction(NamedTuple):
    """`causes` has the stimulus of each reply, as an index; `ends_at` is that of the exit, if it comes."""

    application: Application
    replies: tuple[Frame, ...]
    causes: tuple[int, ...]
    code: int | None
    ends_at: int

    @property
    def refuses_at(self) -> int:
        """The stimulus that it refuses, or a number past them all."""
        refuses = self.code or any(reply.kind is Kind.Failure_Message for reply in self.replies)
        return self.ends_at if refuses else self.ends_at + 1


def predictions(
    stimuli: Sequence[Stimulus], authority: Authority, accepted: Provision | None
) -> Iterator[Prediction]:
    """The likeliest comes first. It is ready before it reads on, even within one write."""
    healthy = _predict(stimuli, authority, "healthy")
    yield healthy
    if any(reply.kind is Kind.Ready_Message for reply in healthy.replies):
        yield _predict(stimuli, authority, "unready", "never-ready")
        yield _predict(stimuli, authority, "fails_readiness", "ready-raises")
    given = next((stimulus.provision for stimulus in stimuli if stimulus.provision), None)
    if accepted is not None and given not in (None, accepted):
        for situation in _FAILURES:
            # An application that fails and leaves the image stuck has not declined anything: that is a hang.
            if (failing := _predict(stimuli, authority, "fails", situation)).code is not None:
                yield failing


def _predict(
    stimuli: Sequence[Stimulus], authority: Authority, application: Application, *situations: str
) -> Prediction:
    image = Image(faults=tuple(SITUATIONS[name] for name in situations), workers=1, ready_timeout_s=-1)

    async def play(host: VirtualHost) -> Prediction:
        listener = host.listen()
        process = await host.spawn(image, authority)
        player = Player(host.kernel, process, listener)
        causes: list[int] = []
        for index, stimulus in enumerate(stimuli):
            await player.play(stimulus.action)
            if application == "fails_readiness" and _shares_a_write(stimuli, index):
                continue  # the agent looks for a command before it asks whether it is ready
            await host.kernel.sleep(SETTLING_S)
            player.read()
            causes += [index] * (len(player.replies) - len(causes))
            if process.poll():
                break
        else:
            index = len(stimuli)
        replies, how = tuple(decode(reply.data)[1] for reply in player.replies), process.poll()
        return Prediction(application, replies, tuple(causes), how.code if how else None, index)

    with VirtualHost() as host:
        return host.kernel.run(play(host))


def _shares_a_write(stimuli: Sequence[Stimulus], index: int) -> bool:
    """Whether it is a Start_Canary_Message with more bytes behind it."""
    this, following = stimuli[index], stimuli[index + 1 : index + 2]
    return this.text.startswith(Kind.Start_Canary_Message.name) and any(
        other.step == this.step for other in following
    )
