"""pyacrl."""

from functools import partial
from typing import Any

import pyacrl
from benchmarks.contenders import inputs
from benchmarks.timing import Job, Learner, repeat
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload


def make_agent(workload: Workload, seed: int, algorithm: str = "PPO", **options: Any) -> Any:
    return getattr(pyacrl, algorithm)(
        workload.env_id,
        num_envs=workload.num_envs,
        hidden=workload.hidden,
        seed=seed,
        **workload.settings,
        **workload.memory,
        **({"shared": True, "sequence_length": workload.n_steps} if workload.recurrent else {}),
        **{"device": "cpu", "engine": "fused", "activation": workload.activation} | options,
    )


def learner(workload: Workload, seed: int = 0, algorithm: str = "PPO", **options: Any) -> Learner:
    agent = make_agent(workload, seed, algorithm, **options)

    def job(rollouts: int) -> None:
        expected = agent.num_timesteps + rollouts * workload.steps
        agent.learn(rollouts * workload.steps)
        assert agent.num_timesteps == expected

    return job, agent.predict


def ppo(workload: Workload, **options: Any) -> Job:
    return learner(workload, **options)[0]


elu, silu, gelu = (partial(ppo, activation=name) for name in ("elu", "silu", "gelu"))
layer_norm = partial(ppo, layer_norm=True)


def population(workload: Workload) -> Job:
    agents = pyacrl.Population(make_agent(workload, seed) for seed in range(workload.agents))

    def job(rollouts: int) -> None:
        expected = sum(agent.num_timesteps for agent in agents) + rollouts * workload.steps
        agents.learn(rollouts * workload.steps // workload.agents)
        assert sum(agent.num_timesteps for agent in agents) == expected

    return job


def ppo_torch(workload: Workload) -> Job:
    return ppo(workload, engine="torch")


def a2c(workload: Workload) -> Job:
    return learner(workload, algorithm="A2C")[0]


def trpo(workload: Workload) -> Job:
    return learner(workload, algorithm="TRPO")[0]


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
