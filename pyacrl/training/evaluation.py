"""Whole episodes of a fixed policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyacrl.arrays import Array
from pyacrl.envs.opening import env_name
from pyacrl.envs.stepping import Stepper


@dataclass(frozen=True, repr=False)
class Evaluation:
    returns: np.ndarray[Any, Any]
    lengths: np.ndarray[Any, Any]

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.2f}, std={self.std:.2f}, episodes={len(self.returns)})"


def run_episodes(
    stepper: Stepper, choose: Callable[[Array], Array], episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Episode i starts from seed + i, however many envs there are.

    `choose` is told which envs have begun an episode, and finds the rest in `stepper`.
    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    """
    envs, count = stepper.envs, stepper.envs.num_envs
    returns, lengths = np.zeros(episodes + count), np.zeros(episodes + count, np.int64)
    for first in range(0, episodes, count):
        stepper.reset(seed + first)
        playing, starts = np.arange(first, first + count) < episodes, np.ones(count, bool)
        for _ in range(max_steps):
            stepper.step(choose(starts))
            returns[first : first + count] += np.where(playing, stepper.rewards, 0)
            lengths[first : first + count] += playing
            starts = stepper.terminated | stepper.truncated
            playing &= ~starts
            if not playing.any():
                break
        else:
            raise RuntimeError(
                f"an episode of {env_name(envs)} had not ended after {max_steps:,} steps: "
                "give the env a time limit, or raise max_steps"
            )
    if not np.isfinite(returns).all():
        episode = np.flatnonzero(~np.isfinite(returns))[0]
        raise ValueError(f"{env_name(envs)} gave a reward that is not finite in episode {episode}")
    return Evaluation(returns[:episodes], lengths[:episodes])
