"""Whole episodes of a fixed policy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, HOST, to_numpy
from pyacrl.envs.batch import EnvBatch
from pyacrl.training.inference import Player, Random, require_sound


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


def require_same_spaces(batch: EnvBatch, trained_on: EnvBatch) -> None:
    def sizes(each: EnvBatch) -> list[Any]:
        layouts = each.observation_layout, each.action_layout
        return [(x.shape, x.choices, x.components, x.parts) for x in layouts] + [layouts[0].start]

    if sizes(batch) != sizes(trained_on):
        raise ValueError(f"the spaces of {batch.name} differ from those of {trained_on.name}")


def run_episodes(
    batch: EnvBatch, player: Player, random: Random, episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Episode i starts from seed + i, however many envs there are.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    """
    count, place = batch.num_envs, batch.place
    returns, lengths = np.zeros(episodes + count), np.zeros(episodes + count, np.int64)
    rows = [place.zeros(count, x) for x in (FLOAT64 if place is HOST else FLOAT32, BOOL, BOOL)]
    for first in range(0, episodes, count):
        batch.reset(seed + first)
        playing, starts = np.arange(first, first + count) < episodes, np.ones(count, bool)
        for _ in range(max_steps):
            observations, masks = to_numpy(batch.observations), batch.masks
            require_sound(batch.observation_layout, observations)
            actions = player.choose(
                observations, masks if masks is None else to_numpy(masks), starts, random
            )
            batch.step(place.cast(actions, batch.action_layout.dtype, "actions"), *rows)
            rewards, terminated, truncated = map(to_numpy, rows)
            returns[first : first + count] += np.where(playing, rewards, 0)
            lengths[first : first + count] += playing
            starts = terminated | truncated
            playing &= ~starts
            if not playing.any():
                break
        else:
            raise RuntimeError(
                f"an episode of {batch.name} had not ended after {max_steps:,} steps: "
                "give the env a time limit, or raise max_steps"
            )
    if not np.isfinite(returns).all():
        episode = np.flatnonzero(~np.isfinite(returns))[0]
        raise ValueError(f"{batch.name} gave a reward that is not finite in episode {episode}")
    return Evaluation(returns[:episodes], lengths[:episodes])
