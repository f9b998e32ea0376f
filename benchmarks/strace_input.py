"""A large strace log, made by repeating a real one."""

import gzip
import os
import re
from pathlib import Path

RUNS = Path(__file__).parent.parent / "tests" / "recordings" / "runs"
_EPOCH_S = 1_800_000_000
_PID_LIMIT = 4_000_000


def write_strace_log(path: str | os.PathLike[str], frames: int, run: str = "upgrade_promote-tt") -> int:
    """Write at least `frames` frames, of one coordinator after another, and return how many.

    The default run is unfiltered, so most of its lines have nothing to do with the lanes. `upgrade_promote`
    is filtered, with -xx and -yy.
    """
    text = gzip.decompress((RUNS / f"{run}.strace.gz").read_bytes())
    per_run = gzip.decompress((RUNS / f"{run}.jsonl.gz").read_bytes()).count(b'"bytes"')
    pids = sorted(set(re.findall(rb"(?m)^\d+", text)))
    stamps = re.findall(rb"(?m)^\d+ +([\d:]+)\.", text)
    template = text.replace(b"%", b"%%")
    seconds = list(dict.fromkeys(stamps))
    for index, second in enumerate(seconds):
        template = template.replace(b" %s." % second, b" %%(s%d)d." % index)
    for index, pid in enumerate(pids):
        template = re.sub(rb"\b%s\b" % pid, b"%%(p%d)d" % index, template)
    repeats = -(-frames // per_run)
    with open(path, "wb") as log:
        for repeat in range(repeats):
            values = {b"s%d" % i: _EPOCH_S + repeat * len(seconds) + i for i in range(len(seconds))}
            values |= {b"p%d" % i: 1000 + (repeat * len(pids) + i) % _PID_LIMIT for i in range(len(pids))}
            log.write(template % values)
    return repeats * per_run
