"""An input's bytes in large chunks: from a file, a growing file or a pipe; plain or gzip."""

import io
import os
import select
import stat
import sys
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from flyology_scapy.errors import DamagedCapture, FlysharkError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 4 << 20
HEAD_BYTES = 64 << 10
GZIP_MAGIC = b"\x1f\x8b"
# Captures shrink 10 to 50 times. Even one line of a log, repeated without end, shrinks only 350 times.
MAXIMUM_EXPANSION = 400
_HARMLESS_BYTES = 8 << 20

_TELLING_BYTES = 4
_PIPE_BYTES = 1 << 20
_GATHER_SECONDS = 0.05  # how long bytes from a pipe wait for more
_IDLE_SECONDS = 0.25
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_INFLATE_BYTES = 64 << 10


class Damage(Exception):
    """The bytes stop making sense at `offset`, counted after gunzip."""

    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(f"byte {offset}: {cause}")


class Input:
    """One input. An empty chunk means that a pipe or a followed file has nothing new for now."""

    def __init__(self, path: str, follow: bool = False, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.name = "stdin" if path == "-" else path
        self.bytes_read = 0
        self._path, self._follow, self._chunk_bytes = path, follow, chunk_bytes
        try:
            status = os.fstat(0) if path == "-" else os.stat(path)
        except OSError as error:
            raise FlysharkError(f"{self.name}: cannot read: {error.strerror}") from error
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._can_reopen = self.size is not None and path != "-"
        self._head = b""
        self._rest = self._content()

    def head(self, size: int) -> bytes:
        """The first bytes: at least `size`, unless the input ends first, and at most HEAD_BYTES."""
        try:
            while len(self._head) < min(size, HEAD_BYTES) and (chunk := next(self._rest, None)) is not None:
                self._head += chunk
                if not chunk and self.size is not None and len(self._head) >= _TELLING_BYTES:
                    break  # a followed file is judged by what it holds
        except Damage as damage:
            if not self._head:
                raise DamagedCapture(f"{self.name}: {damage}") from damage
            self._rest = _failing(damage)
        return self._head[:HEAD_BYTES]

    def set_aside(self) -> None:
        """Hold no descriptor and no bytes until `chunks` is called: there may be thousands of inputs."""
        if self._can_reopen:
            self._rest.close()
            self._head, self._rest, self.bytes_read = b"", self._content(), 0

    def chunks(self) -> Iterator[bytes]:
        """The content from its start. Raises Damage after the last good byte."""
        self.set_aside()
        return chain([self._head] if self._head else [], self._rest)

    def open(self) -> io.BufferedReader:
        """The content as a file. Reading raises DamagedCapture after the last good byte."""
        return io.BufferedReader(_ChunkFile(self.name, self.chunks()), HEAD_BYTES)

    def _content(self) -> Generator[bytes, None, None]:
        stored = self._stored()
        first = b""
        for chunk in stored:
            if len(first := first + chunk) >= len(GZIP_MAGIC):
                break
        whole = chain([first] if first else [], stored)
        yield from _gunzipped(whole, self._chunk_bytes) if first.startswith(GZIP_MAGIC) else whole

    def _stored(self) -> Iterator[bytes]:
        try:
            with io.FileIO(0 if self._path == "-" else self._path, closefd=self._path != "-") as file:
                for chunk in self._from_pipe(file) if self.size is None else self._from_file(file):
                    self.bytes_read += len(chunk)
                    yield chunk
        except OSError as error:
            raise Damage(self.bytes_read, f"cannot read: {error.strerror}") from error

    def _from_file(self, file: io.FileIO) -> Iterator[bytes]:
        size = min(HEAD_BYTES, self._chunk_bytes)
        while (chunk := file.read(size)) or self._follow:
            if len(chunk) < size and not self._follow and file.tell() == self.size:
                file.close()  # now, for a merge of more small files than may be open at once
                yield chunk
                return
            yield chunk
            size = self._chunk_bytes
            if not chunk:
                if os.fstat(file.fileno()).st_size < file.tell():
                    raise Damage(self.bytes_read, "the file shrank while it was being followed")
                time.sleep(_IDLE_SECONDS)

    def _from_pipe(self, pipe: io.FileIO) -> Iterator[bytes]:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # only a matter of speed
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if sys.platform == "win32":  # which cannot wait on a pipe
            yield from iter(lambda: pipe.read(self._chunk_bytes), b"")
            return
        while True:
            parts: list[bytes] = []
            room, deadline = self._chunk_bytes, time.monotonic() + _IDLE_SECONDS
            while (
                room and (wait := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], wait)[0]
            ):
                if not (part := pipe.read(min(room, _PIPE_BYTES))):
                    yield from [b"".join(parts)] if parts else []
                    return
                if not parts:
                    deadline = time.monotonic() + _GATHER_SECONDS
                parts.append(part)
                room -= len(part)
            yield b"".join(parts)


def _failing(damage: Damage) -> Generator[bytes, None, None]:
    yield from ()
    raise damage


def _gunzipped(stored: Iterator[bytes], chunk_bytes: int) -> Iterator[bytes]:
    """Every member's content. Unlike the gzip module, this gives all that came before an error."""
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    offset, limit, packed = 0, min(HEAD_BYTES, chunk_bytes), 0
    content = bytearray()
    for chunk in stored:
        for at in range(0, len(chunk), _INFLATE_BYTES):
            data = chunk[at : at + _INFLATE_BYTES]
            packed += len(data)
            while data or len(content) >= limit:
                if len(content) >= limit:
                    yield bytes(content)
                    offset, limit, content = offset + len(content), chunk_bytes, bytearray()
                    if offset > max(_HARMLESS_BYTES, (packed - len(data)) * MAXIMUM_EXPANSION):
                        cause = f"the gzip stream expands over {MAXIMUM_EXPANSION} times, as no capture does"
                        raise Damage(offset, f"{cause}; to read it all the same, pipe it through gunzip")
                if inflater.eof:
                    if not (data := data.lstrip(b"\0")):  # padding between members
                        break
                    inflater = zlib.decompressobj(_GZIP_WINDOW)
                before = inflater.copy()
                try:
                    content += inflater.decompress(data, limit - len(content))
                except zlib.error as error:
                    with suppress(zlib.error):
                        for index in range(len(data)):
                            content += before.decompress(data[index : index + 1])
                    yield bytes(content)
                    cause = f"the gzip stream is corrupt ({str(error).rpartition(': ')[2]})"
                    raise Damage(offset + len(content), cause) from error
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if content or not chunk:
            yield bytes(content)
            offset, content = offset + len(content), bytearray()
    if not inflater.eof:
        raise Damage(offset, "the gzip stream is cut short")


class _ChunkFile(io.RawIOBase):
    def __init__(self, name: str, chunks: Iterator[bytes]) -> None:
        self.name = name
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: "WriteableBuffer") -> int:
        try:
            self._unread = self._unread or memoryview(next(self._chunks, b""))
        except Damage as damage:
            raise DamagedCapture(f"{self.name}: {damage}") from damage
        view = memoryview(target)
        size = min(len(view), len(self._unread))
        view[:size], self._unread = self._unread[:size], self._unread[size:]
        return size
