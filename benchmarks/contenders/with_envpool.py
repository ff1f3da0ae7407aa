"""EnvPool in synchronous mode."""

import envpool
import numpy as np

from benchmarks.contenders import inputs
from benchmarks.timing import Job
from benchmarks.workloads import Workload


def step(workload: Workload, threads: int) -> Job:
    envs = envpool.make(
        workload.env_id,
        env_type="gymnasium",
        num_envs=workload.num_envs,
        num_threads=min(workload.num_envs, threads),
        seed=0,
    )
    envs.reset()
    actions = inputs.random_actions(envs.action_space, workload.num_envs)
    # EnvPool's own integer type, which spares it a conversion in each call.
    return inputs.stepping(envs, actions.astype(np.int32) if actions.dtype.kind == "i" else actions)
