"""Start a user's program as if we were not there. Light enough for the tap."""

import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

EXIT_CANNOT_RUN = 127
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Program:
    """`ignored` has those of IGNORED_BY_PYTHON that were ignored before Python started."""

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[bytes, bytes] | None = None,
        ignored: Collection[int] = (),
    ) -> None:
        self.argv = list(argv)
        self._environment = os.environb if environment is None else environment
        self._ignored = ignored

    def execute(self) -> NoReturn:
        """Become the program, or raise OSError."""
        for number in IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        os.execvpe(self.argv[0], self.argv, self._environment)


class Child:
    """A fork that calls `prepare` and then becomes the program."""

    def __init__(self, program: Program, prepare: Callable[[], None]) -> None:
        report, reporter = os.pipe()
        self._report = open(report, "rb")  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            try:
                prepare()
                program.execute()
            except OSError as error:
                os.write(reporter, b"%d" % (error.errno or 0))
            finally:
                os._exit(EXIT_CANNOT_RUN)
        os.close(reporter)

    def abandon(self) -> None:
        """Wait for a child that is known to be giving up."""
        os.waitpid(self.pid, 0)
        self._report.close()

    def start_error(self) -> int:
        """Wait for the exec. 0 if it succeeded, else its errno."""
        with self._report:
            return int(self._report.read() or 0)
