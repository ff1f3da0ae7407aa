"""Envs as people write them, with no thought of a compiler."""

import enum
import math
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HOURS = 24
RATES = (-1, 0, 0.5, 1)


def tariff(days=30):
    hours = np.arange(days * HOURS)
    return (0.2 + 0.1 * np.sin(hours * 2 * np.pi / HOURS) + 0.01 * (hours % 7)).astype(np.float32)


@dataclass
class Cell:
    capacity: float = 10.0
    efficiency: float = 0.9


class Battery(gym.Env):
    """Tables, a view of one, a settings object, a property, and numbers that start as ints."""

    def __init__(self, prices=None, wear=0.01):
        self.prices = tariff() if prices is None else prices
        self.cell, self.wear = Cell(), wear
        self.options = {"fee": 0.02, "mode": "net"}
        self.action_space = spaces.Discrete(len(RATES), start=-1)
        self.observation_space = spaces.Box(-np.inf, np.inf, (6,))
        self.days_played = 0

    @property
    def level(self):
        return self.charge / self.cell.capacity

    def _observe(self):
        ahead = self.today[self.hour : self.hour + 4]
        return np.concatenate([[self.level, self.hour / HOURS], ahead]).astype(np.float32)

    def _info(self):
        return {"profit": self.profit}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        day = self.np_random.integers(len(self.prices) // HOURS - 1)
        self.today = self.prices[day * HOURS : (day + 2) * HOURS]
        self.hour = self.charge = self.profit = 0
        return self._observe(), self._info()

    def step(self, action):
        cell = self.cell
        flow = max(-self.charge, min(2 * RATES[action + 1], cell.capacity - self.charge))
        self.charge += flow * cell.efficiency if flow > 0 else flow
        paid = flow * float(self.today[self.hour]) + self.wear * abs(flow)
        if self.options["mode"] == "net" and flow != 0:
            paid += self.options["fee"]
        self.profit -= paid
        self.hour += 1
        done = self.hour >= HOURS
        info = self._info()
        if done:
            self.days_played += 1
            info["days"] = self.days_played
        return self._observe(), -paid, done, False, info


def wrap(angle):
    return (angle + math.pi) % (2 * math.pi) - math.pi


class Boat(gym.Env):
    """float32 arithmetic, math, np.clip on numbers, and an array that is kept and then replaced."""

    DT = 0.1

    def __init__(self):
        self.action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))
        self.position = None

    def _observe(self):
        offset = self.goal - self.position
        return np.array(
            [*offset, math.cos(self.heading), math.sin(self.heading), self.speed], np.float32
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(2, dtype=np.float32)
        self.goal = self.np_random.uniform(-1, 1, size=2).astype(np.float32)
        self.heading, self.speed, self.steps = 0, np.float32(0), 0
        return self._observe(), {}

    def step(self, action):
        thrust, rudder = action
        self.speed = np.clip(self.speed * 0.9 + thrust * 0.3, -1.0, 2.0)
        self.heading = wrap(self.heading + float(rudder) * self.DT + self.np_random.normal(0, 0.01))
        before = self.position
        course = np.array([math.cos(self.heading), math.sin(self.heading)], dtype=np.float32)
        self.position = self.position + self.DT * self.speed * course
        distance = np.linalg.norm(self.goal - self.position)
        reward = np.linalg.norm(self.goal - before) - distance - 0.01 * np.sum(action**2)
        self.steps += 1
        return self._observe(), reward, distance < 0.2, self.steps >= 60, {"distance": distance}


class Lights(gym.Env):
    """MultiBinary and Tuple spaces, small integers that wrap round, and a mask in the info."""

    def __init__(self, count=5):
        self.count = count
        self.action_space = spaces.MultiBinary(count)
        self.observation_space = spaces.Tuple(
            (
                spaces.MultiBinary(count),
                spaces.MultiDiscrete([3, 4], start=[-1, 0]),
                spaces.Box(0, 255, (2,), np.uint8),
            )
        )
        self.heat = np.zeros(2, np.uint8)

    def _outcome(self):
        mask = np.ones((self.count, 2), np.int8)
        mask[self.turn % self.count, 1] = 0
        seen = self.lit.copy(), np.array([self.turn % 3 - 1, -self.turn // 3 % 4]), self.heat.copy()
        return seen, {"action_mask": mask.ravel()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = np.zeros(self.count, dtype=np.int8)
        self.lit[self.np_random.choice(self.count, size=2, replace=False)] = 1
        self.turn = 0
        return self._outcome()

    def step(self, action):
        self.lit ^= action
        self.lit[1:] = self.lit[:-1]
        self.heat[0] += 100
        self.heat[-1] = (self.heat[0] - 7) // 2
        self.turn += 1
        solved = not any(light for light in self.lit)
        seen, info = self._outcome()
        return seen, sum([1 for light in self.lit if not light]), solved, self.turn == 12, info


class Mood(enum.IntEnum):
    CALM, KEEN, BORED = range(3)


class Bandit(gym.Env):
    """Each copy has its own odds."""

    def __init__(self, odds=(0.2, 0.5, 0.8)):
        self.odds = list(odds)
        self.bonus = {Mood.CALM: 0, Mood.KEEN: 1.5, Mood.BORED: -1}
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mood = Mood.CALM
        return self.mood, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.bonus[self.mood] + (self.np_random.random() < self.odds[action])
        self.mood = self.np_random.choice(3, p=[0.5, 0.3, 0.2])
        return self.mood, reward, self.np_random.random() < 0.1, False, {}


class GridWorld(gym.Env):
    """In the manner of Gymnasium's tutorial."""

    def __init__(self, size=5):
        self.size = size
        self._agent = np.array([-1, -1], dtype=np.int32)
        self._target = np.array([-1, -1], dtype=np.int32)
        place = spaces.Box(0, size - 1, shape=(2,), dtype=int)
        self.observation_space = spaces.Dict({"agent": place, "target": place})
        self.action_space = spaces.Discrete(4)
        self._directions = {
            0: np.array([1, 0]),
            1: np.array([0, 1]),
            2: np.array([-1, 0]),
            3: np.array([0, -1]),
        }
        self.pits = [(1, 1), (3, 2)]

    def _get_info(self):
        return {"distance": np.linalg.norm(self._agent - self._target, ord=1)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._agent = self.np_random.integers(0, self.size, size=2, dtype=int)
        self._target = self._agent
        while np.array_equal(self._target, self._agent):
            self._target = self.np_random.integers(0, self.size, size=2, dtype=int)
        return {"agent": self._agent, "target": self._target}, self._get_info()

    def step(self, action):
        self._agent = np.clip(self._agent + self._directions[action], 0, self.size - 1)
        terminated = np.array_equal(self._agent, self._target)
        reward = 1 if terminated else -0.5 if tuple(self._agent) in self.pits else 0
        seen = dict(agent=self._agent, target=self._target)
        return seen, reward, terminated, False, self._get_info()
