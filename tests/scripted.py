"""Envs whose every observation and reward is known beforehand."""

import functools

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class CountingEnv(gymnasium.Env):
    """Observes and pays its step count, reusing one array. `faults` replaces a step's outcome."""

    def __init__(self, length=3, terminates=False, dtype=np.float32):
        self.observation_space, self.action_space = Box(0, 100, (1,), dtype), Box(-1, 1, (1,))
        self.length, self.terminates = length, terminates
        self.count = np.zeros(1, dtype)
        self.actions, self.faults = [], {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        fault = self.faults.pop(len(self.actions), {})
        if isinstance(fault, BaseException):
            raise fault
        self.actions.append(float(action[0]))
        self.count += 1
        ends = bool(self.count[0] == self.length)
        outcome = {"observation": self.count, "reward": float(self.count[0])} | fault
        return *outcome.values(), ends and self.terminates, ends and not self.terminates, {}


def counting_envs(count, mode=AutoresetMode.SAME_STEP, **options):
    make = functools.partial(CountingEnv, **options)
    return SyncVectorEnv([make] * count, copy=False, autoreset_mode=mode)


class CountingTensors:
    """A batch of CountingEnv as a tensor env."""

    def __init__(self, num_envs, device="cpu"):
        self.single_observation_space, self.single_action_space = (
            Box(0, 100, (1,)),
            Box(-1, 1, (1,)),
        )
        self.num_envs, self.count = num_envs, torch.zeros(num_envs, 1, device=device)
        self.actions = []

    def reset(self, *, seed):
        return self.count.zero_(), {}

    def step(self, actions):
        assert actions.device == self.count.device
        self.actions.append(actions)
        final = self.count + 1
        ends = final == 3
        self.count.copy_(final.masked_fill(ends, 0))
        return self.count, final, torch.zeros_like(ends), ends, {"final_obs": final}


def logged_episodes(folder):
    """The rows of Stable-Baselines3's Monitor files there, under their two lines of header."""
    return sum(len(path.read_text().splitlines()) - 2 for path in folder.glob("*monitor.csv"))
