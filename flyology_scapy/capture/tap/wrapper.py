"""Write an executable that runs the tap, to deploy in an image's place."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flyology_scapy.capture.exported_pdu import FILE_HEADER
from flyology_scapy.capture.tap import wrapped
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, write_executable
from flyology_scapy.record.appending import is_appendable
from flyology_scapy.record.tap.fault_flags import parse_fault

_MAXIMUM_VARIABLE_BYTES = 130_000  # Linux refuses to exec with one over 128 KiB
_START = f"import sys; sys.path.append(sys.argv[1]); from {wrapped.__name__} import main; main()"

# A shell script, because a #! line cannot hold a long path or one with spaces.
_SCRIPT = """\
# Runs an agent, and records its lanes.
if [ ! -x {python} ] || [ ! -f {module} ]; then
    echo "flyshark tap: flyshark has been moved or removed; running the agent unrecorded" >&2
    exec {agent} "$@"
fi
{variable}=$(exec 2>/dev/null
    [ -r /proc/$$/environ ] && command -p cat /proc/self/stat /proc/$$/environ | command -p base64)
[ ${{#{variable}}} -lt {limit} ] || {variable}=
export {variable}
exec {python} -I -S -c {start} \\
    {options} -- {agent} "$@"
"""


def write_wrapper(path: StrPath, capture: StrPath, agent: Sequence[str], faults: Sequence[str] = ()) -> None:
    """The wrapper works from any folder: the program, and arguments that name files, get absolute paths."""
    for fault in faults:
        parse_fault(fault)
    if not (program := shutil.which(agent[0])):
        raise FlysharkError(f"{agent[0]}: no such executable")
    capture = os.path.abspath(capture)
    _check_capture(capture)
    if os.path.realpath(path) == os.path.realpath(capture):
        raise FlysharkError(f"{os.fspath(path)}: the wrapper needs a file of its own")
    argv = [os.path.abspath(word) if os.path.isfile(word) else word for word in (program, *agent[1:])]
    library = Path(wrapped.__file__).parents[wrapped.__name__.count(".")]
    script = _SCRIPT.format(
        python=shlex.quote(sys.executable),
        module=shlex.quote(wrapped.__file__),
        start=shlex.quote(_START),
        options=shlex.join([str(library), capture, *faults]),
        agent=shlex.join(argv),
        variable=wrapped.INHERITED_VARIABLE,
        limit=_MAXIMUM_VARIABLE_BYTES,
    )
    write_executable(path, script, inputs=[word for word in argv if os.path.isfile(word)])


def _check_capture(capture: str) -> None:
    """Now is the time to complain. During an upgrade the tap can only run on unrecorded."""
    if os.path.isdir(capture) or not os.path.isdir(os.path.dirname(capture)):
        raise FlysharkError(f"{capture}: cannot write: not a file in an existing folder")
    if os.path.isfile(capture):
        with suppress(PermissionError), open(capture, "rb") as file:  # the coordinator may be another user
            if not is_appendable(file.read(len(FILE_HEADER))):
                raise FlysharkError(f"{capture}: not a capture that flyshark wrote; choose another file")
