"""A capture file that grows while it is read, perhaps by several processes. Light enough for the tap."""

import fcntl
import os
import stat
import time
from errno import EILSEQ, ENOSPC

from flyology_scapy.capture.exported_pdu import FILE_HEADER

MAXIMUM_LOCK_WAIT_S = 1.0
MAXIMUM_TORN_BYTES = 8192  # more than any one block of ours
_LOCK_RETRY_S = 0.0002
_SMALLEST_BLOCK = 12


class Appender:
    """Each `append` is one write that leaves the file whole, or raises OSError and leaves it as it was.

    `fd` is opened for appending. `end` is the offset up to which the file is known to be whole.
    """

    def __init__(self, fd: int, end: int = 0) -> None:
        self.fd = fd
        self._end = end
        self._regular = stat.S_ISREG(os.fstat(fd).st_mode)

    @classmethod
    def open(cls, path: str) -> "Appender":
        return cls(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666))

    def append(self, blocks: bytes) -> None:
        if not self._regular:
            self._write(blocks)
            return
        self._lock()
        try:
            if (size := os.lseek(self.fd, 0, os.SEEK_END)) != self._end:
                self._end = self._whole_length(size)
            try:
                self._write(blocks)
            except OSError:
                os.ftruncate(self.fd, self._end)
                raise
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def _write(self, blocks: bytes) -> None:
        data = blocks if self._end else FILE_HEADER + blocks
        if os.write(self.fd, data) < len(data):
            raise OSError(ENOSPC, os.strerror(ENOSPC))
        self._end += len(data)

    def _lock(self) -> None:
        # Never for long: the holder may be stopped, and an upgrade waits for this record.
        deadline = time.monotonic() + MAXIMUM_LOCK_WAIT_S
        while True:
            try:
                return fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as busy:
                if time.monotonic() > deadline:
                    raise OSError(busy.errno, "another process keeps it locked") from None
                time.sleep(_LOCK_RETRY_S)

    def _length_at(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.fd, 4, offset), "little")

    def _whole_length(self, size: int) -> int:
        """Check what others wrote. A writer that was killed inside its write leaves a part of a block."""
        if size and not is_appendable(os.pread(self.fd, len(FILE_HEADER), 0)):
            raise OSError(EILSEQ, "it is not a capture that flyshark wrote")
        last = self._length_at(max(size - 4, 0))
        if size == 0 or (_SMALLEST_BLOCK <= last <= size and self._length_at(size - last + 4) == last):
            return size
        end = self._end if self._end < size else 0
        while end + _SMALLEST_BLOCK <= size and end + (length := self._length_at(end + 4)) <= size:
            if length < _SMALLEST_BLOCK or self._length_at(end + length - 4) != length:
                raise OSError(EILSEQ, f"it is damaged at offset {end}")
            end += length
        if size - end > MAXIMUM_TORN_BYTES:
            raise OSError(EILSEQ, f"it is damaged at offset {end}")
        os.ftruncate(self.fd, end)
        return end


def is_appendable(head: bytes) -> bool:
    return not head or head.startswith(FILE_HEADER)
