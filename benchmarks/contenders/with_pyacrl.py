"""pyacrl."""

from typing import Any

import pyacrl
from benchmarks.contenders import inputs
from benchmarks.timing import Job, repeat
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload


def _train(algorithm: Any, workload: Workload, **options: str) -> Job:
    agent = algorithm(
        workload.env_id,
        num_envs=workload.num_envs,
        hidden=workload.hidden,
        activation=workload.activation,
        seed=0,
        **workload.settings,
        **{"device": "cpu", "engine": "fused"} | options,
    )

    def job(rollouts: int) -> None:
        expected = agent.num_timesteps + rollouts * workload.steps
        agent.learn(rollouts * workload.steps)
        assert agent.num_timesteps == expected

    return job


def ppo(workload: Workload, **options: str) -> Job:
    return _train(pyacrl.PPO, workload, **options)


def ppo_torch(workload: Workload) -> Job:
    return ppo(workload, engine="torch")


def a2c(workload: Workload) -> Job:
    return _train(pyacrl.A2C, workload)


def step(workload: Workload) -> Job:
    envs = pyacrl.make_vec(workload.env_id, num_envs=workload.num_envs, device="cpu")
    return inputs.random_stepping(envs)


def gae(workload: Workload) -> Job:
    rewards, values, last_values, terminated = inputs.rollout(workload)
    # No `out=`: the peers allocate their results too.
    return repeat(
        lambda: pyacrl.gae(
            rewards, values, last_values, terminated, gamma=GAMMA, gae_lambda=GAE_LAMBDA
        )
    )
