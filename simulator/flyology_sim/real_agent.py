"""Our agent as a real process. Start-up counts here: a conformance run starts it hundreds of times."""

import os
from collections.abc import Iterable
from contextlib import suppress

from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import Authority
from flyology_sim.hosts.posix_image import PosixImageHost
from flyology_sim.images import Image
from flyology_sim.peers.image import run_image

_STDERR = 2


def be_agent(image: Image, arguments: Iterable[str], witness_fd: int | None = None) -> int:
    """Serve the coordinator that started this process with these arguments, and give the exit code.

    What no wire shows (tasks, admission, faults that fired) is told on `witness_fd`, for `run`.
    """
    try:
        authority = Authority.from_arguments(arguments)
    except ValueError as error:
        raise FlysharkError(f"{error}: have a coordinator start this command") from error
    host = PosixImageHost(authority)
    if witness_fd is not None:
        from flyology_sim.hosts.posix_witness import Witness

        host.journal = Witness(host.kernel, image, witness_fd)
    code, complaint = host.clock.run(run_image(host, image), "agent")
    with suppress(OSError):
        os.write(_STDERR, complaint)
    return code
