"""Small input files, read whole; and output files that never damage an earlier file."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from flyology_scapy.errors import FlysharkError

StrPath = str | os.PathLike[str]

SCRIPT_HEAD = "#!/bin/sh\n# Written by flyshark.\n"


def read_bytes(path: StrPath, limit: int, what: str, if_missing: str = "") -> bytes:
    """`what` the file is, and what to say `if_missing`, are for the error."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        cause = if_missing if isinstance(error, FileNotFoundError) else ""
        raise FlysharkError(f"{name}: {cause or f'cannot read: {error.strerror}'}") from error
    if len(data) > limit:
        raise FlysharkError(f"{name}: larger than the {limit / 2**20:g} MiB that {what} may be")
    return data


def read_text(path: StrPath, limit: int, what: str, if_missing: str = "") -> str:
    try:
        return read_bytes(path, limit, what, if_missing).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"byte {error.start}: not UTF-8; save the file as UTF-8"
        raise FlysharkError(f"{os.fspath(path)}: {cause}") from error


def make_folder(path: StrPath) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise FlysharkError(f"{os.fspath(path)}: cannot make this folder: {error.strerror}") from error


def refuse_overwriting(path: StrPath, inputs: Iterable[StrPath]) -> None:
    for source in inputs:
        with suppress(OSError):
            if os.path.isdir(source):  # a folder stands for the files in it
                refuse_overwriting(path, [entry for entry in os.scandir(source) if entry.is_file()])
            read = os.fstat(0) if source == "-" else os.stat(source)
            if stat.S_ISREG(read.st_mode) and os.path.samestat(read, os.stat(path)):
                raise FlysharkError(f"{os.fspath(path)}: is also an input; choose another output file")


@contextmanager
def replacing(path: StrPath, inputs: Iterable[StrPath] = ()) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is whole. `-` is stdout."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    refuse_overwriting(path, inputs)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:  # a pipe or a device cannot be renamed over
                yield device
        else:
            with _draft_of(os.path.realpath(path)) as draft:
                yield draft
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FlysharkError(f"{os.fspath(path)}: cannot write: {error.strerror or error}") from error


def has_content(path: StrPath) -> bool:
    """Whether writing to `path` would take the place of something."""
    return path != "-" and os.path.isfile(path) and os.path.getsize(path) > 0


def write_executable(path: StrPath, script: str, inputs: Iterable[StrPath] = ()) -> None:
    """A shell script. It replaces only another of ours: any other file there may be the real image."""
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise FlysharkError(f"{os.fspath(path)}: the wrapper needs a file of its own")
    with replacing(path, inputs) as file:
        if has_content(path):
            with open(path, "rb") as earlier:
                if earlier.read(len(SCRIPT_HEAD)) != SCRIPT_HEAD.encode():
                    cause = "is not a script that flyshark wrote; move it aside, or choose another name"
                    raise FlysharkError(f"{os.fspath(path)}: {cause}")
        file.write(os.fsencode(SCRIPT_HEAD + script))
        mode = os.fstat(file.fileno()).st_mode
        os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)


@contextmanager
def _draft_of(target: str) -> Iterator[BinaryIO]:
    name = os.path.join(os.path.dirname(target), f".flyshark-{os.urandom(6).hex()}.part")
    try:
        with open(name, "xb") as draft:
            with suppress(FileNotFoundError):
                os.chmod(name, stat.S_IMODE(os.stat(target).st_mode))
            yield draft
        os.replace(name, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name)
