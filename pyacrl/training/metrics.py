"""What one iteration reports, and what a run has come to so far."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyacrl import checks
from pyacrl.records.display import figures
from pyacrl.training.logbook import Sums, means

_EPISODE_WINDOW = 100


class Score(Protocol):
    """An `Evaluation`."""

    @property
    def mean(self) -> float: ...
    @property
    def std(self) -> float: ...
    @property
    def returns(self) -> np.ndarray[Any, Any]: ...
    @property
    def lengths(self) -> np.ndarray[Any, Any]: ...
    @property
    def info(self) -> dict[str, float]: ...


class _Figures(NamedTuple):
    steps: int
    """Env steps so far, over all envs."""
    episodes: int
    """Episodes that have ended so far."""
    episode_return: float
    """The mean return, in the env's own rewards, of the latest rollouts that hold 100 episodes."""
    episode_length: float
    """The mean length of the same episodes."""
    policy_loss: float
    """The actor's loss. Its size says little about how good the policy is."""
    value_loss: float
    """The critic's mean squared error, in scaled rewards if rewards are normalised."""
    entropy: float
    """How random the policy's actions are, in nats."""
    approx_kl: float
    """An estimate of the KL divergence by which the update has moved the policy."""
    clip_fraction: float
    """The share of samples whose probability ratio lay outside PPO's clip range."""
    explained_variance: float
    """The share of the returns' variance that the critic predicts. 1 is perfect, and 0 useless."""
    grad_norm: float
    """The length of the gradient, before it is clipped."""
    updates: int
    """Optimiser steps in this iteration."""
    learning_rate: float
    """The learning rate of the last of those steps."""
    steps_per_second: float
    """Env steps a second, since this `learn` call began."""


class Metrics(_Figures):
    """What one iteration reports, as `agent.metrics` and to each callback.

    It is a named tuple of numbers, with `info`, `logged` and `evaluation` beside them. Figures of
    the update are means over its minibatches. NaN means that there is nothing to report, as for
    `episode_return` before any episode has ended.
    """

    info: Mapping[str, float] = MappingProxyType({})
    """The mean of each number in the last `info` of the latest episodes."""
    logged: Mapping[str, float] = MappingProxyType({})
    """The mean of each number that `Agent.log` was given in this iteration."""
    evaluation: Score | None = None
    """The `Evaluation`, if the policy was scored after this iteration. Otherwise None."""

    def scalars(self) -> dict[str, float]:
        """Gives every number that is not NaN, under the name of its column in `metrics.csv`."""
        groups = {"": self._asdict(), "info/": self.info, "logged/": self.logged}
        if (score := self.evaluation) is not None:
            groups["eval/"] = {"return": score.mean, "length": float(score.lengths.mean())}
            groups["eval/info/"] = score.info
        named = ((head + k, x) for head, group in groups.items() for k, x in group.items())
        return {name: value for name, value in named if not math.isnan(value)}

    def brief(self) -> str:
        """Gives a short line of text with the steps, the return and a few of your own numbers."""
        words = [f"{self.steps:,} steps", f"return {self.episode_return:.1f}", *self._own(3)]
        return ", ".join(words)

    def __str__(self) -> str:
        return "  ".join(
            [
                f"steps {self.steps:,}  return {self.episode_return:.1f}  "
                f"length {self.episode_length:.1f}  policy loss {self.policy_loss:.3g}  "
                f"value loss {self.value_loss:.3g}  entropy {self.entropy:.3g}  "
                f"kl {self.approx_kl:.2g}  clipped {self.clip_fraction:.2f}  "
                f"explained {self.explained_variance:.2f}  {self.steps_per_second:,.0f} steps/s",
                *([] if self.evaluation is None else [f"evaluation {self.evaluation.mean:.1f}"]),
                *self._own(12),
            ]
        )

    def _own(self, most: int) -> list[str]:
        return [*figures(self.logged), *figures(self.info)][:most]


