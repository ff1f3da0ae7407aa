"""The default CNN learns Catch from 40x40 colour frames: move a paddle under a falling ball."""

import argparse
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import pyacrl

CELLS, CELL = 10, 4  # the board's side, and a cell's in pixels
STEPS = 30_000


class Catch(gymnasium.Env):
    """Pays 1 for a catch and -1 for a miss. A random player averages -0.8."""

    observation_space = Box(0, 255, (CELLS * CELL, CELLS * CELL, 3), np.uint8)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(CELLS), CELLS // 2
        return self.draw(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        self.paddle = min(max(self.paddle + action, 0), CELLS - 1)
        self.row += 1
        has_landed = self.row == CELLS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if has_landed else 0.0
        return self.draw(), reward, has_landed, False, {}

    def draw(self) -> np.ndarray:
        board = np.zeros((CELLS, CELLS, 3), np.uint8)
        board[self.row, self.column, 0] = board[-1, self.paddle, 2] = 255
        return board.repeat(CELL, 0).repeat(CELL, 1)


def scores(seed: int, steps: int = STEPS) -> tuple[float, float]:
    """The greedy policy's mean return before training, and after it."""
    agent = pyacrl.PPO(
        Catch,
        hidden=(),
        total_steps=steps,
        num_envs=16,
        n_steps=32,
        batch_size=128,
        n_epochs=4,
        learning_rate=1e-3,
        ent_coef=0.01,
        seed=seed,
    )
    return agent.evaluate(episodes=200).mean, agent.learn().evaluate(episodes=200).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()

    for seed in arguments.seeds:
        before, after = scores(seed, arguments.steps)
        print(f"seed {seed}: {before:.2f} before, {after:.2f} after", flush=True)


if __name__ == "__main__":
    main()
