"""Whether envs go to workers, and to how many."""

import contextlib
import contextvars
import functools
import logging
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator

from gymnasium.vector import AutoresetMode

from pyacrl import machine
from pyacrl.arrays import Array
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted.local import Env, LocalBatch
from pyacrl.envs.hosted.workers import sharing, trial
from pyacrl.envs.hosted.workers.batch import WorkerBatch
from pyacrl.envs.hosted.workers.processes import start_method
from pyacrl.envs.hosted.workers.vector import WorkerEnvs

logger = logging.getLogger("pyacrl")

MOST_ENVS = 1024  # since each may need a process
_MOST_UNASKED = 64  # processes beyond the cores, for envs that wait
# Seconds, for a batch and for each of its workers.
_SIGNALS, _START = (40e-6, 2e-6), (0.2, 0.05)
_FEWEST_COPIES = 4  # for evaluation, that repay starting workers
_LEAST_GAIN = 1.25
_IS_RESTING = contextvars.ContextVar("is_resting", default=False)


@contextlib.contextmanager
def resting() -> Iterator[None]:
    """Workers that an id takes unasked meanwhile start only when their envs are needed."""
    token = _IS_RESTING.set(True)
    try:
        yield
    finally:
        _IS_RESTING.reset(token)


def in_workers(
    make: Callable[[], Env], is_busy: bool | None, count: int, seed: int, threads: int | None
) -> EnvBatch:
    """A process a core if the env is seen to keep one busy, and otherwise a process an env."""
    cores = machine.thread_count(threads)
    if is_busy is None and count > cores:
        cost = trial.measure(make, seed)
        is_busy = cost is not None and not cost.waits
    workers = _fewest(count, cores) if is_busy else count
    batch = WorkerBatch(WorkerEnvs(make, count, seed, workers, AutoresetMode.SAME_STEP))
    batch.make_copy = functools.partial(in_workers, make, is_busy)
    return batch.owned()


def where_it_pays(
    make: Callable[[], Env], is_id: bool, count: int, seed: int, threads: int | None, steps: int
) -> EnvBatch:
    """For a run of `steps`. The results are the same either way. A function only gets advice."""
    cores = min(machine.thread_count(threads), machine.thread_count(None))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not (steps and can_fork and cores > 1 and 1 < count <= MOST_ENVS):
        return LocalBatch(make, count)
    if not is_id or start_method() != "fork":  # spawn needs a __main__ guard, and takes seconds
        return _AdvisingBatch(make, count, functools.partial(_plan, count, cores, steps))
    cost = trial.measure(make, seed, True)
    if cost and cost.shares:  # in workers, they would play other episodes
        logger.info(f"the envs stay in this process, since they share {cost.shares}")
    elif cost and (workers := _plan(count, cores, steps, cost)):
        known = cost.description if _IS_RESTING.get() else None
        try:
            envs = WorkerEnvs(make, count, seed, workers, AutoresetMode.DISABLED, known)
        except Exception as error:
            logger.info(f"the envs stay in this process, since they fail in workers: {error}")
        else:
            batch = WorkerBatch(envs)
            batch.gives_masks = cost.gives_masks
            batch.shared = sharing.SharedState(cost.classes).keep_settings(cost.marks or {})
            logger.info(f"{batch.name} steps in {workers} worker processes")
            batch.width, batch.widest = LocalBatch.width, count  # so that it scores as they would
            batch.make_copy = functools.partial(_copy, make, workers)
            return batch
    return LocalBatch(make, count)


def _copy(make: Callable[[], Env], workers: int, count: int, seed: int, _: int | None) -> EnvBatch:
    if count < _FEWEST_COPIES:
        return LocalBatch(make, count).owned()
    envs = WorkerEnvs(make, count, seed, _fewest(count, workers), AutoresetMode.DISABLED)
    return WorkerBatch(envs).owned()


def _plan(count: int, cores: int, steps: int, cost: trial.Cost) -> int:
    """How many workers would pay, or 0."""
    workers = _fewest(count, max(cores, _MOST_UNASKED) if cost.waits else cores)
    here = cost.seconds * count
    there = cost.seconds * math.ceil(count / workers) + _SIGNALS[0] + _SIGNALS[1] * workers
    repays_start = (here - there) * steps / count > _START[0] + _START[1] * workers
    is_slow = cost.seconds > trial.QUICK_STEP
    return workers if is_slow and here > _LEAST_GAIN * there and repays_start else 0


def _fewest(count: int, most: int) -> int:
    """Workers whose longest share is as short as with `most`."""
    return math.ceil(count / math.ceil(count / most))


class _AdvisingBatch(LocalBatch):
    """Times its first steps, and says so if workers would pay."""

    def __init__(
        self, make: Callable[[], Env], count: int, plan: Callable[[trial.Cost], int]
    ) -> None:
        super().__init__(make, count)
        self._plan, self._stopwatch = plan, trial.Stopwatch()

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        watch = self._stopwatch
        if len(watch.laps) == trial.STEPS:
            return super()._step(actions, rewards, terminated, truncated)
        finals = watch.time(super()._step, actions, rewards, terminated, truncated)
        is_due = len(watch.laps) == trial.STEPS and self.envs.render_mode != "human"
        if is_due and self._plan(watch.cost(self.num_envs)):
            _advise(self.name)
        return finals


@functools.cache
def _advise(name: str) -> None:
    logger.warning(
        f"{name} is slow to step, and would train faster in worker processes: pass "
        "vectorization_mode='async', or 'sync' to stay in this process and not be told"
    )
