"""The inputs that all contenders share, made before the clock starts."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.machine import ROOT
from benchmarks.timing import Job
from benchmarks.worker import undo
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
    if hasattr(space, "nvec"):
        return rng.integers(space.nvec, size=shape)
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


def maker(env: str) -> Callable[[], Any]:
    """For a Gymnasium id, or for "module:function"."""
    module, _, name = env.partition(":")
    if name.isidentifier():
        return getattr(import_module(module), name)
    return partial(import_module("gymnasium").make, env)


def folder() -> Path:
    """In the project, since /tmp may not be a disk."""
    (ROOT / "build").mkdir(exist_ok=True)
    return Path(undo.enter_context(tempfile.TemporaryDirectory(dir=ROOT / "build")))


def observations(space: Any, count: int) -> NDArray[np.float32]:
    """One alone is not a batch."""
    return np.zeros((count, *space.shape)[count == 1 :], np.float32)
