"""The inputs that all contenders share, made before the clock starts."""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import Job
from benchmarks.workloads import Workload


class Rollout(NamedTuple):
    rewards: NDArray[np.float32]
    values: NDArray[np.float32]
    last_values: NDArray[np.float32]
    terminated: NDArray[np.bool_]


def rollout(workload: Workload) -> Rollout:
    rng = np.random.default_rng(0)
    shape = (workload.n_steps, workload.num_envs)
    return Rollout(
        rng.standard_normal(shape, np.float32),
        rng.standard_normal(shape, np.float32),
        rng.standard_normal(workload.num_envs, np.float32),
        rng.random(shape) < 0.01,
    )


def random_actions(space: Any, num_envs: int) -> NDArray[Any]:
    """Many batches for one env's action space, so that episodes end as under a random policy."""
    rng = np.random.default_rng(0)
    shape = (61, num_envs, *space.shape)
    if hasattr(space, "n"):
        return rng.integers(space.n, size=shape)
    return np.asarray(rng.uniform(space.low, space.high, shape), space.dtype)


def stepping(envs: Any, actions: Any) -> Job:
    """Step a vector env that has been reset through the batches in `actions`, over and over."""
    batches = cycle(list(actions))

    def job(calls: int) -> None:
        for _ in range(calls):
            envs.step(next(batches))

    return job


def random_stepping(envs: Any) -> Job:
    envs.reset(seed=0)
    return stepping(envs, random_actions(envs.single_action_space, envs.num_envs))
