"""Whole episodes of a fixed policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from pyacrl.arrays import Array, to_numpy
from pyacrl.envs.opening import Vector, autoreset_mode, env_name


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
    envs: Vector, choose: Callable[[Array], Array], episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Episode i starts from seed + i, however many envs there are.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    """
    count = envs.num_envs
    resets_by_hand = autoreset_mode(envs) is AutoresetMode.DISABLED
    returns, lengths = np.zeros(episodes + count), np.zeros(episodes + count, np.int64)
    for first in range(0, episodes, count):
        observations = envs.reset(seed=seed + first)[0]
        playing = np.arange(first, first + count) < episodes
        for _ in range(max_steps):
            observations, rewards, terminated, truncated, _info = envs.step(choose(observations))
            returns[first : first + count] += np.where(playing, to_numpy(rewards), 0)
            lengths[first : first + count] += playing
            ended = np.logical_or(to_numpy(terminated), to_numpy(truncated))
            playing &= ~ended
            if not playing.any():
                break
            if resets_by_hand and ended.any():
                observations = envs.reset(options={"reset_mask": ended})[0]
        else:
            raise RuntimeError(
                f"an episode of {env_name(envs)} had not ended after {max_steps:,} steps: "
                "give the env a time limit, or raise max_steps"
            )
    if not np.isfinite(returns).all():
        episode = np.flatnonzero(~np.isfinite(returns))[0]
        raise ValueError(f"{env_name(envs)} gave a reward that is not finite in episode {episode}")
    return Evaluation(returns[:episodes], lengths[:episodes])
