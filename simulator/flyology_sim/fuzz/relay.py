"""The stand-in image's process. It lends its lanes to the fuzzer, and ends when and as it is told.

It runs as a script under `python -I -S`, so it imports nothing of ours. Its first argument is a socket.
"""

import os
import sys
from _socket import AF_UNIX, SCM_RIGHTS, SOL_SOCKET, socket
from _struct import pack

KILL = 255


def main() -> None:
    link = socket(AF_UNIX)
    link.connect(sys.argv[1])
    words = os.fsencode("\0".join([str(os.getpid()), *sys.argv[2:]]))
    lanes = [fd for fd in (3, 4) if fd < link.fileno()]
    link.sendmsg([words], [(SOL_SOCKET, SCM_RIGHTS, pack(f"{len(lanes)}i", *lanes))])
    code = (link.recv(1) or b"\1")[0]
    if code == KILL:
        os.kill(os.getpid(), 9)
    os._exit(code)


if __name__ == "__main__":
    main()
