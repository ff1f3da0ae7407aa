"""Stable-Baselines3's VecEnvs, known by their methods so that nothing of it is imported."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from pyacrl.arrays import Array
from pyacrl.envs import masks
from pyacrl.envs.hosted import statistics
from pyacrl.envs.hosted.scores import FromInfos, Scorer, Step, Taps
from pyacrl.envs.hosted.tensors import View
from pyacrl.envs.hosted.vector import VectorBatch

_INFOS = "of each env"


def is_vec_env(env: object) -> bool:
    return hasattr(env, "step_async") and hasattr(env, "env_is_wrapped")


class VecEnvView(View):
    def __init__(self, env: Any) -> None:
        self.inner, self.num_envs = env, env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.get_attr, self.set_attr, self.call = env.get_attr, env.set_attr, env.env_method
        if env.has_attr("action_masks"):
            self.action_masks = lambda: env.env_method("action_masks")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.inner.seed(seed)
        return self.inner.reset(), self._masks([{}] * self.num_envs, np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> Any:
        if isinstance(actions, dict | tuple):  # it takes each env's own
            actions = [*iterate(batch_space(self.single_action_space, self.num_envs), actions)]
        observations, rewards, ended, infos = self.inner.step(actions)
        truncated = ended & np.array([each.get("TimeLimit.truncated", False) for each in infos])
        info = {_INFOS: infos, "final_obs": [each.get("terminal_observation") for each in infos]}
        return (
            observations,
            rewards,
            ended & ~truncated,
            truncated,
            info | self._masks(infos, ended),
        )

    def close_extras(self, **_: Any) -> None:
        self.inner.close()

    def _masks(self, infos: list[dict[str, Any]], were_reset: Array) -> dict[str, Any]:
        fresh = self.inner.unwrapped.reset_infos  # a wrapper's own stay empty
        if masks.KEY not in fresh[0]:
            return {}
        rows = zip(were_reset, fresh, infos, strict=True)
        return {masks.KEY: [(new if is_new else old)[masks.KEY] for is_new, new, old in rows]}


class _FromMonitors(FromInfos):
    def take(self, step: Step) -> tuple[Array, Array]:
        episodes = [info.get("episode") for info in step.info[_INFOS]]
        is_over = np.array([each is not None for each in episodes])
        if (step.truncated & ~is_over).any():
            raise ValueError("a time limit outside the Monitor hides the env's own score")
        return np.array([each["r"] if each else 0.0 for each in episodes]), is_over


class _FromVecNormalize(FromInfos):
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def take(self, step: Step) -> tuple[Array, Array]:
        return self._wrapper.get_original_reward(), step.ended


class VecEnvBatch(VectorBatch):
    def __init__(self, envs: VecEnvView) -> None:
        layers = [envs.inner]
        while "venv" in vars(layers[-1]):
            layers.append(layers[-1].venv)
        self._normalizer = next((each for each in layers if "ret_rms" in vars(each)), None)
        in_process = vars(layers[-1]).get("envs")
        monitor = sys.modules["stable_baselines3.common.monitor"].Monitor
        scorer: Scorer | None = self._normalizer and _FromVecNormalize(self._normalizer)
        if in_process and (taps := Taps(in_process)).is_needed:
            scorer = taps
        elif not in_process and all(envs.inner.env_is_wrapped(monitor)):
            scorer = _FromMonitors()
        super().__init__(envs, scorer)

    def _last_infos(self, info: dict[str, Any]) -> Any:
        return info[_INFOS]

    def statistics(self) -> dict[str, Any]:
        return {name: [*map(statistics.moments_of, x)] for name, x in self._running().items()}

    def load_statistics(self, saved: dict[str, Any]) -> None:
        self.require_wrappers_for(saved)
        for name, running in self._running().items():
            statistics.fill(running, saved.get(name, ()))

    @contextlib.contextmanager
    def evaluating(self, learnt: dict[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if (wrapper := self._normalizer) is not None:
                undo.callback(self.load_statistics, self.statistics())
                undo.callback(setattr, wrapper, "training", wrapper.training)
                wrapper.training = False
                self.load_statistics(learnt)
            with super().evaluating(learnt):
                yield

    def _running(self) -> dict[str, list[Any]]:
        """VecNormalize's statistics, under the names that Gymnasium's wrappers give theirs."""
        if (wrapper := self._normalizer) is None:
            return {}
        if not wrapper.norm_obs:
            return {"return_rms": [wrapper.ret_rms]}
        found = wrapper.obs_rms
        observed = [*found.values()] if isinstance(found, dict) else [found]
        return {"obs_rms": observed, "return_rms": [wrapper.ret_rms]}
