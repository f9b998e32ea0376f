"""A fleet's trace in which 30% of the upgrades fail, in all the ways that need no damage on a lane.

A few thousand random deployments are simulated once, then repeated with fresh ids, texts and times. A third
of the frames are from coordinators that live for hundreds of upgrades; the rest live for a few.
"""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np

from benchmarks.traced_simulation import SERIAL_DIGITS, simulate_traced, traced_records
from flyology_scapy.capture.batch import RECORDS_PER_BATCH, Batch, Ints, scatter
from flyology_scapy.capture.events import PREFIX_LENGTH, EventType
from flyology_scapy.capture.records import ORIGIN_PREFIX, ORIGIN_SHIFT, RECORDER_SHIFT, Record, Recorder
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import DIGEST_LENGTH, HEADER, KIND_OFFSET, Kind
from flyology_sim.explore.agreement import outcomes
from flyology_sim.explore.deployments import deployment
from flyology_sim.images import DescriptorFault
from flyology_sim.scenarios.model import STARTS, Scenario, Step
from flyology_sim.scenarios.run import Run

FAILING_SHARE = 0.3  # of upgrades, which end Failed or Rollback_Required

_SIMULATED_FRAMES = 120_000
_DEPLOYMENTS_PER_LONG_LIFE = 40
_START_NS = 1_700_000_000 * 10**9
_MEAN_JITTER_NS = 30_000
_SHUTDOWN = Step("shutdown")


class _Life(NamedTuple):
    """All that one coordinator did."""

    records: list[Record]
    frames: int
    upgrades: int
    failures: int


def write_failing(path: StrPath, frames: int) -> None:
    write_capture(path, _repeated(_lives(min(frames, _SIMULATED_FRAMES)), frames))


def _lives(frames: int) -> list[_Life]:
    random, lives = Random(1), []
    long_frames = all_frames = 0
    failures_owed = 0.0
    while all_frames < frames:
        if failures_owed < 0:
            steps = (*_healthy_upgrades(random, random.randint(1, 5)), _SHUTDOWN)
            life = _life_of(_run(random, Scenario(steps)))
        elif long_frames * 3 < all_frames:
            life = _life_of(_long_run(random))
            long_frames += life.frames
        else:
            life = _troubled_life(random)
        lives.append(life)
        all_frames += life.frames
        failures_owed += FAILING_SHARE * life.upgrades - life.failures
    return lives


def _troubled_life(random: Random) -> _Life:
    while True:
        life = _life_of(_run(random, _undamaged_deployment(random)))
        if life.failures > FAILING_SHARE * life.upgrades:
            return life


def _undamaged_deployment(random: Random) -> Scenario:
    while True:
        scenario = deployment(random)
        faults = (fault for image in scenario.images for fault in image.faults)
        if not any(isinstance(fault, WireFault | DescriptorFault) for fault in faults):
            return scenario._replace(clients=None)


def _healthy_upgrades(random: Random, count: int) -> Iterator[Step]:
    for _ in range(count):
        for action in ("start_upgrade", "begin_canary", "promote"):
            yield Step(action)
            yield Step("sleep", seconds=random.lognormvariate(-2, 2))


def _long_run(random: Random) -> Run:
    """Deployments in a row. Only those that their coordinator recovers from, or all the rest would fail."""
    while True:
        steps, images = [], []
        for part in range(_DEPLOYMENTS_PER_LONG_LIFE):
            scenario = _survivable_deployment(random)
            names = {image.name: f"r{part}-{image.name}" for image in scenario.images}
            images += (image._replace(name=names[image.name]) for image in scenario.images)
            steps += (step._replace(image=names.get(step.image, step.image)) for step in scenario.steps)
        if _ends_well(run := _run(random, Scenario((*steps, _SHUTDOWN), tuple(images)))):
            return run


