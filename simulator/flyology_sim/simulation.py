"""The two ways to run on virtual time. The same seed gives the same result, to the byte."""

from collections.abc import Callable, Iterable

from flyology_scapy.protocol.frame import Authority
from flyology_sim.hosts.virtual import VirtualHost
from flyology_sim.images import Image, ScriptStep
from flyology_sim.peers.script import PATIENCE_S, Reaction, drive_agent
from flyology_sim.scenarios.driver import act_out
from flyology_sim.scenarios.model import Scenario
from flyology_sim.scenarios.run import Run


def simulate(scenario: Scenario, seed: int = 0, progress: Callable[[int, int], object] | None = None) -> Run:
    """`progress` is given the number of steps taken, and of all."""
    with VirtualHost(seed) as host:
        return host.kernel.run(act_out(scenario, host, seed, progress), "coordinator")


def simulate_agent(
    steps: Iterable[ScriptStep],
    authority: Authority,
    image: Image | None = None,
    seed: int = 0,
    patience_s: float = PATIENCE_S,
    linger_s: float = PATIENCE_S,
) -> Reaction:
    """What the real agent does when a coordinator plays these steps."""
    with VirtualHost(seed) as host:
        return host.kernel.run(drive_agent(host, image or Image(), authority, steps, patience_s, linger_s))
