"""Envs for scripts in CleanRL's style, which were written against Gymnasium 0.29."""

import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper

from pyacrl import checks
from pyacrl.arrays import Array, to_numpy
from pyacrl.envs import make_vec
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.infos import Info, split_info
from pyacrl.envs.hosted.vector import autoreset_mode
from pyacrl.envs.native.stock import native_settings

_EPSILON = 1e-8
_CLIP = 10.0


def make_envs(
    env_id: str, num_envs: int = 1, *, normalize: bool = False, gamma: float = 0.99, **settings: Any
) -> "Envs":
    """Makes the envs for a CleanRL script, in place of its `SyncVectorEnv([make_env(...), ...])`.

    Args:
        env_id: Any Gymnasium id. It runs natively if pyacrl has the same env.
        num_envs: How many copies step together.
        normalize: Do what the wrappers in CleanRL's scripts for continuous actions do. See `Envs`.
        gamma: The discount by which `normalize` scales rewards.
        **settings: For `pyacrl.make_vec`, or for `gymnasium.make` if the id is not native.

    Returns:
        A vector env that behaves as those of Gymnasium 0.29 did.
    """
    envs: Vector
    if (registered := native_settings(env_id)) is not None:
        settings = registered | settings
        envs = make_vec(env_id, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **settings)
        if envs.place.is_gpu:
            raise ValueError("these scripts step envs with NumPy arrays, so device must be 'cpu'")
    else:
        envs = gymnasium.make_vec(
            *(env_id, checks.integer("num_envs", num_envs), "sync"),
            vector_kwargs={"autoreset_mode": AutoresetMode.SAME_STEP},
            wrappers=[gymnasium.wrappers.FlattenObservation] if normalize else [],
            **settings,
        )
    return Envs(envs, normalize=normalize, gamma=gamma)


class Envs(VectorWrapper):
    """Makes a vector env report its episodes as Gymnasium 0.29 did, which CleanRL expects.

    When episodes end, `info["final_info"]` and `info["final_observation"]` hold an entry for each
    env, which is None for those that go on. Each final info has an `episode`, with the raw return
    `r`, the length `l` and the seconds `t`. Box actions are clipped to their space.

    Args:
        envs: A vector env with `autoreset_mode=AutoresetMode.SAME_STEP`.
        normalize: Each env scales its observations and rewards by running statistics of its own,
            and clips both to between -10 and 10.
        gamma: The discount of the return by whose deviation rewards are scaled.
    """

    def __init__(self, envs: Vector, *, normalize: bool = False, gamma: float = 0.99) -> None:
        super().__init__(envs)
        if autoreset_mode(envs) is not AutoresetMode.SAME_STEP:
            raise ValueError("the envs must have autoreset_mode=AutoresetMode.SAME_STEP")
        count, observed, acted = (
            envs.num_envs,
            envs.single_observation_space,
            envs.single_action_space,
        )
        self.gamma = checks.number("gamma", gamma, high=1)
        self.normalize = checks.flag("normalize", normalize)
        self._bounds = (acted.low, acted.high) if isinstance(acted, spaces.Box) else None
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int32)
        self._start_times = np.zeros(count)
        if self.normalize:
            if not isinstance(observed, spaces.Box):
                raise TypeError(f"normalize=True needs Box observations, not {observed}")
            self.observation_moments = Moments(count, observed.shape)
            self.return_moments = Moments(count, ())
            self._discounted = np.zeros(count)
            self.single_observation_space = spaces.Box(-_CLIP, _CLIP, observed.shape)
            self.observation_space = spaces.Box(-_CLIP, _CLIP, (count, *observed.shape))

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Array, Info]:
        which = to_numpy(options["reset_mask"]) if options and "reset_mask" in options else ...
        observations, info = self.env.reset(seed=seed, options=options and dict(options))
        self._begin_episodes(which)
        if self.normalize:
            self.observation_moments.add(observations[which], which)
            observations = self._scaled(observations, ...)
        return observations, info

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        if self._bounds is not None:
            actions = np.minimum(
                np.maximum(to_numpy(actions, "actions"), self._bounds[0]), self._bounds[1]
            )
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._returns += rewards
        self._lengths += 1
        ended = (terminated | truncated).nonzero()[0]
        if ended.size:
            self._report_episodes(info, ended)
        if self.normalize:
            observations = self._normalize_observations(observations, info, ended)
            self._discounted = self._discounted * self.gamma * ~terminated + rewards
            self.return_moments.add(self._discounted, ...)
            rewards = (rewards / np.sqrt(self.return_moments.variance + _EPSILON)).clip(
                -_CLIP, _CLIP
            )
        return observations, rewards, terminated, truncated, info

    def _begin_episodes(self, which: Any) -> None:
        self._returns[which], self._lengths[which] = 0, 0
        self._start_times[which] = time.perf_counter()

    def _report_episodes(self, info: Info, ended: Array) -> None:
        last_infos, finals = (
            split_info(info["final_info"], self.num_envs),
            np.empty(self.num_envs, object),
        )
        # Each figure is an array of one element, as those scripts expect.
        returns = self._returns[ended, None].astype(np.float32)
        seconds = (time.perf_counter() - self._start_times[ended, None]).astype(np.float32)
        figures = zip(ended.tolist(), returns, self._lengths[ended, None], seconds, strict=True)
        for env, total, length, elapsed in figures:
            finals[env] = last_infos[env] | {"episode": {"r": total, "l": length, "t": elapsed}}
        info["final_info"] = finals
        info["final_observation"], info["_final_observation"] = (
            info["final_obs"],
            info["_final_obs"],
        )
        self._begin_episodes(ended)

    def _normalize_observations(self, observations: Array, info: Info, ended: Array) -> Array:
        if ended.size:  # an env that ended has seen two observations in this step
            finals = np.stack(info["final_obs"][ended])
            self.observation_moments.add(finals, ended)
            info["final_obs"][ended] = np.fromiter(self._scaled(finals, ended), object, ended.size)
        self.observation_moments.add(observations, ...)
        return self._scaled(observations, ...)

    def _scaled(self, observations: Array, which: Any) -> Array:
        moments = self.observation_moments
        scaled = (observations - moments.mean[which]) / np.sqrt(moments.variance[which] + _EPSILON)
        return scaled.clip(-_CLIP, _CLIP).astype(np.float32)


class Moments:
    """A running mean and variance for each env, from a faint prior of 0 and 1."""

    def __init__(self, num_envs: int, shape: tuple[int, ...]) -> None:
        self.mean, self.variance = np.zeros((num_envs, *shape)), np.ones((num_envs, *shape))
        self.count = np.full((num_envs, *(1 for _ in shape)), 1e-4)

    def add(self, values: Array, which: Any) -> None:
        """One value for each env that the index `which` picks."""
        self.count[which] += 1
        share, gap = 1 / self.count[which], values - self.mean[which]
        self.mean[which] += share * gap
        self.variance[which] = (1 - share) * (self.variance[which] + share * gap * gap)
