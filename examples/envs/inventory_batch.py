"""The env of inventory.py as one NumPy batch. Its envs share a generator, so episodes differ."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from inventory import CAPACITY, MOST_ORDERED, PRODUCTS, WEEKS, Inventory


class InventoryBatch(VectorEnv):
    """Every episode lasts as long, so all envs start again together."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int, **keywords: Any) -> None:
        one = Inventory(**keywords)
        self.num_envs, self.demand, self.holding_cost = num_envs, one.demand, one.holding_cost
        self.single_observation_space = one.observation_space
        self.single_action_space = one.action_space
        self.observation_space = batch_space(one.observation_space, num_envs)
        self.action_space = batch_space(one.action_space, num_envs)

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "stock": self.stock.astype(np.float32),
            "on_order": self.on_order.astype(np.float32),
            "season": (self.start + self.week) % 13,
        }

    def action_masks(self) -> np.ndarray:
        room = CAPACITY - self.stock - self.on_order[:, 0] - self.on_order[:, 1]
        return (np.arange(MOST_ORDERED + 1) <= room[..., None]).reshape(self.num_envs, -1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.start = self.np_random.integers(0, len(self.demand) - WEEKS, self.num_envs)
        self.week = 0
        self.stock = np.full((self.num_envs, PRODUCTS), 4)
        self.on_order = np.zeros((self.num_envs, 2, PRODUCTS), np.int64)
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.stock += self.on_order[:, 0]
        self.on_order[:, 0] = self.on_order[:, 1]
        self.on_order[:, 1] = actions
        sold = np.minimum(self.np_random.poisson(self.demand[self.start + self.week]), self.stock)
        self.stock -= sold
        costs = 0.4 * actions + 0.5 * (actions > 0) + self.holding_cost * self.stock
        self.week += 1
        observations, info = self._observe(), {}
        truncated = np.full(self.num_envs, self.week == WEEKS)
        if self.week == WEEKS:
            info = {"final_obs": observations}
            observations, _ = self.reset()
        return observations, (sold - costs).sum(1), np.zeros_like(truncated), truncated, info
