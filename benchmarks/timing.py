"""Calibrated, interleaved timing, so that a drift in the machine's speed hits everyone alike."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Job = Callable[[int], object]  # does that many units of work and returns when they are finished
Timer = Callable[[int], float]  # the same, and returns the seconds that they took
Learner = tuple[Job, Callable[[Any], Any]]  # trains, and gives greedy actions for observations
Setup = Callable[[], Timer]

LONG_TURN = 3  # times the length that was asked for; such a contender sits out every other round
CLOSE = 1.3  # a short trial cannot tell apart two ways that differ by less, so both take turns


class Done(NamedTuple):
    """What a job returns if it cannot stop at exactly the units that were asked for."""

    units: float


class NotInstalledError(Exception):
    """An optional peer is absent, which is not a failure."""


class WorkerError(Exception):
    """A failure in another process, whose output is the message."""


@dataclass
class Result:
    units: int = 0  # per round
    seconds: list[float] = field(default_factory=list)  # per unit, one entry a round
    way: str = ""  # which of its ways was timed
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
        done = job(units)
        return (time.perf_counter() - start) * (units / done.units if type(done) is Done else 1)

    return timer


def calibrate(timer: Timer, seconds: float) -> float:
    """Warm up, then return about how long one unit takes."""
    timer(1)
    units = 1
    while (elapsed := timer(units)) < seconds / 4:
        units = max(2 * units, min(round(units * seconds / 3 / max(elapsed, 1e-9)), 100 * units))
    return elapsed / units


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
    contenders: Mapping[str, Setup | Mapping[str, Setup]], seconds: float, repeats: int
) -> dict[str, Result]:
    """Set each contender up, then time them in turn. One with several ways gets its best median."""
    results = {name: Result() for name in contenders}
    entries: list[tuple[str, Result, Timer, bool]] = []
    for name, setups in contenders.items():
        with recording_failure(results[name]):
            named = setups if isinstance(setups, Mapping) else {"": setups}
            timers = {way: setup() for way, setup in named.items()}
            trials = {way: calibrate(timer, seconds) for way, timer in timers.items()}
            least = min(trials.values())
            is_long = least > LONG_TURN * seconds  # and so its trial was long enough to trust
            entries += [
                (name, Result(max(1, round(seconds / unit)), way=way), timers[way], is_long)
                for way, unit in trials.items()
                if unit <= least * (1 if is_long else CLOSE)
            ]
    for turn in range(repeats):
        for _, result, timer, is_long in entries:
            if not result.error and not (is_long and turn % 2):
                with recording_failure(result):
                    result.seconds.append(timer(result.units) / result.units)
    # The best of a contender's ways comes last, unless one has failed.
    for name, result, _, _ in sorted(entries, key=lambda entry: -(entry[1].median or 0)):
        results[name] = result
    return results
