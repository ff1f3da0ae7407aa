"""One small env twice: in Python, and as a program written by hand in C."""

import ctypes

import gymnasium
import numpy as np
from gymnasium import spaces

from pyacrl.envs.compiled.program import Program

LIMIT = 9


class Walker(gymnasium.Env):
    observation_space = spaces.Dict(
        at=spaces.Box(0, 9, (2,)), phase=spaces.Tuple([spaces.Discrete(3, start=4)])
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 0])

    def draw(self, below):
        self.stream = (self.stream * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.stream >> 33) % below

    def observe(self):
        return {"at": np.array([self.x, self.y], np.float32), "phase": (4 + self.x % 3,)}

    def action_masks(self):
        return np.array([self.x > 0, True, True, True, self.y < 2])

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.stream = seed
        self.x, self.y = self.draw(3), 0
        return self.observe(), {"x": self.x}

    def step(self, action):
        self.x += int(action[0]) + self.draw(2)
        self.y += int(action[1])
        info = {"x": self.x} | ({"is_success": self.y == 2} if self.x >= 6 else {})
        return self.observe(), 0.1 * (action[0] + 1 + self.y), self.x >= 6, False, info


def make_walker():
    return gymnasium.wrappers.TimeLimit(Walker(), LIMIT)


class WalkerProgram(Program):
    name, has_masks, max_episode_steps = "Walker", True, LIMIT
    observation_space, action_space = Walker.observation_space, Walker.action_space
    info_paths, info_dtypes = (("x",), ("is_success",)), (np.dtype(int), np.dtype(bool))

    def __init__(self, library, count, cliff=-1, delay=0, functions=("reset", "step")):
        self.library, self.count = library, count
        self.constants, self.states = np.array([cliff, delay]), np.zeros((count, 4), np.uint64)
        self.reset_address, self.step_address = (
            ctypes.cast(library[name], ctypes.c_void_p).value for name in functions
        )
        self.constants_address = self.constants.ctypes.data
        self.state_addresses = self.states.ctypes.data + 32 * np.arange(count, dtype=np.uint64)

    def seed(self, index, seed):
        self.states[index, 0] = seed % 2**64

    def error(self, index, code):
        return {1: AssertionError("a masked action"), 2: OverflowError("off the cliff")}[code]

    def get_state(self):
        return {"states": self.states[:, :3].copy()}

    def set_state(self, state):
        self.states[:, :3] = state["states"]

    def sibling(self, count):
        return WalkerProgram(self.library, count, *self.constants)

    def get_attr(self, name):
        return [self.constants[0]] * self.count if name == "cliff" else super().get_attr(name)

    def set_attr(self, name, values):
        if name != "cliff":
            super().set_attr(name, values)
        self.constants[0] = values[0]
