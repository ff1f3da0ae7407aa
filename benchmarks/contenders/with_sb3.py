"""Stable-Baselines3, with no Monitor and no logging."""

from functools import partial
from typing import Any

import gymnasium
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.contenders import inputs
from benchmarks.timing import Job, Learner, repeat
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def learner(workload: Workload, seed: int = 0, algorithm: Any = PPO) -> Learner:
    model = algorithm(
        "MlpPolicy",
        DummyVecEnv([partial(gymnasium.make, workload.env_id)] * workload.num_envs),
        policy_kwargs={
            "net_arch": {"pi": list(workload.hidden), "vf": list(workload.hidden)},
            "activation_fn": ACTIVATIONS[workload.activation],
        },
        seed=seed,
        device="cpu",
        **workload.settings,
    )
    model.set_logger(Logger(None, []))  # the default one makes a directory in each `learn`
    return (
        lambda rollouts: model.learn(rollouts * workload.steps, reset_num_timesteps=False),
        lambda observations: model.predict(observations, deterministic=True)[0],
    )


def ppo(workload: Workload) -> Job:
    return learner(workload)[0]


def a2c(workload: Workload) -> Job:
    return learner(workload, algorithm=A2C)[0]


def trpo(workload: Workload) -> Job:
    from sb3_contrib import TRPO

    return learner(workload, algorithm=TRPO)[0]


def gae(workload: Workload) -> Job:
    rewards, values, last_values, terminated = inputs.rollout(workload)
    space = gymnasium.spaces.Discrete(2)
    buffer = RolloutBuffer(
        workload.n_steps,
        space,
        space,
        device="cpu",
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        n_envs=workload.num_envs,
    )
    buffer.rewards[:] = rewards
    buffer.values[:] = values
    buffer.episode_starts[1:] = terminated[:-1]
    last = torch.from_numpy(last_values)
    return repeat(lambda: buffer.compute_returns_and_advantage(last, terminated[-1]))
