"""What one iteration reports, and what a run has come to so far."""

import math
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from pyacrl import checks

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


class Iteration(NamedTuple):
    """What one rollout and its update came to."""

    steps: int
    learning_rate: float  # of its last step
    is_adapted: bool  # the next update goes on from that rate
    report: dict[str, float]  # the native totals
    measured: dict[str, Any]  # metrics that the algorithm gives in place of the report's


class Progress:
    """How far a run is, across `learn` calls."""

    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self.metrics: Metrics | None = None
        self.schedule_starts: dict[str, int] = {}  # of settings that were given anew in mid-run
        self.adapted_rate: float | None = None
        self.given: dict[str, Any] = {}  # the values that `configure` has since replaced
        self._window: deque[tuple[float, float, float]] = deque()  # episodes, returns, lengths
        self._means = (math.nan, math.nan)

    def count(self, iteration: Iteration, speed: float) -> None:
        steps, learning_rate, is_adapted, report, measured = iteration
        self.steps += steps
        if is_adapted:
            self.adapted_rate = learning_rate
        if report["episodes"]:
            self._add_episodes(
                report["episodes"], report["episode_return"], report["episode_length"]
            )
        batches, samples = report["minibatches"] or math.nan, report["samples"] or math.nan
        spread = report["squared_returns"] - report["returns"] ** 2 / samples
        residual = report["squared_advantages"] - report["advantages"] ** 2 / samples
        metrics = Metrics(
            self.steps,
            self.episodes,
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
        self.metrics = metrics._replace(**measured) if measured else metrics

    def restart(self, names: Collection[str]) -> None:
        """The schedules of these settings begin here."""
        self.schedule_starts = self.schedule_starts | dict.fromkeys(names, self.steps)
        if "learning_rate" in names:
            self.adapted_rate = None

    def state_dict(self) -> dict[str, Any]:
        latest = self.metrics and self.metrics._asdict()
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "schedule_starts": self.schedule_starts,
            "adapted_rate": self.adapted_rate,
            "given": dict(self.given),
            "window": np.array(self._window, np.float64).reshape(-1, 3),
            "means": np.array(self._means),
            "metrics": latest and {k: v if math.isfinite(v) else None for k, v in latest.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = checks.integer("the step count", state["steps"], 0, math.inf)
        self.episodes, self._means = state["episodes"], tuple(state["means"].tolist())
        self.schedule_starts = dict(state.get("schedule_starts", {}))
        self.adapted_rate, self.given = state.get("adapted_rate"), dict(state.get("given", {}))
        self._window = deque(map(tuple, state["window"].tolist()))
        if state["metrics"] is not None:
            known = {name: value for name, value in state["metrics"].items() if value is not None}
            self.metrics = Metrics(*(known.get(name, math.nan) for name in Metrics._fields))

    def _add_episodes(self, count: float, returns: float, lengths: float) -> None:
        self.episodes += int(count)
        self._window.append((count, returns, lengths))
        count, returns, lengths = map(sum, zip(*self._window, strict=True))
        while count - self._window[0][0] >= _EPISODE_WINDOW:
            oldest = self._window.popleft()
            count, returns, lengths = count - oldest[0], returns - oldest[1], lengths - oldest[2]
        self._means = returns / count, lengths / count
