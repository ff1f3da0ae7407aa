"""Jitted JAX: GAE as a scan over arrays that are JAX's already, and recurrent PPO."""

from functools import partial

import jax

from benchmarks import jax_ppo, jax_recurrent_ppo
from benchmarks.contenders import inputs
from benchmarks.timing import Job, repeat
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload


def gae(workload: Workload) -> Job:
    arrays = jax.device_put(tuple(inputs.rollout(workload)))
    scan = jax.jit(partial(jax_ppo.gae, gamma=GAMMA, gae_lambda=GAE_LAMBDA))
    # Both results come from one program, so waiting for one is enough.
    return repeat(lambda: scan(*arrays)[1].block_until_ready())


def recurrent_ppo(workload: Workload) -> Job:
    shape = {"num_envs": workload.num_envs, "hidden": workload.hidden}
    config = jax_recurrent_ppo.Config(**shape, **workload.settings, **workload.memory)
    return jax_recurrent_ppo.PPO(config).train