class Iteration(NamedTuple):
    """What one rollout and its update came to."""

    steps: int
    learning_rate: float  # of its last step
    is_adapted: bool  # the next update goes on from that rate
    report: dict[str, float]  # the native totals
    measured: dict[str, Any]  # metrics that the algorithm gives in place of the report's
    infos: Sums
    logged: Sums


class Window:
    """Means over the latest rollouts that hold 100 episodes. A row is a count and then sums."""

    def __init__(self, rows: Iterable[Iterable[float]] = ()) -> None:
        self.rows = deque(map(tuple, rows))

    def add(self, *row: float) -> list[float]:
        """Gives the new means."""
        rows = self.rows
        rows.append(row)
        count = sum([each[0] for each in rows])
        while count - rows[0][0] >= _EPISODE_WINDOW:
            count -= rows.popleft()[0]
        return self.means()

    def means(self) -> list[float]:
        count, *sums = map(sum, zip(*self.rows, strict=True))
        return [each / count for each in sums]


class Progress:
    """How far a run is, across `learn` calls."""

    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self.metrics: Metrics | None = None
        self.schedule_starts: dict[str, int] = {}  # of settings that were given anew in mid-run
        self.adapted_rate: float | None = None
        self.given: dict[str, Any] = {}  # the values that `configure` has since replaced
        self.score: dict[str, Any] | None = None  # the latest on the way: steps, mean, and on what
        self._window, self._means = Window(), [math.nan, math.nan]  # of returns and lengths
        self._info_windows: dict[str, Window] = {}
        self._info: dict[str, float] = {}

    def count(self, iteration: Iteration, speed: float) -> None:
        steps, learning_rate, is_adapted, report, measured, infos, logged = iteration
        self.steps += steps
        if is_adapted:
            self.adapted_rate = learning_rate
        if ended := report["episodes"]:
            self.episodes += int(ended)
            sums = report["episode_return"], report["episode_length"]
            self._means = self._window.add(ended, *sums)
        if infos:
            self._add_infos(infos)
        batches, samples = report["minibatches"] or math.nan, report["samples"] or math.nan
        spread = report["squared_returns"] - report["returns"] ** 2 / samples
        residual = report["squared_advantages"] - report["advantages"] ** 2 / samples
        metrics = Metrics(
            self.steps,
            self.episodes,
            self._means[0],
            self._means[1],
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
        metrics = metrics._replace(**measured) if measured else metrics
        metrics.info, metrics.logged = self._info, means(logged) if logged else {}
        self.metrics = metrics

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
            "score": self.score,
            "window": np.array(self._window.rows, np.float64).reshape(-1, 3),
            "means": np.array(self._means),
            # As pairs, since an env's key may be any text.
            "info": [[key, np.array(x.rows, np.float64)] for key, x in self._info_windows.items()],
            "metrics": latest and {k: v if math.isfinite(v) else None for k, v in latest.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = checks.integer("the step count", state["steps"], 0, math.inf)
        self.episodes, self._means = state["episodes"], state["means"].tolist()
        self.schedule_starts = dict(state.get("schedule_starts", {}))
        self.adapted_rate, self.given = state.get("adapted_rate"), dict(state.get("given", {}))
        self.score, self._window = state.get("score"), Window(state["window"].tolist())
        self._info_windows = {key: Window(rows.tolist()) for key, rows in state.get("info", ())}
        self._info = {key: window.means()[0] for key, window in self._info_windows.items()}
        self.metrics = None
        if state["metrics"] is not None:
            known = {name: value for name, value in state["metrics"].items() if value is not None}
            self.metrics = Metrics(*(known.get(name, math.nan) for name in Metrics._fields))
            self.metrics.info, self.metrics.logged = self._info, {}

    def _add_infos(self, infos: Sums) -> None:
        """Each key has a window of its own, since some episodes may lack it."""
        self._info = dict(self._info)  # earlier metrics keep theirs
        for key, (total, count) in infos.items():
            if key not in self._info_windows:
                self._info_windows[key] = Window()
            (self._info[key],) = self._info_windows[key].add(count, total)
