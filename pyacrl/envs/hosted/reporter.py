"""What runs around an env in one of our worker processes."""

import copy
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from pyacrl.arrays import FLOAT64, HOST
from pyacrl.envs import masks
from pyacrl.envs.hosted import scores
from pyacrl.envs.hosted.edits import EditLog, Edits
from pyacrl.envs.hosted.local import Env, name_of
from pyacrl.spaces import observation_layout

FAILURE = "failure"
_OWN = ("env_name", "has_own_score", "edits", "apply_edits", "has_wrapper_attr")


class Reporter(gymnasium.Env[Any, Any]):
    """It reports a failure as text, since not every exception can be pickled."""

    def __init__(
        self, make: Callable[[], Env], seed: int, parent: int, specs: Any, is_borrowed: bool
    ) -> None:
        """`specs` are ids that the parent has registered, which a spawned process would lack."""
        self._is_worker = os.getpid() != parent  # which makes one too, to learn the spaces
        self._closes = self._is_worker or not is_borrowed
        if self._is_worker:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
            if torch := sys.modules.get("torch"):  # a fork does not copy its threads
                torch.set_num_threads(1)
            gymnasium.registry.update(specs)
            seed_global_streams(seed)
        self._env = env = make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata, self.env_name = dict(env.metadata), name_of(env.unwrapped)
        self._layout = observation_layout(env.observation_space)
        self._masks, self._log, self._tap = masks.single_method(env), EditLog(env), scores.Tap(env)
        self.has_own_score, self._is_cut = self._tap.is_needed, None
        if self._is_worker:
            self._tap.attach()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """After a step that ended an episode, the info is that step's too."""
        is_cut, self._is_cut = self._is_cut, None
        if seed is not None:
            seed_global_streams(seed)
        try:
            if is_cut is None:
                self._tap.restart()
            observation, info = self._env.reset(seed=seed, options=options)
            return self._checked(observation), self._info(info, bool(is_cut))
        except Exception as error:
            return self.observation_space.sample(), _describe(error)

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self._env.step(action)
            paid = HOST.convert(reward, FLOAT64, (), "the reward").item()
            outcome = paid, bool(terminated), bool(truncated)
            if terminated or truncated:  # the reset may reuse its array
                self._is_cut = bool(truncated)  # type: ignore[assignment]
                return copy.deepcopy(self._checked(observation)), *outcome, {}
            return self._checked(observation), *outcome, self._info(info, False)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, _describe(error)

    def close(self) -> None:
        if self._closes:
            self._env.close()

    def edits(self) -> Edits:
        return self._log.edits

    def apply_edits(self, by_worker: dict[int, Edits]) -> None:
        self._log.apply(by_worker[os.getpid()])

    def has_wrapper_attr(self, name: str) -> bool:
        return name in _OWN or (name != "action_masks" and self._env.has_wrapper_attr(name))

    def get_wrapper_attr(self, name: str) -> Any:
        if name in _OWN:
            return getattr(self, name)
        found = self._env.get_wrapper_attr(name)
        return self._noting(found) if callable(found) else found

    def set_wrapper_attr(self, name: str, value: Any, **options: Any) -> Any:
        return self._noting(self._env.set_wrapper_attr)(name, value, **options)

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._log.mark()
            result = method(*arguments, **keywords)
            self._log.note()
            return result

        return call

    def _checked(self, observation: Any) -> Any:
        stored = self._layout.stored(observation, ())  # shared memory would broadcast a wrong shape
        return observation if self._layout.parts else stored

    def _info(self, info: dict[str, Any], is_cut: bool) -> dict[str, Any]:
        mask = self._masks() if self._masks else info.get(masks.KEY)
        told = {} if mask is None else {masks.KEY: np.asarray(masks.flat(mask))}
        return told | {scores.KEY: np.array(self._tap.take(is_cut))} if self.has_own_score else told


def seed_global_streams(seed: int) -> None:
    """Each gets its own number, or Python's, NumPy's and torch's would draw alike."""
    np.random.seed(seed % 2**32)
    random.seed(seed + 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed((seed + 2**31) % 2**32)


def _describe(error: Exception) -> dict[str, Any]:
    return {FAILURE: (f"{type(error).__name__}: {error}", traceback.format_exc())}
