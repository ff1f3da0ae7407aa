"""What one iteration reports."""

import math
from collections import deque
from typing import NamedTuple

_EPISODE_WINDOW = 100


class Metrics(NamedTuple):
    """Losses are means over the update's minibatches. NaN means that there is nothing to report."""

    steps: int
    episodes: int
    episode_return: (
        float  # mean over the latest rollouts that hold 100 episodes, in the env's units
    )
    episode_length: float
    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    explained_variance: float
    grad_norm: float  # before clipping
    updates: int  # optimiser steps in this iteration
    learning_rate: float
    steps_per_second: float  # since this learn() call began

    def __str__(self) -> str:
        return (
            f"steps {self.steps:,}  return {self.episode_return:.1f}  "
            f"length {self.episode_length:.1f}  policy loss {self.policy_loss:.3g}  "
            f"value loss {self.value_loss:.3g}  entropy {self.entropy:.3g}  "
            f"kl {self.approx_kl:.2g}  clipped {self.clip_fraction:.2f}  "
            f"explained {self.explained_variance:.2f}  {self.steps_per_second:,.0f} steps/s"
        )


class MetricsTracker:
    def __init__(self) -> None:
        self._episodes = 0
        self._window: deque[tuple[float, float, float]] = deque()  # episodes, returns, lengths
        self._means = (math.nan, math.nan)

    def read(
        self, report: dict[str, float], steps: int, learning_rate: float, speed: float
    ) -> Metrics:
        if report["episodes"]:
            self._add_episodes(
                report["episodes"], report["episode_return"], report["episode_length"]
            )
        batches, samples = report["minibatches"] or math.nan, report["samples"] or math.nan
        spread = report["squared_returns"] - report["returns"] ** 2 / samples
        residual = report["squared_advantages"] - report["advantages"] ** 2 / samples
        return Metrics(
            steps,
            self._episodes,
            *self._means,
            report["policy_loss"] / batches,
            report["value_loss"] / batches,
            report["entropy"] / batches,
            report["approx_kl"] / batches,
            report["clip_fraction"] / batches,
            1 - residual / spread if spread > 1e-12 * report["squared_returns"] else math.nan,
            report["grad_norm"] / (report["updates"] or math.nan),
            int(report["updates"]),
            learning_rate,
            speed,
        )

    def _add_episodes(self, count: float, returns: float, lengths: float) -> None:
        self._episodes += int(count)
        self._window.append((count, returns, lengths))
        count, returns, lengths = map(sum, zip(*self._window, strict=True))
        while count - self._window[0][0] >= _EPISODE_WINDOW:
            oldest = self._window.popleft()
            count, returns, lengths = count - oldest[0], returns - oldest[1], lengths - oldest[2]
        self._means = returns / count, lengths / count
