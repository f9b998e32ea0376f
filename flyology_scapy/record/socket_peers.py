"""Ask Linux for the other end of an AF_UNIX socket, as strace's -yy does."""

import socket
import sys
from struct import Struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_UDIAG_SHOW_PEER, _UNIX_DIAG_PEER = 4, 2
_ANY = 0xFFFF_FFFF  # as the states, and as both halves of the cookie
_REQUEST = Struct("=IHH8x B3xIIIII")  # nlmsghdr, unix_diag_req
_REPLY = Struct("=4xH10x 16x 2xHI")  # nlmsghdr, unix_diag_msg, the first attribute


def peer_inode(inode: int) -> int:
    """0 if the other end is closed, or the kernel will not say."""
    if sys.platform != "linux":
        return 0
    header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    request = _REQUEST.pack(*header, socket.AF_UNIX, _ANY, inode, _UDIAG_SHOW_PEER, _ANY, _ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return 0
    message, attribute, peer = _REPLY.unpack_from(reply.ljust(_REPLY.size, b"\0"))
    return int(peer) if (message, attribute) == (_SOCK_DIAG_BY_FAMILY, _UNIX_DIAG_PEER) else 0
