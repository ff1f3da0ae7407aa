"""Measures what an env's step costs, on a spare env."""

import contextlib
import functools
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyacrl.arrays import BOOL, FLOAT64, HOST
from pyacrl.envs.hosted.local import Env, LocalBatch
from pyacrl.envs.hosted.streams import global_streams
from pyacrl.envs.hosted.workers import sharing
from pyacrl.envs.hosted.workers.member import Description
from pyacrl.envs.hosted.workers.processes import Processes, send
from pyacrl.envs.replay import any_actions

STEPS = 48
QUICK_STEP = 20e-6  # seconds, under which workers never pay
_SECONDS = 0.1  # after which no more steps are begun
_LONGEST = 3.0  # seconds of stepping, after which a trial is given up


class Cost(NamedTuple):
    seconds: float  # of one env's usual step
    waits: bool  # it spends much of its time asleep, or on a socket
    # What only a spare env shows.
    shares: str | None = None  # something outside it that it changes, as its copies would see
    classes: Sequence[tuple[str, str]] = ()
    marks: dict[str, Any] | None = None  # of their `SharedState`
    description: Description | None = None  # None if there is more to know than it and the next say
    gives_masks: bool = False


class Stopwatch:
    """For steps on one thread. Other work on a busy machine does not count."""

    def __init__(self) -> None:
        self.laps: list[float] = []
        self._asleep: list[float] = []

    def time(self, step: Callable[..., Any], *arguments: Any) -> Any:
        sleeps, queued = _sleeps(), _queued()
        start, used = time.perf_counter(), time.thread_time()
        result = step(*arguments)
        busy, elapsed = time.thread_time() - used, time.perf_counter() - start
        asleep = max(elapsed - busy - (_queued() - queued), 0) if _sleeps() > sleeps else 0
        self._asleep.append(asleep)
        self.laps.append(busy + asleep)
        return result

    def cost(self, num_envs: int) -> Cost:
        busy, asleep = sum(self.laps) - sum(self._asleep), sum(self._asleep)
        if len(self.laps) > 1:  # one wait, as for a file that is read once, shows no habit
            asleep -= max(self._asleep)
        return Cost(statistics.median(self.laps) / num_envs, asleep > busy / 4)


def measure(make: Callable[[], Env], seed: int, looks_for_sharing: bool = False) -> Cost | None:
    """In a process of its own, so that this one stays as it was.

    None if the env fails there, which also shows up one that cannot live in a fork.
    """
    trial = Processes()
    try:
        trial.start("a spare env", functools.partial(_report, make, seed, looks_for_sharing))
        trial.wait(trial.pipes[0].poll)
        is_made = trial.receive(0)
        cost: Cost | None = trial.receive(0) if is_made and trial.pipes[0].poll(_LONGEST) else None
    except (RuntimeError, OSError):
        return None
    finally:
        trial.stop()
    return cost


def _report(make: Callable[[], Env], seed: int, looks_for_sharing: bool, pipe: Any) -> None:
    with contextlib.ExitStack() as undo:
        try:
            streams, batch = global_streams(), LocalBatch(make, 1).owned()
            undo.callback(batch.close)
            send(pipe, True)
            if batch.envs.render_mode == "human" or batch.identity & batch.envs.borrowed:
                cost = None  # it draws on the screen, or exists only once
            else:
                cost = _play(batch, seed)
            if cost and looks_for_sharing and cost.seconds > QUICK_STEP:
                cost = _with_sharing(cost, batch, make, seed)
                if global_streams() != streams:
                    cost = cost._replace(shares="a global random stream")
            send(pipe, cost)
        except Exception:  # training will report it, in its own words
            send(pipe, None)
        pipe.poll(None)


def _with_sharing(cost: Cost, batch: LocalBatch, make: Callable[[], Env], seed: int) -> Cost:
    """The first env has filled any caches, so what a second one changes is state."""
    classes = sharing.classes_of(batch.envs.envs[0])
    shared = sharing.SharedState(classes, make)
    with contextlib.closing(LocalBatch(make, 1).owned()) as second:
        _play(second, seed + 1, to_an_ending=len(shared.marks) > 1)
        changed = shared.changed()
    description = None if batch.has_statistics else Description.of(batch)
    return Cost(*cost[:2], changed, classes, shared.marks, description, batch.gives_masks)


def _play(batch: LocalBatch, seed: int, to_an_ending: bool = False) -> Cost:
    batch.probe(seed)
    if batch.gives_masks:
        batch.prepare(HOST, True)
        batch.reset(seed)
    watch, random = Stopwatch(), np.random.default_rng(seed)
    rows, deadline = [np.zeros(1, x) for x in (FLOAT64, BOOL, BOOL)], time.monotonic() + _SECONDS
    while not watch.laps or (len(watch.laps) < STEPS and time.monotonic() < deadline):
        watch.time(batch.step, any_actions(batch, random), *rows)
    deadline += _SECONDS
    while to_an_ending and not (rows[1] | rows[2]) and time.monotonic() < deadline:
        batch.step(any_actions(batch, random), *rows)
    return watch.cost(1)


def _sleeps() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _queued() -> float:
    """Seconds for which this thread has waited for a core."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
