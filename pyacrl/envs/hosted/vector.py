"""Any Gymnasium vector env, in any autoreset mode, on arrays or on tensors."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from pyacrl.arrays import BOOL, HOST, Array, Place, is_tensor, library_of, to_numpy
from pyacrl.envs import masks
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.batch import NO_MASK, UNEXPECTED_MASK, HostedBatch
from pyacrl.envs.hosted.local import name_of
from pyacrl.envs.hosted.scores import Scorer, Step, Taps, VectorTap
from pyacrl.envs.hosted.tensors import View
from pyacrl.spaces import ActionDecoder, observation_parts

Info = dict[str, Any]


class _CopiesFinal(gymnasium.Wrapper[Any, Any, Any, Any]):
    """In same-step mode, Gymnasium keeps a final observation that the reset may then overwrite."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(observation) if truncated else observation
        return kept, reward, terminated, truncated, info


def autoreset_mode(envs: Vector) -> AutoresetMode:
    # Vector envs may share one metadata dict for each env class, so the attribute comes first.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{name_of(envs.unwrapped)} must declare metadata['autoreset_mode']")
    return AutoresetMode(mode)


class VectorBatch(HostedBatch):
    def __init__(self, envs: Vector, scorer: Scorer | None = None) -> None:
        base: Any = envs.unwrapped
        origin = base.inner if isinstance(base, View) else base
        first = base.envs[0].unwrapped if isinstance(base, SyncVectorEnv) else origin
        self._members = base.envs if isinstance(base, SyncVectorEnv) else []
        taps: list[Any] = [Taps(self._members), VectorTap(envs)]
        scorer = scorer or next((each for each in taps if each.is_needed), None)
        super().__init__(envs, getattr(first, "env_id", None) or name_of(first), origin, scorer)
        self._mode, self._shape = autoreset_mode(envs), (envs.num_envs,)
        self.has_gaps, self.width = self._mode is AutoresetMode.NEXT_STEP, envs.num_envs
        self._ended: Array | None = None
        self._observed_at: Place = HOST
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        self._copiers = [_CopiesFinal(env) for env in self._members if is_same_step]

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        super().prepare(place, reads_masks)
        self._observed_at = place if self.device == place.name else HOST
        # On a GPU, the host then never looks at what the envs return.
        is_direct = self._mode is AutoresetMode.SAME_STEP and self._scorer is None
        self.place = self._observed_at if is_direct else HOST

    @property
    def identity(self) -> set[int]:
        return super().identity | {id(env.unwrapped) for env in self._members}

    def _start(self, seed: int | None) -> Any:
        return self.envs.reset(seed=seed)

    def _reset(self, seed: int | None) -> None:
        result = self._start(seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError("reset() must return (observations, info)")
        observations, info = result
        first = observation_parts(self.observation_space)[0].find(observations)
        self._tensors_on = first.device if is_tensor(first) else None
        self.device, self.gives_tensors = str(self._tensors_on or "cpu"), is_tensor(first)
        self._decode = ActionDecoder(self.action_space, self._tensors_on)
        self.observations, self._ended = self._stored(observations), None
        self._mask_method = masks.vector_method(self.envs)
        self.gives_masks = self._mask_method is not None or masks.KEY in info
        self._read_masks(info)

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        if self._tensors_on is not None:
            import torch

            actions = torch.as_tensor(actions, device=self._tensors_on)
        observations, paid, ends, cuts, info = self._send(self._decode(actions))
        place, shape = self.place, self._shape
        dtype = np.dtype(f"f{rewards.itemsize}")
        rewards[:] = place.convert(paid, dtype, shape, "rewards").reshape(-1)
        terminated[:] = place.convert(ends, BOOL, shape, "terminated").reshape(-1)
        truncated[:] = place.convert(cuts, BOOL, shape, "truncated").reshape(-1)
        self.observations = self._stored(observations)
        if place.is_gpu:
            self._read_masks(info)
            if info.keys() - {"final_obs", masks.KEY}:
                self._count_infos(info, terminated | truncated)
            return self._stored(info["final_obs"]) if "final_obs" in info else None

        ended = terminated | truncated
        step = Step(rewards, terminated, truncated, info, self._ended)
        any_ended = np.count_nonzero(ended) > 0
        finals = self._finals(info, truncated) if any_ended and truncated.any() else None
        if any_ended and info and self._scorer is None:  # before a reset may fill the same arrays
            self._count_infos(info, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.fillers, self._ended = self._ended, ended if any_ended else None
        elif self._mode is AutoresetMode.DISABLED and any_ended:
            observations, fresh = self.envs.reset(options={"reset_mask": ended.copy()})
            self.observations = self._stored(observations)
            if self.reads_masks and not self._mask_method:
                new, old = self._masks_in(fresh), self._masks_in(info, ended)
                info = {masks.KEY: np.where(ended[:, None], new, old)}
        if self._scorer is not None:
            assert self.scores is not None and self.game_ends is not None
            self.scores[:], is_over = self._scorer.take(step)
            self.game_ends[:] = is_over
            is_over = is_over if step.fillers is None else is_over & ~step.fillers
            if is_over.any():
                self._count_infos(step.info, is_over)
        self._read_masks(info)
        return finals

    def _count_infos(self, info: Info, ended: Array) -> None:
        self.tally.add_batch(self._last_infos(info), ended, self.place)

    def _last_infos(self, info: Info) -> Any:
        """With no "final_info", a batch's own `info` is of the step, not of any reset in it."""
        return info.get("final_info", info)

    def _send(self, actions: Array) -> Any:
        if not self._copiers:
            return self.envs.step(actions)
        base: Any = self.envs.unwrapped
        own, base.envs = base.envs, self._copiers
        try:
            return self.envs.step(actions)
        finally:
            base.envs = own

    def _stored(self, observations: Any) -> Array:
        return self.observation_layout.stored(observations, self._shape, self._observed_at)

    def _finals(self, info: Info, truncated: Array) -> Array:
        if self._mode is not AutoresetMode.SAME_STEP:  # a copy, since the env may reuse its array
            return library_of(self.observations).asarray(self.observations, copy=True)
        if "final_obs" not in info:
            raise ValueError("an episode was truncated, but info has no 'final_obs'")
        given = info["final_obs"]
        if not (isinstance(given, list) or getattr(given, "dtype", None) == np.object_):
            return self._stored(given)
        finals = to_numpy(self.observations).copy()
        for env in np.flatnonzero(truncated):
            finals[env] = self.observation_layout.stored(given[env], ())
        return finals

    def _masks_in(self, info: Info, excused: Array | None = None) -> Array:
        """`excused` envs have ended, so they need give none."""
        if masks.KEY in info:
            return masks.as_bools(info[masks.KEY], self.action_layout, self._shape, self.place)
        if excused is None or not excused.all():
            raise ValueError(NO_MASK)
        return np.ones((*self._shape, self.action_layout.choices), bool)

    def _read_masks(self, info: Info) -> None:
        if not self.reads_masks:
            if self.reads_masks is None and (self._mask_method or masks.KEY in info):
                raise ValueError(UNEXPECTED_MASK)
            return
        given = {masks.KEY: self._mask_method()} if self._mask_method else info
        self.masks = self._masks_in(given, self._ended)
        if self.place is HOST:
            if self._ended is not None:  # their next action is ignored
                self.masks = self.masks | self._ended[:, None]
            if (stuck := masks.allow_nothing(self.masks, self.action_layout)).any():
                raise ValueError(f"the action mask of env {stuck.argmax()} allows no action")
