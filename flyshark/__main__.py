"""The entry point. A plain `flyshark agent` is started hundreds of times in a run, so it goes round click."""

import gc
import os
import sys

_AUTHORITY_PREFIX = "--flyology-"


def _be_plain_agent(arguments: list[str]) -> None:
    gc.disable()  # importing makes many objects, and no garbage
    from flyology_scapy.errors import FlysharkError
    from flyology_sim.images import Image
    from flyology_sim.real_agent import be_agent

    gc.freeze()
    gc.enable()
    try:
        os._exit(be_agent(Image(), arguments))
    except FlysharkError:
        return
    except KeyboardInterrupt:
        os._exit(130)


def main() -> None:
    command, *arguments = sys.argv[1:] or [""]
    if command == "agent" and arguments and all(word.startswith(_AUTHORITY_PREFIX) for word in arguments):
        _be_plain_agent(arguments)  # it returns only if it cannot begin, and the command then says why
    from flyshark import cli

    cli.main()


if __name__ == "__main__":
    main()
