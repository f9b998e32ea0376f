"""Lines of a log, for tests that write their own."""

SPAWN = """\
1 socketpair(AF_UNIX, SOCK_STREAM, 0, [5, 6]) = 0
1 fcntl(5, F_SETFD, FD_CLOEXEC) = 0
1 vfork( <unfinished ...>
2 dup2(6, 3) = 3
2 execve("a", ["a", "--flyology-coordinator=17", "--flyology-upgrade=1", "--flyology-candidate=1"], 0x1) = 0
1 <... vfork resumed>) = 2
1 close(6) = 0
"""


def quoted(data):
    return '"' + "".join(f"\\x{byte:02x}" for byte in data) + '"'


def moved(call, data, result=None):
    return f"{call}, {quoted(data)}, {len(data)}) = {len(data) if result is None else result}\n"
