"""PPO with the Nature CNN and the standard preprocessing. Each imports only its own library."""

import os

from benchmarks.timing import Job
from benchmarks.workloads import Workload

SETTINGS = {"learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01, "seed": 0}


def _device() -> str:
    return os.environ["BENCHMARK_DEVICE"]


def with_pyacrl(workload: Workload) -> Job:
    import pyacrl

    agent = pyacrl.PPO(
        workload.env_id,
        num_envs=workload.num_envs,
        hidden=(),
        device=_device(),
        precision=os.environ["BENCHMARK_PRECISION"],
        **workload.settings,
        **SETTINGS,
    )
    return lambda rollouts: agent.learn(rollouts * workload.steps)


def bare_envs(workload: Workload) -> Job:
    """Random actions and no learning, which is the most that any trainer could reach."""
    import gymnasium
    import numpy as np

    envs = gymnasium.make_vec(f"ale_py:{workload.env_id}", workload.num_envs)
    envs.reset(seed=0)
    shape = workload.n_steps, workload.num_envs
    actions = np.random.default_rng(0).choice(envs.single_action_space.n, shape)  # type: ignore[attr-defined]
    return lambda rollouts: [envs.step(row) and None for _ in range(rollouts) for row in actions]


def with_sb3(workload: Workload) -> Job:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import VecFrameStack

    # Its wrapper skips the frames, so the emulator must not.
    envs = make_atari_env(
        f"ale_py:{workload.env_id}", workload.num_envs, seed=0, env_kwargs={"frameskip": 1}
    )
    model = PPO(
        "CnnPolicy", VecFrameStack(envs, 4), device=_device(), **workload.settings, **SETTINGS
    )
    model.set_logger(Logger(None, []))  # the default one makes a directory in each `learn`
    return lambda rollouts: model.learn(rollouts * workload.steps, reset_num_timesteps=False)
