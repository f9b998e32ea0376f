"""Start an agent and greet it, in a loop: `python -m benchmarks.greet COUNT AGENT...`."""

import os
import socket
import sys
from contextlib import ExitStack

from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.wire import CAPABILITY_FD, CONTROL_FD, HEADER_LENGTH, Kind

AUTHORITY = Authority(17, 5, 9)


def start_agent(argv: list[str], owned: ExitStack, stderr: int) -> tuple[int, socket.socket, socket.socket]:
    (control, far_control), (capability, far_capability) = socket.socketpair(), socket.socketpair()
    with far_control, far_capability:
        places = {2: stderr, CONTROL_FD: far_control.fileno(), CAPABILITY_FD: far_capability.fileno()}
        actions = [(os.POSIX_SPAWN_DUP2, fd, place) for place, fd in places.items()]
        pid = os.posix_spawn(argv[0], [*argv, *AUTHORITY.arguments()], os.environ, file_actions=actions)
    return pid, owned.enter_context(control), owned.enter_context(capability)


def main(count: str, *argv: str) -> None:
    hello, nowhere = encode(Frame(Kind.Hello, AUTHORITY, 1)), os.open(os.devnull, os.O_WRONLY)
    for _ in range(int(count)):
        with ExitStack() as owned:
            pid, control, _ = start_agent(list(argv), owned, nowhere)
            control.sendall(hello)
            if len(control.recv(HEADER_LENGTH, socket.MSG_WAITALL)) < HEADER_LENGTH:
                raise SystemExit(f"{argv[0]} did not answer Hello")
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
