"""Calibrated, interleaved timing, so that a drift in the machine's speed hits everyone alike."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

PAUSE = 0.25
Job = Callable[[int], object]  # does that many units of work and returns when they are finished
Timer = Callable[[int], float]  # the same, and returns the seconds that they took
Learner = tuple[Job, Callable[[Any], Any]]  # trains, and gives greedy actions for observations


class NotInstalledError(Exception):
    """An optional peer is absent, which is not a failure."""


class WorkerError(Exception):
    """A failure in another process, whose output is the message."""


@dataclass
class Result:
    units: int = 0  # per round
    seconds: list[float] = field(default_factory=list)  # per unit, one entry a round
    peak_rss: int | None = None
    skipped: str | None = None
    error: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds and not self.error else None


def repeat(call: Callable[[], object]) -> Job:
    def job(units: int) -> None:
        for _ in range(units):
            call()

    return job


def wall_clock(job: Job) -> Timer:
    def timer(units: int) -> float:
        start = time.perf_counter()
        job(units)
        return time.perf_counter() - start

    return timer


def calibrate(timer: Timer, seconds: float) -> int:
    """Warm up, then find the number of units that take about `seconds`."""
    timer(1)
    units = 1
    while (elapsed := timer(units)) < seconds / 10:
        units *= 4
    return max(1, round(units * seconds / elapsed))


@contextmanager
def recording_failure(result: Result) -> Iterator[None]:
    """One contender's failure must not cost the others their figures."""
    try:
        yield
    except NotInstalledError as error:
        result.skipped = f"{error} is not installed"
    except WorkerError as error:
        result.error = str(error)
    except Exception:
        result.error = traceback.format_exc()


def compare(
    setups: Mapping[str, Callable[[], Timer]], seconds: float, repeats: int, pause: float = 0.0
) -> dict[str, Result]:
    """Set each contender up once, then time them in turn, `pause` seconds apart."""
    results = {name: Result() for name in setups}
    timers: dict[str, Timer] = {}
    for name, setup in setups.items():
        with recording_failure(results[name]):
            timer = setup()
            results[name].units = calibrate(timer, seconds)
            timers[name] = timer
    for _ in range(repeats):
        for name, timer in timers.items():
            result = results[name]
            if not result.error:
                time.sleep(pause)
                with recording_failure(result):
                    result.seconds.append(timer(result.units) / result.units)
    return results
