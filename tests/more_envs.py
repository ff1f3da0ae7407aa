"""More envs as people write them: terser, with lists, text, lambdas and Gymnasium's own helpers."""

import math
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

MAP = ["S..#", ".#..", "...#", "#..G"]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
NAMES = list(MOVES)


class Maze(gymnasium.Env):
    """A map in text, moves by name, a list as a place, `match`, `:=` and a nested info."""

    def __init__(self, slip=0.1):
        self.slip, self.rows = slip, MAP
        self.observation_space, self.action_space = Discrete(16), Discrete(4)

    @staticmethod
    def inside(r, c):
        return 0 <= r < len(MAP) and 0 <= c < len(MAP[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pos = [0, 0]
        self.bumps = self.t = 0
        return 0, {}

    def step(self, action):
        if (luck := self.np_random.random()) < self.slip:
            action = int(luck * 1000) % 4
        dr, dc = MOVES[NAMES[action]]
        r, c = self.pos[0] + dr, self.pos[1] + dc
        if self.inside(r, c) and self.rows[r][c] != "#":
            self.pos[0], self.pos[1] = r, c
        else:
            self.bumps += 1
        match action:
            case 0 | 2:
                reward = -2
            case 1:
                reward = -1
            case _:
                reward = -0.5
        self.t += 1
        won = MAP[self.pos[0]][self.pos[1]] == "G"
        info = {"is_success": won, "counts": {"bumps": self.bumps, "steps": self.t}}
        return self.pos[0] * 4 + self.pos[1], reward + 10 * won, won, self.t >= 30, info


class Fees(NamedTuple):
    rate: float = 0.002
    least: float = 0.01


class Portfolio(gymnasium.Env):
    """A softmax, sliding windows, sorting, a nested function and a lambda."""

    def __init__(self, assets=4, window=5):
        self.assets, self.window, self.fees = assets, window, Fees()
        returns = np.random.default_rng(0).normal(0, 0.02, (300, assets))
        self.prices = np.exp(returns.cumsum(axis=0))
        self.action_space = Box(-3, 3, (assets,))
        self.observation_space = Dict(
            history=Box(-np.inf, np.inf, (window, assets)), weights=Box(0, 1, (assets,))
        )

    def _obs(self):
        recent = self.prices[self.t - self.window : self.t]
        history = np.log(recent / recent[-1])
        history = (history - history.mean(axis=0, keepdims=True)) / (history.std() + 1e-8)
        history = np.nan_to_num(history)
        return {"history": history.astype("float32"), "weights": self.weights.astype(np.float32)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        options = options or {}
        self.t = options.get("start", self.window) + int(self.np_random.integers(200))
        self.end, self.value = self.t + 25, 1.0
        self.weights = self.np_random.dirichlet(np.ones(self.assets))
        return self._obs(), {}

    def step(self, action):
        def softmax(x):
            e = np.exp(x - np.max(x))
            return e / e.sum()

        charge = lambda turnover: max(self.fees.rate * turnover, self.fees.least / 100)  # noqa: E731
        target = softmax(np.asarray(action, dtype=np.float64))
        growth = self.prices[self.t] / self.prices[self.t - 1]
        gain = np.average(growth, weights=target) - charge(np.abs(target - self.weights).sum())
        self.value *= gain
        self.weights, self.t = target, self.t + 1
        best = np.argsort(growth)[::-1][0]
        info = {"value": self.value, "on_best": target[best], "spread": np.ptp(growth)}
        return self._obs(), math.log(gain), False, self.t == self.end, info


class Clinic(gymnasium.Env):
    """Lists that are changed in place, a queue of tuples, and built-ins."""

    def __init__(self, doctors=3):
        self.doctors = doctors
        self.action_space = MultiBinary(doctors)
        self.observation_space = MultiDiscrete([10] + [5] * doctors)
        self.hours = [0] * doctors  # over all episodes

    def _obs(self):
        return np.array([len(self.queue)] + self.busy)  # noqa: RUF005

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.busy = [0] * self.doctors
        self.queue = []
        self.waits = []
        self.clock = 0
        return self._obs(), {}

    def step(self, action):
        for _ in range(self.np_random.poisson(2 if self.clock < 10 else 0.5)):
            patient = (self.clock, int(self.np_random.integers(1, 5)))
            if len(self.queue) < 9 and patient[1] == 4:
                self.queue.insert(0, patient)
            elif len(self.queue) < 9:
                self.queue.append(patient)
        for i in reversed(range(self.doctors)):
            self.busy[i] = max(self.busy[i] - 1, 0)
            if action[i] and not self.busy[i] and self.queue:
                came, self.busy[i] = self.queue.pop(0)
                self.waits.append(self.clock - came)
                self.hours[i] += self.busy[i] / 4
        self.clock += 1
        reward = -len(self.queue) - pow(sum(b > 0 for b in self.busy), 2) / 10
        info = {"served": len(self.waits), "hours": sum(self.hours)}
        if self.waits:
            info["longest"] = sorted(self.waits)[-1]
        return self._obs(), reward, self.clock == 20, False, info
