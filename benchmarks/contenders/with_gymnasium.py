"""Gymnasium's own vector envs."""

import gymnasium

from benchmarks.contenders import inputs
from benchmarks.timing import Job
from benchmarks.workloads import Workload


def _step(workload: Workload, mode: str) -> Job:
    return inputs.random_stepping(gymnasium.make_vec(workload.env_id, workload.num_envs, mode))


def step_numpy(workload: Workload) -> Job:
    return _step(workload, "vector_entry_point")


def step_sync(workload: Workload) -> Job:
    return _step(workload, "sync")
