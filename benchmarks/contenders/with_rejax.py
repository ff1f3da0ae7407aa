"""rejax's PPO on gymnax's envs, compiled whole.

It differs from the others in ways that cost next to nothing: it clips gradients by element, clips
the value loss, steps its envs in float32 and does not bootstrap at a time limit.
"""

from typing import Any

import jax
import rejax

from benchmarks.timing import Job, Learner
from benchmarks.workloads import Workload


def _algorithm(workload: Workload) -> tuple[Any, Any]:
    """And its training loop."""
    rollout = workload.num_envs * workload.n_steps
    assert workload.batch_size and rollout % workload.batch_size == 0
    algorithm = rejax.PPO.create(
        env=workload.env_id,
        num_envs=workload.num_envs,
        num_steps=workload.n_steps,
        num_epochs=workload.n_epochs,
        num_minibatches=rollout // workload.batch_size,
        agent_kwargs={"hidden_layer_sizes": workload.hidden, "activation": workload.activation},
        ent_coef=0.0,
        max_grad_norm=0.5,
        normalize_observations=False,
        normalize_rewards=False,
    )

    # The loop of `algorithm.train` without its evaluations. The count is traced, so that one
    # compiled program serves any length of round.
    def train(state: Any, rollouts: int) -> Any:
        return jax.lax.fori_loop(0, rollouts, lambda _, s: algorithm.train_iteration(s), state)

    return algorithm, train


def learner(workload: Workload, seed: int = 0) -> Learner:
    algorithm, train = _algorithm(workload)
    state = algorithm.init_state(jax.random.PRNGKey(seed))
    compiled = jax.jit(train).lower(state, 1).compile()

    def job(rollouts: int) -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, rollouts))

    @jax.jit
    def most_likely(weights: Any, observations: Any) -> Any:
        return algorithm.actor.apply(weights, observations, method="_action_dist").mode()

    return job, lambda observations: jax.device_get(
        most_likely(state.actor_ts.params, observations)
    )


def ppo(workload: Workload) -> Job:
    return learner(workload)[0]


def population(workload: Workload) -> Job:
    algorithm, train = _algorithm(workload)
    states = jax.vmap(algorithm.init_state)(
        jax.random.split(jax.random.PRNGKey(0), workload.agents)
    )
    compiled = jax.jit(jax.vmap(train, (0, None))).lower(states, 1).compile()

    def job(rollouts: int) -> None:
        nonlocal states
        states = jax.block_until_ready(compiled(states, rollouts))

    return job
