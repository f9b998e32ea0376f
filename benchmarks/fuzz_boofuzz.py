"""boofuzz at an agent: `python -m benchmarks.fuzz_boofuzz SECONDS SHARE SHARES AGENT...`.

It gets the whole protocol graph, valid defaults, a computed length and the descriptor handoff. After each
fuzzed frame, the conversation is played to its end. A case fails if the agent dies by a signal, exits with a
code above 1, outlives the end of its lane, or sends a malformed or misnumbered frame. boofuzz goes field by
field, and would spend a short budget on Hello, so it is given its cases in strides across the whole graph.

Prints a line of JSON for each case in which a planted bug fired, and last the number of cases.
"""

import json
import os
import re
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import Any

import boofuzz
from boofuzz.connections import ITargetConnection

from benchmarks.greet import AUTHORITY, start_agent
from benchmarks.measuring import leave_no_core_files
from flyology_scapy.protocol.frame import Frame, decode, encode
from flyology_scapy.protocol.payloads import encode_payload
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import MAGIC_NUMBER, Kind, Status
from flyology_sim.conform.cases import DEFAULT_PROVISION

STRIDE = 22
PATIENCE_S = 1.0
_K = Kind
_PREPARED = (_K.Hello, _K.Provision, _K.Expect_Capability)
_CANARY = (*_PREPARED, _K.Start_Canary_Message)
_ACTIVE = (*_CANARY, _K.Promote_Message)
LIVES = [
    (*path, last) for path in (_ACTIVE, _CANARY, _PREPARED) for last in (_K.Drain_Message, _K.Cancel_Message)
]
_AWAITED = {_K.Hello: 1, _K.Expect_Capability: 2, _K.Start_Canary_Message: 5, _K.Promote_Message: 6}


def request(path: tuple[Kind, ...]) -> Any:
    def number(size: Any, name: str, value: int) -> Any:
        return size(name, value, endian=">")

    payload = [boofuzz.Bytes("stray", b"", max_len=4096), boofuzz.RandomData("noise", b"", 1, 2100, 25)]
    if path[-1] is _K.Provision:
        *integers, digest, role = DEFAULT_PROVISION
        payload = [number(boofuzz.QWord, f"value{index}", value) for index, value in enumerate(integers)]
        payload += boofuzz.Bytes("digest", digest, size=32), number(boofuzz.Byte, "role", role)
        payload.append(boofuzz.Bytes("padding", bytes(7), size=7))
    fields = [
        number(boofuzz.DWord, "magic", MAGIC_NUMBER),
        number(boofuzz.Word, "version", 1),
        boofuzz.Group("kind", [bytes([code]) for code in (path[-1], *range(21), 0x80, 0xFF)]),
        number(boofuzz.Byte, "reserved", 0),
        *(number(boofuzz.QWord, name, value) for name, value in AUTHORITY._asdict().items()),
        number(boofuzz.QWord, "sequence", len(path)),
        boofuzz.Size("length", "payload", length=2, endian=">"),
        boofuzz.Bytes("tail", bytes(6), size=6),
        boofuzz.Block("payload", children=payload),
    ]
    return boofuzz.Request("-".join(kind.name for kind in path), children=fields)


class Lanes(ITargetConnection):  # type: ignore[misc]
    """A new agent for each case, on socketpairs."""

    info = "an agent's lanes"

    def __init__(self, argv: list[str]) -> None:
        self._argv, self._began = argv, time.monotonic()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.life = LIVES[0]

    def open(self) -> None:
        self._owned = ExitStack()
        self._stderr = self._owned.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pid, self._control, self._capability = start_agent(
            self._argv, self._owned, self._stderr.fileno()
        )
        self._control.settimeout(PATIENCE_S)
        self._stream, self._sent, self._silent = StreamDecoder(), 0, False
        self._replies: list[bytes] = []

    def send(self, data: bytes) -> int:
        kind, self._sent = self.life[self._sent], self._sent + 1
        with suppress(OSError):
            self._control.sendall(data)
            whole = decode(data)[0] is not Status.Need_More_Data and not self._silent
            self._read(_AWAITED.get(kind, 0) * whole)
            if kind is _K.Expect_Capability:
                socket.send_fds(self._capability, [b"F"], [self._listener.fileno()])
                self._read(4 * whole)
        return len(data)

    def recv(self, max_bytes: int) -> bytes:
        return b""

    def _read(self, total: float) -> None:
        try:
            while len(self._replies) < total and (data := self._control.recv(4096)):
                self._replies += self._stream.feed(data)
        except TimeoutError:
            self._silent = True

    def close(self) -> None:
        for sequence, kind in list(enumerate(self.life, 1))[self._sent :]:
            payload = encode_payload(DEFAULT_PROVISION) * (kind is _K.Provision)
            self.send(encode(Frame(kind, AUTHORITY, sequence, payload)))
        self._silent = False
        with self._owned:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
                self._capability.shutdown(socket.SHUT_WR)
                self._read(float("inf"))
            if self._silent:
                os.kill(self._pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._stderr.seek(0)
            fired = sorted(set(re.findall(r"fired: (\S+)", self._stderr.read().decode())))
        frames = enumerate(map(decode, self._replies), 1)
        malformed = any(status or frame.sequence != number for number, (status, frame) in frames)
        if fired:
            failed, seconds = malformed or code not in (0, 1), time.monotonic() - self._began
            print(json.dumps({"fired": fired, "failed": failed, "seconds": seconds}), flush=True)


class Strided(boofuzz.Session):  # type: ignore[misc]
    offset = cases = 0
    lanes: Lanes
    until: float

    def _fuzz_current_case(self, mutation_context: Any) -> None:
        if time.monotonic() > self.until:
            raise SystemExit(0)
        if self.total_mutant_index % STRIDE == self.offset:
            name = self.fuzz_node.name
            self.lanes.life = next(life for life in LIVES if "-".join(k.name for k in life).startswith(name))
            self.cases += 1
            super()._fuzz_current_case(mutation_context)


def main(seconds: str, share: str, shares: str, *argv: str) -> None:
    lanes, until = Lanes(list(argv)), time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        session = Strided(
            target=boofuzz.Target(lanes), web_port=None, fuzz_loggers=[], db_filename=f"{folder}/run.db",
            fuzz_db_keep_only_n_pass_cases=1, receive_data_after_each_request=False,
        )  # fmt: skip
        session.lanes, session.until = lanes, until
        paths = dict.fromkeys(life[:length] for life in LIVES for length in range(1, len(life) + 1))
        nodes = {path: request(path) for path in paths}
        for path, node in nodes.items():
            session.connect(*([nodes[path[:-1]], node] if path[1:] else [node]))
        try:
            for offset in range(int(share), STRIDE, int(shares)):
                session.offset = offset
                session.fuzz(max_depth=1)
        finally:
            print(json.dumps({"cases": session.cases}))


if __name__ == "__main__":
    leave_no_core_files()
    main(*sys.argv[1:])
