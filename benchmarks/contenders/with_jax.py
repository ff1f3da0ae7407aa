"""GAE as a jitted JAX scan, on inputs that are already JAX arrays."""

from functools import partial

import jax

from benchmarks import jax_ppo
from benchmarks.contenders import inputs
from benchmarks.timing import Job, repeat
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload


def gae(workload: Workload) -> Job:
    arrays = jax.device_put(tuple(inputs.rollout(workload)))
    scan = jax.jit(partial(jax_ppo.gae, gamma=GAMMA, gae_lambda=GAE_LAMBDA))
    # Both results come from one program, so waiting for one is enough.
    return repeat(lambda: scan(*arrays)[1].block_until_ready())
