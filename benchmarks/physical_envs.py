"""Small envs in the units of their trades, with nothing scaled for a network's comfort."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Battery(gymnasium.Env):
    """Buy and sell for three days with a 4,000 kWh battery. The action is kW, the reward cents."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(-1000.0, 1000.0, (1,), np.float32)

    def _price(self) -> float:
        return 80 + 35 * math.sin(2 * math.pi * (self.hour - 12) / 24) + self.shock  # per MWh

    def _observe(self) -> Any:
        return np.array([self.charge, self._price(), self.hour % 24], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.charge, self.hour, self.shock = 0.0, 0, 0.0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        power = min(max(float(action[0]), -self.charge), (4000 - self.charge) / 0.9)
        reward = -power * self._price() / 10 - 0.3 * abs(power)
        self.charge += 0.9 * power if power > 0 else power
        self.shock = 0.8 * self.shock + self.np_random.normal(0, 8)
        self.hour += 1
        return self._observe(), reward, False, self.hour == 72, {}


class Furnace(gymnasium.Env):
    """Hold a set temperature in kelvin with a slow heater of five settings. Costs are tiny."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(5)

    def _observe(self) -> Any:
        return np.array([self.load, self.coil, self.target], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.load = self.coil = self.np_random.uniform(600, 900)
        self.target, self.minute = self.np_random.uniform(700, 1000), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        flow = 0.1 * (self.coil - self.load)
        self.coil += 10 * action - flow
        self.load += flow - 0.03 * (self.load - 300) + self.np_random.normal(0, 1)
        self.minute += 1
        reward = -1e-5 * abs(self.load - self.target)
        return self._observe(), reward, False, self.minute == 150, {}


class Docking(gymnasium.Env):
    """Bring a 500 kg craft to rest at the origin, by thrusts in newtons. Arriving ends it."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Box(-200.0, 200.0, (2,), np.float32)

    def _observe(self) -> Any:
        return np.array([self.x, self.y, self.vx, self.vy], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.y = self.np_random.uniform(-150, 150), self.np_random.uniform(-150, 150)
        self.vx, self.vy, self.second = 0.0, 0.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        before = math.hypot(self.x, self.y)
        self.vx += float(action[0]) / 500
        self.vy += float(action[1]) / 500
        self.x += self.vx
        self.y += self.vy
        self.second += 1
        after = math.hypot(self.x, self.y)
        has_docked = after < 5 and math.hypot(self.vx, self.vy) < 1
        reward = before - after - 0.2 + (200.0 if has_docked else 0.0)
        return self._observe(), reward, has_docked or after > 400, self.second == 200, {}


class Reservoir(gymnasium.Env):
    """Release a year's water, in cubic metres a week, for power. Spills and droughts cost."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(0.0, 2e7, (1,), np.float32)

    def _observe(self) -> Any:
        return np.array([self.volume, self.inflow, self.week], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.volume, self.inflow, self.week = self.np_random.uniform(3e7, 7e7), 5e6, 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        released = min(float(action[0]), self.volume)
        season = math.sin(2 * math.pi * self.week / 52)
        reward = released * (0.5 + self.volume / 2e8) * (0.02 - 0.01 * season)
        self.inflow = (6e6 + 4e6 * season) * self.np_random.uniform(0.5, 1.5)
        self.volume += self.inflow - released
        reward -= 0.05 * max(self.volume - 1e8, 0.0) + 0.05 * max(2e6 - released, 0.0)
        self.volume = min(self.volume, 1e8)
        self.week += 1
        return self._observe(), reward, self.week == 52, False, {}


class Dispatch(gymnasium.Env):
    """Send each job, of so many milliseconds' work, to one of four unequal servers."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (5,), np.float32)
        self.action_space = spaces.Discrete(4)
        self.speeds = np.array([0.5, 1.0, 1.5, 3.0])

    def _observe(self) -> Any:
        return self.work.astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.work, self.jobs = np.zeros(5), 0  # each server's backlog, then the job's size
        self.work[4] = self.np_random.exponential(400)
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.work[action] += self.work[4]
        wait, gap = self.work[action] / self.speeds[action], self.np_random.exponential(90)
        for server in range(4):
            self.work[server] = max(self.work[server] - gap * self.speeds[server], 0.0)
        self.work[4] = self.np_random.exponential(400)
        self.jobs += 1
        return self._observe(), -float(wait), False, self.jobs == 200, {}