def _survivable_deployment(random: Random) -> Scenario:
    """It has no shutdown, and ends with a healthy upgrade for each of the two slots."""
    while True:
        scenario = _undamaged_deployment(random)
        steps = (*scenario.steps[:-1], Step("cancel"), *_healthy_upgrades(random, 2))
        # In a long life there is an image to replace, and one to roll back to.
        trial = scenario._replace(steps=(*_healthy_upgrades(random, 2), *steps))
        if _ends_well(run := _run(random, trial)) and _failures_in(run):
            return scenario._replace(steps=steps)


def _ends_well(run: Run) -> bool:
    return not any(result.exception for result in run.steps[-12:])


def _run(random: Random, scenario: Scenario) -> Run:
    steps = (
        step._replace(digest=random.randbytes(DIGEST_LENGTH)) if step.do in STARTS else step
        for step in scenario.steps
    )
    return simulate_traced(scenario._replace(steps=tuple(steps)), random.getrandbits(32))


def _failures_in(run: Run) -> int:
    return sum(each.phase in (Phase.Failed, Phase.Rollback_Required) for each in outcomes(run).values())


def _life_of(run: Run) -> _Life:
    records = list(traced_records(run, _START_NS))
    return _Life(
        records, sum(not record.is_event for record in records), len(outcomes(run)), _failures_in(run)
    )


def _repeated(lives: list[_Life], frames: int) -> Iterator[Batch]:
    random = np.random.default_rng(1)
    simulated = Batch.from_records([record for life in lives for record in life.records])
    sizes = np.array([len(life.records) for life in lives])
    frames_so_far = np.cumsum([life.frames for life in lives])
    coordinators = records = 0
    now_ns = _START_NS
    while frames > 0:
        count = min(int(frames_so_far.searchsorted(frames)) + 1, len(lives))
        batch = simulated.take(slice(sizes[:count].sum()))
        _rename(batch, np.arange(count).repeat(sizes[:count]) + coordinators + 1, records)
        batch.time_ns = now_ns + _overlapping_times(batch.time_ns, sizes[:count], random)
        batch = batch.take(np.argsort(batch.time_ns, kind="stable"))
        for first in range(0, len(batch), RECORDS_PER_BATCH):
            yield batch.take(slice(first, first + RECORDS_PER_BATCH))
        frames -= frames_so_far[count - 1]
        coordinators, records, now_ns = coordinators + count, records + len(batch), batch.time_ns[-1]


def _rename(batch: Batch, coordinator: Ints, first_serial: int) -> None:
    """Give each row its coordinator, and each failure text a number of its own."""
    batch.buffer = buffer = batch.buffer.copy()
    origin = np.uint64((ORIGIN_PREFIX | Recorder.Trace) << RECORDER_SHIFT)
    batch.channel = batch.channel | origin | coordinator.astype(np.uint64) << np.uint64(ORIGIN_SHIFT)
    named = ~batch.is_event | np.isin(buffer[batch.start + 1], (EventType.Spawn, EventType.Spawn_Failed))
    at = batch.start + np.where(batch.is_event, PREFIX_LENGTH, HEADER.by_name["coordinator"].offset)
    scatter(buffer, at[named], coordinator[named].astype(">u8")[:, None].view(np.uint8))
    rows = np.flatnonzero(~batch.is_event & (buffer[batch.start + KIND_OFFSET] == Kind.Failure_Message))
    digits = (rows + first_serial)[:, None] // 10 ** np.arange(SERIAL_DIGITS)[::-1] % 10 + ord("0")
    scatter(buffer, (batch.start + batch.length)[rows] - SERIAL_DIGITS, digits.astype(np.uint8))


def _overlapping_times(time_ns: Ints, sizes: Ints, random: np.random.Generator) -> Ints:
    """Every step takes a little longer, and each life falls somewhere within the longest."""
    firsts = sizes.cumsum() - sizes
    jittered = time_ns + random.exponential(_MEAN_JITTER_NS, len(time_ns)).astype(np.int64).cumsum()
    elapsed = jittered - jittered[firsts].repeat(sizes)
    durations = elapsed[firsts + sizes - 1]
    starts = random.integers(0, durations.max() - durations + 1)
    return (elapsed + starts.repeat(sizes)) // 1000 * 1000  # strace counts microseconds
