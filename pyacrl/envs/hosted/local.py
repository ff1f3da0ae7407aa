"""Gymnasium's envs in this process, stepped one by one."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from pyacrl.arrays import HOST, Array, Place
from pyacrl.envs import masks
from pyacrl.envs.hosted.batch import NO_MASK, UNEXPECTED_MASK, HostedBatch
from pyacrl.spaces import ActionDecoder

Env = gymnasium.Env[Any, Any]

_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (float, int, np.float32)


def name_of(env: Any) -> str:
    return str(getattr(getattr(env, "spec", None), "id", type(env).__name__))


class LocalBatch(HostedBatch):
    """Leaves the vector env's own `step` aside, which costs half as much as a MuJoCo step."""

    def __init__(self, make: Callable[[], Env], count: int) -> None:
        made = [make() for _ in range(count)]
        if len({id(one.unwrapped) for one in made}) < count:
            raise ValueError("the env function must make a new env on each call")
        each = iter(made)
        envs = SyncVectorEnv([lambda: next(each)] * count, autoreset_mode=AutoresetMode.DISABLED)
        super().__init__(envs, name_of(made[0].unwrapped), made[0])
        layout = self.observation_layout
        self._members = [(i, env, masks.single_method(env)) for i, env in enumerate(made)]
        self.observations, self._finals = np.zeros((2, count, *layout.shape), layout.dtype)
        self._plain = None if layout.parts else (layout.shape, layout.dtype)
        self._decode, self._index = ActionDecoder(self.action_space), 0

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        super().prepare(place, reads_masks)
        shape = self.num_envs, self.action_layout.choices
        self.masks = np.zeros(shape, bool) if reads_masks else None

    def _reset(self, seed: int | None) -> None:
        for i, env, method in self._members:
            self._index = i
            observation, info = env.reset(seed=None if seed is None else seed + i)
            self._observe(i, observation)
            self.gives_masks |= method is not None or masks.KEY in info
            self._mask(i, method, info)

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        actions, finals = self._decode(actions), None
        for i, env, method in self._members:
            self._index = i
            observation, reward, ends, is_cut, info = env.step(actions[i])
            if not (isinstance(reward, _NUMBERS) and abs(float(reward)) < _LARGEST):
                reward = HOST.convert(reward, rewards.dtype, (), "the reward").item()
            rewards[i], terminated[i], truncated[i] = reward, bool(ends), bool(is_cut)
            if is_cut:
                finals = self._finals
                finals[i] = self.observation_layout.stored(observation, ())
            if ends or is_cut:
                observation, info = env.reset()
            self._observe(i, observation)
            if self.reads_masks or masks.KEY in info:
                self._mask(i, method, info)
        return finals

    def _observe(self, i: int, observation: Any) -> None:
        is_array = type(observation) is np.ndarray
        if not (is_array and (observation.shape, observation.dtype) == self._plain):
            observation = self.observation_layout.stored(observation, ())
        self.observations[i] = observation

    def _mask(self, i: int, method: masks.MaskMethod | None, info: dict[str, Any]) -> None:
        if self.masks is None:
            if self.reads_masks is None and (method or masks.KEY in info):
                raise ValueError(UNEXPECTED_MASK)
            return
        if (mask := method() if method else info.get(masks.KEY)) is None:
            raise ValueError(NO_MASK)
        self.masks[i] = mask = masks.as_bools(mask, self.action_layout, ())
        if masks.allow_nothing(mask, self.action_layout):
            raise ValueError(f"the action mask of env {i} allows no action")

    def _fail(self, error: BaseException) -> None:
        error.add_note(f"while stepping env {self._index} of {self.name}")
