"""Run units of work here, on every core, or on a Dask cluster, and give their results in unit order.

A unit's result must depend on the unit alone. Then a campaign's results do not depend on where it ran.
"""

import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

from flyology_scapy.errors import FlysharkError

Unit = TypeVar("Unit")
Result = TypeVar("Result")

MAXIMUM_JOBS = 1024
UNITS_PER_JOB = 3  # in flight, so that no worker idles while the oldest unit is awaited
UNWINDING_S = 5.0  # for an interrupted unit to stop what it started
CONNECTING_S = 10.0
WORKERLESS_S = 30.0  # a cluster may be starting, or replacing a worker


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Campaign:
    """Use it in a `with`: leaving that, by Ctrl-C too, interrupts the units and ends the local workers.

    `jobs` defaults to all cores, or all of the cluster's threads. One job with no scheduler runs inline.
    """

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        if jobs is not None and not 1 <= jobs <= MAXIMUM_JOBS:
            raise FlysharkError(f"jobs must be from 1 to {MAXIMUM_JOBS}, not {jobs}")
        self._cleanup = ExitStack()
        self._workers: _Processes | _Cluster | None = None
        self.jobs = jobs or cores()
        if scheduler is not None:
            self._workers = cluster = _Cluster(scheduler, self._cleanup)
            self.jobs = jobs or cluster.threads
        elif self.jobs > 1:
            self._workers = _Processes(self.jobs, self._cleanup)

    def map(self, work: Callable[[Unit], Result], units: Iterable[Unit]) -> Iterator[Result]:
        """`work(unit)` for each unit, in order. `units` is read lazily, and may be endless.

        `work`, units and results are pickled, so `work` is a module's function or a `partial` of one. What it
        raises is raised here, in its turn. Call `map` again for a round that depends on the last one.
        """
        if self._workers is None:
            yield from map(work, units)
            return
        submitted = map(partial(self._workers.submit, work), units)
        in_flight = deque(islice(submitted, self.jobs * UNITS_PER_JOB))
        try:
            while in_flight:
                yield self._workers.result(in_flight.popleft())
                in_flight.extend(islice(submitted, 1))
        finally:
            for future in in_flight:
                future.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


class _Processes:
    _DIED = "a worker process died; it may have run out of memory, so try fewer --jobs"

    def __init__(self, jobs: int, cleanup: ExitStack) -> None:
        stop, stopper = map(cleanup.enter_context, multiprocessing.Pipe(duplex=False))
        self._pool = ProcessPoolExecutor(jobs, initializer=_Worker.begin, initargs=(stop,))
        cleanup.callback(self._pool.shutdown, cancel_futures=True)
        cleanup.callback(stopper.send, None)  # never read, so every worker sees it

    def submit(self, work: Callable[[Unit], Result], unit: Unit) -> Any:
        try:
            return self._pool.submit(_Worker.run, work, unit)
        except BrokenExecutor as error:
            raise FlysharkError(self._DIED) from error

    def result(self, future: Any) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            raise FlysharkError(self._DIED) from error


class _Worker:
    """The inside of a worker process. It stops when the parent says so or dies, and not for Ctrl-C itself."""

    stopping = False
    busy = threading.Lock()

    @classmethod
    def begin(cls, stop: Connection) -> None:
        signal.signal(signal.SIGINT, cls._interrupt)  # SIG_IGN would pass to the processes that units start
        threading.Thread(target=cls._watch, args=(stop,), daemon=True).start()

    @classmethod
    def run(cls, work: Callable[[Unit], Result], unit: Unit) -> Result:
        with cls.busy:
            if cls.stopping:
                raise KeyboardInterrupt
            return work(unit)

    @classmethod
    def _interrupt(cls, *_: object) -> None:
        if cls.stopping and cls.busy.locked():
            signal.signal(signal.SIGINT, lambda *_: None)  # a second Ctrl-C must not cut the unwinding short
            raise KeyboardInterrupt

    @classmethod
    def _watch(cls, stop: Connection) -> None:
        parent = multiprocessing.parent_process()
        assert parent
        wait([stop, parent.sentinel])
        cls.stopping = True
        os.kill(os.getpid(), signal.SIGINT)
        parent.join(UNWINDING_S)  # a living parent ends us sooner
        cls.busy.acquire(timeout=UNWINDING_S)
        os._exit(1)


class _Cluster:
    def __init__(self, address: str, cleanup: ExitStack) -> None:
        try:
            import distributed
        except ImportError as error:
            raise FlysharkError("--scheduler needs Dask: pip install 'dask[distributed]'") from error
        self._address = address
        self._dask: Any = distributed
        # It would log, with tracebacks, what is reported here in one line.
        logger = logging.getLogger("distributed")
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            if not address:  # Dask would start a cluster of its own
                raise ValueError("the address is empty")
            self._client = self._dask.Client(address, timeout=CONNECTING_S, set_as_default=False)
            cleanup.callback(self._client.close)
            self._require_workers()
            self.threads: int = sum(self._client.nthreads().values()) or 1
        except (OSError, ValueError, RuntimeError) as error:
            cleanup.close()
            raise FlysharkError(f"{address}: cannot reach a Dask scheduler: {error}") from error
        except BaseException:
            cleanup.close()
            raise

    def submit(self, work: Callable[[Unit], Result], unit: Unit) -> Any:
        if self._client.status != "running":
            raise FlysharkError(f"{self._address}: the Dask scheduler went away")
        # Bound first, since Dask would take a unit's tuples and lists apart.
        return self._client.submit(partial(work, unit), key=f"flyshark-{os.urandom(12).hex()}")

    def result(self, future: Any) -> Any:
        """The scheduler gives a dead worker's units to another."""
        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=CONNECTING_S)
                    break
                self._require_workers()
            return future.result()
        except self._dask.KilledWorker as error:
            raise FlysharkError(f"{self._address}: every worker that took one unit died") from error
        except (self._dask.CancelledError, self._dask.comm.CommClosedError) as error:
            raise FlysharkError(f"{self._address}: the Dask scheduler went away") from error
        except (ImportError, RuntimeError) as error:
            if not isinstance(error, ImportError) and "deserializ" not in str(error):
                raise
            raise FlysharkError(
                f"{self._address}: install this flyology-scapy on the scheduler and every worker"
            ) from error

    def _require_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=WORKERLESS_S)
        except TimeoutError as error:
            raise FlysharkError(f"{self._address}: the Dask scheduler has no workers") from error
