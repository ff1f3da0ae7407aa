"""The bookkeeping of one `learn` call: its goal, its metrics and its callback."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from pyacrl import checks
from pyacrl.config import Config
from pyacrl.training.logbook import Logbook, means
from pyacrl.training.metrics import Iteration, Metrics, Progress

Callback = Callable[[Metrics], object]
Callbacks = Callback | Sequence[Callback] | None


class Loop:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        steps: float | None,
        callback: Callbacks,
        log: Logbook,
    ) -> None:
        self.progress, self._first_step, self._steps = progress, progress.steps, steps
        self.follow(config)
        given = callback if isinstance(callback, list | tuple) else [callback]
        self.callbacks: list[Any] = [each for each in given if each is not None]
        if not all(map(callable, self.callbacks)):
            raise TypeError(f"callback must be a function of the metrics, not {callback!r}")
        self.is_speaker = True  # of the ranks
        self.next_rest: float = math.inf  # a step at which a callback needs the weights at rest
        # If it is set, the callbacks have nothing to do in the iterations where this is False.
        self.is_due: Callable[[Metrics], bool] | None = None
        self._log = log
        self.start_clock()

    def start_clock(self) -> None:
        self._start = self._now = self._last_shown = time.perf_counter()

    def follow(self, config: Config) -> None:
        """Takes up new settings, or raises if the goal makes no sense under them."""
        self.goal = _goal(config, self._first_step, self._steps)
        self._is_verbose = config.verbose > 0

    def count(self, iteration: Iteration) -> None:
        self._now = time.perf_counter()
        steps = self.progress.steps + iteration.steps - self._first_step
        self.progress.count(iteration, steps / (self._now - self._start))

    def calls_back(self) -> bool:
        """Whether the latest iteration goes to any callback. Handing over control takes time."""
        if self.is_due is None or self.progress.metrics is None:
            return bool(self.callbacks)
        return self.progress.steps >= min(self.next_rest, self.goal) or self.is_due(
            self.progress.metrics
        )

    def announce(self, calls_back: bool) -> bool:
        """Shows the latest metrics to the user. False if a callback asks to stop."""
        metrics = self.progress.metrics
        assert metrics is not None
        goes_on, log = True, self._log
        for callback in self.callbacks if calls_back else ():
            verdict = callback(metrics)
            if verdict is not None and verdict is not True and _is_false(verdict):
                goes_on = False
            if sums := log.take():  # so that the next callback sees them
                metrics.logged = {**metrics.logged, **means(sums)}
        if self._is_verbose and self.is_speaker:
            is_due = self._now - self._last_shown > 1 or metrics.steps >= self.goal
            if is_due or metrics.evaluation is not None:
                print(metrics, flush=True)
                self._last_shown = self._now
        return goes_on


def _is_false(verdict: Any) -> bool:
    """Python's, NumPy's or torch's. A score of 0, or an empty list, stops nothing."""
    kind = str(getattr(verdict, "dtype", ""))
    return verdict is False or (
        kind.endswith("bool") and math.prod(verdict.shape) == 1 and not verdict
    )


def step_count(steps: float) -> int:
    is_whole = isinstance(steps, float) and steps.is_integer()  # 1e6
    return checks.integer("steps", int(steps) if is_whole else steps, 0, 2**63)


def _goal(config: Config, done: int, steps: float | None) -> int:
    if steps is None:
        return config.total_steps
    goal = done + step_count(steps)
    rollout = config.n_steps * config.num_envs
    last_start = done + (goal - done - 1) // rollout * rollout
    if config.ends_at_zero() and goal > done and last_start >= config.total_steps:
        raise ValueError(
            f"the schedule reaches zero at total_steps={config.total_steps:,}, so training up "
            f"to step {goal:,} would learn nothing past it: raise total_steps"
        )
    return goal
