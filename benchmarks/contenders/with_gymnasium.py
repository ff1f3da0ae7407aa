"""Gymnasium's envs, and a PettingZoo game, with no trainer."""

import gymnasium
import numpy as np

from benchmarks.contenders import inputs
from benchmarks.timing import Job, repeat
from benchmarks.workloads import Workload


def step(workload: Workload, mode: str | None = None, **options: object) -> Job:
    envs = gymnasium.make_vec(workload.env_id, workload.num_envs, mode, **options)
    job = inputs.random_stepping(envs)
    return lambda units: job(units * workload.n_steps)


def step_own(workload: Workload) -> Job:
    makers = [inputs.maker(workload.env_id)] * workload.num_envs
    return inputs.random_stepping(gymnasium.vector.SyncVectorEnv(makers))


def seeding(workload: Workload, mode: str) -> Job:
    return repeat(
        lambda: gymnasium.make_vec(workload.env_id, workload.num_envs, mode).reset(seed=0)
    )


def single_step(env_id: str) -> Job:
    env = gymnasium.make(env_id, max_episode_steps=-1)
    action = np.zeros(env.action_space.shape, np.float32)
    env.reset(seed=0)
    return repeat(lambda: env.step(action))


def game(workload: Workload) -> Job:
    """Counts players' actions, as a trainer does."""
    env = inputs.maker(workload.env_id)()
    env.reset(seed=0)

    def job(units: int) -> None:
        for index in range(units * workload.steps // len(env.possible_agents)):
            env.step(dict.fromkeys(env.agents, index % 5))
            if not env.agents:
                env.reset()

    return job
