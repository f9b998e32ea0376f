"""An image's main program, on any host."""

from flyology_sim.exceptions import AdaError
from flyology_sim.hosts.interface import ImageHost
from flyology_sim.images import Image
from flyology_sim.peers.agent import Agent
from flyology_sim.peers.application import ModelApplication
from flyology_sim.peers.sabotage import Saboteur
from flyology_sim.peers.script import stand_in


async def run_image(host: ImageHost, image: Image) -> tuple[int, bytes]:
    """Our agent with the model application, or a stand-in's script. Gives the exit code and stderr."""
    if image.script is not None:
        return await stand_in(host, image.script), b""
    carrier = None
    if Saboteur.is_needed(image.faults):
        context = host.context("faults")
        carrier = Saboteur(image.faults, host.control, context, host.journal, host.number, host.crash).carry
    try:
        await Agent(host, ModelApplication(host, image), image, carrier).run()
    except AdaError as error:
        return 1, b"raised %s : %s\n" % (error.name.encode(), error.message)
    await host.kernel.sleep(image.linger_s)
    return 0, b""
