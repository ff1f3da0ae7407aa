"""An env's own score, from under the wrappers that change rewards or endings for training.

It is taken below the innermost wrapper that records episodes, rescales or clips rewards, or makes
each life an episode. Any other wrapper is part of the task.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from pyacrl.arrays import Array, to_numpy

# By name, since Gymnasium, Stable-Baselines3 and CleanRL each have their own.
_RECORDERS = frozenset({"RecordEpisodeStatistics", "Monitor"})
_AIDS = frozenset({"NormalizeReward", "ClipReward", "ClipRewardEnv", "EpisodicLifeEnv"})


class Step(NamedTuple):
    """As the outermost wrapper gave it."""

    rewards: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]
    fillers: Array | None = None

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


class Scorer(Protocol):
    def attach(self) -> None: ...
    def detach(self) -> None: ...
    def restart(self) -> None:
        """Call before every env is reset."""

    def take(self, step: Step) -> tuple[Array, Array]:
        """After a step: what each env itself paid, and whether its game is over."""


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)


def _depth(names: Sequence[set[str]]) -> int | None:
    """Of the layer to take the score under, given each one's class names. None for no need."""
    known = [i for i, each in enumerate(names) if each & (_RECORDERS | _AIDS)]
    is_plain = not known or all(each & _RECORDERS for each in names[: known[-1] + 1])
    return None if is_plain else known[-1]


def _scoring_layer(env: Any) -> Any:
    wrappers = [*layers(env)][:-1]
    depth = _depth([{kind.__name__ for kind in type(each).__mro__} for each in wrappers])
    return None if depth is None else wrappers[depth]


class Tap(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits under a wrapper of one env while that is ours to step, and adds up what passes."""

    def __init__(self, env: Any) -> None:
        self._outer, self._above = env, _scoring_layer(env)
        super().__init__(env if self._above is None else self._above.env)
        self.is_needed = self._above is not None
        self._paid, self._is_over, self._is_restarting = 0.0, False, True
        self._last_game: float | None = None  # the rest of what it paid, once it has been reset

    def attach(self) -> None:
        if self._above is not None:
            self._above.env = self

    def detach(self) -> None:
        if self._above is not None:
            self._above.env = self.env

    def restart(self) -> None:
        for layer in layers(self._outer):
            if "was_real_done" in vars(layer):  # or its reset would only go on to the next life
                layer.was_real_done = True
        self._is_restarting, self._last_game = True, None

    def reset(self, **arguments: Any) -> Any:
        if not self._is_restarting and self._last_game is None:
            self._last_game = self._paid
        self._paid, self._is_over = 0.0, False
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._paid += float(np.asarray(outcome[1]).item())
        self._is_over, self._is_restarting = bool(outcome[2] or outcome[3]), False
        return outcome

    def is_over(self, truncated: bool) -> bool:
        """Where an episode has ended: whether its game is known to have, without a reset."""
        return not self.is_needed or bool(self._is_over or truncated)

    def take(self, truncated: bool) -> tuple[float, bool]:
        """What was paid since the last call, up to the end of a game, and whether one ended."""
        if (last := self._last_game) is not None:
            self._last_game = None
            return last, True
        paid, self._paid = self._paid, 0.0
        return paid, bool(self._is_over or truncated)


class Taps:
    """For envs in this process."""

    def __init__(self, envs: list[Any]) -> None:
        self.each = [Tap(env) for env in envs]
        self.is_needed = any(tap.is_needed for tap in self.each)

    def attach(self) -> None:
        for tap in self.each:
            tap.attach()

    def detach(self) -> None:
        for tap in self.each:
            tap.detach()

    def restart(self) -> None:
        for tap in self.each:
            tap.restart()

    def take(self, step: Step) -> tuple[Array, Array]:
        paid, is_over = step.rewards.astype(float), step.ended
        for i, tap in enumerate(self.each):
            if tap.is_needed:
                paid[i], is_over[i] = tap.take(step.truncated[i])
        return paid, is_over


class VectorTap(VectorWrapper):
    """The same under a vector wrapper."""

    def __init__(self, envs: Any) -> None:
        self._above = _scoring_layer(envs)
        super().__init__(envs if self._above is None else self._above.env)
        self.is_needed = self._above is not None

    def attach(self) -> None:
        self._above.env = self

    def detach(self) -> None:
        self._above.env = self.env

    def restart(self) -> None:
        pass

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        self._paid = to_numpy(outcome[1]).reshape(-1).copy()  # wrappers may edit it in place
        return outcome

    def take(self, step: Step) -> tuple[Array, Array]:
        return self._paid, step.ended


class FromInfos:
    """For envs elsewhere, which report their scores."""

    def attach(self) -> None:
        pass

    detach = restart = attach


def in_users_workers(envs: Any) -> Scorer | None:
    """No tap reaches into those, so the score must be read off a wrapper."""
    names = re.findall(r"<(\w+)(?=<)", envs.call("__str__")[0])
    depth = _depth([{name} for name in names])
    if depth is None or names[depth] in _RECORDERS:
        return None if depth is None else _FromRecorders(envs)
    if names[depth] == "NormalizeReward" and names.count(names[depth]) == 1:
        return _FromDiscountedSums(envs)
    raise ValueError(
        f"{names[depth]} hides the env's own score in the workers: wrap the env in "
        "RecordEpisodeStatistics first, or use a function and vectorization_mode='async'"
    )


class _FromDiscountedSums(FromInfos):
    """NormalizeReward keeps a discounted sum of the rewards that it is given."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs

    def attach(self) -> None:
        self._gamma, self._sums = (self._read(name) for name in ("gamma", "discounted_reward"))

    restart = attach

    def take(self, step: Step) -> tuple[Array, Array]:
        before, self._sums = self._sums, self._read("discounted_reward")
        paid = self._sums - before * self._gamma * ~step.terminated
        return paid if step.fillers is None else paid * ~step.fillers, step.ended

    def _read(self, name: str) -> Array:
        return np.ravel(self._envs.get_attr(name))


class _FromRecorders(FromInfos):
    def __init__(self, envs: Any) -> None:
        has_key = all(envs.call("has_wrapper_attr", "_stats_key"))
        self._key = envs.get_attr("_stats_key")[0] if has_key else "episode"

    def take(self, step: Step) -> tuple[Array, Array]:
        last = step.info.get("final_info", step.info)
        is_over = last.get(f"_{self._key}", np.zeros_like(step.ended))
        if (step.truncated & ~is_over).any():
            raise ValueError("a time limit outside the recording wrapper hides the env's own score")
        return np.where(is_over, last.get(self._key, {"r": 0.0})["r"], 0.0), is_over
