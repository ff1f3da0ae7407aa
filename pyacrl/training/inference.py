"""Actions and values for observations that users pass in."""

from typing import Any

import numpy as np
import torch

from pyacrl.arrays import BOOL, FLOAT32, HOST, Array, is_tensor, to_numpy
from pyacrl.envs import NativeVectorEnv, masks
from pyacrl.envs.opening import Vector, env_name
from pyacrl.rollout.actors import Actor, Memory
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.spaces import Layout, action_layout, observation_layout, to_env_actions


class Player:
    """Answers one run of observations after another, and carries a recurrent policy's state."""

    def __init__(self, buffer: RolloutBuffer) -> None:
        self._buffer = buffer
        self._state: Array | None = None

    def choose(
        self,
        actor: Actor,
        observations: Array,
        allowed: Array | None,
        starts: Any,
        random: np.random.Generator | None,
    ) -> Array:
        """Actions as a buffer stores them, for a batch of observations as it stores those."""
        memory = self._memory(len(observations), starts)
        raw_outputs, log_stds, state = actor.outputs(self._placed(observations), memory)
        outputs = to_numpy(raw_outputs)
        if np.isnan(outputs).any():
            raise ValueError("the policy's output is NaN")
        self._state = state
        if log_stds is None:
            noisy = outputs if random is None else outputs + random.gumbel(size=outputs.shape)
            return _likeliest(noisy, allowed, self._buffer.action_layout)
        if random is None:
            return outputs
        if np.isnan(log_stds := to_numpy(log_stds)).any():
            raise ValueError("the policy's log_std is NaN")
        return outputs + np.exp(log_stds) * random.standard_normal(outputs.shape)

    def predict(
        self,
        actor: Actor,
        envs: Vector,
        observation: Any,
        given_masks: Any,
        starts: Any,
        random: np.random.Generator | None,
    ) -> Array:
        batch, is_single, device = _as_batch(self._buffer.observation_layout, observation)
        allowed, layout = None, self._buffer.action_layout
        if given_masks is not None:
            if not layout.choices:
                raise ValueError("action masks need discrete actions")
            allowed = masks.as_bools(given_masks, layout, () if is_single else (len(batch),))
            if masks.allow_nothing(allowed, layout).any():
                raise ValueError("the action mask allows no action")
        elif self._buffer.is_masked:
            allowed = _masks_of_states(envs, batch)
        actions = self.choose(actor, batch, allowed, starts, random)
        return _like(to_env_actions(actions, envs.single_action_space), is_single, device)

    def value(self, actor: Actor, observation: Any, starts: Any) -> Array:
        buffer = self._buffer
        batch, is_single, device = _as_batch(buffer.observation_layout, observation)
        values = buffer.place.empty(len(batch), FLOAT32)
        actor.values(self._placed(batch), values, None, self._memory(len(batch), starts))
        if not np.isfinite(values := to_numpy(values)).all():
            raise ValueError("the critic's output is not finite")
        return _like(values / buffer.reward_scale, is_single, device)

    def _placed(self, observations: Array) -> Array:
        dtype = self._buffer.observation_layout.dtype
        return self._buffer.place.cast(observations, dtype, "the observation")

    def _memory(self, count: int, starts: Any) -> Memory | None:
        if not self._buffer.state_size:
            return None
        flags = HOST.cast(starts, BOOL, "episode_start")
        if flags.shape not in ((), (count,)):
            raise ValueError(f"episode_start must be one flag or {count}, not {flags.shape}")
        if self._state is None or flags.all():
            return np.zeros((count, self._buffer.state_size), FLOAT32), np.ones(count, bool)
        if len(self._state) != count:
            raise ValueError(
                f"the policy remembers {len(self._state)} episodes, not {count}: "
                "pass episode_start=True to begin new ones"
            )
        return self._state, np.broadcast_to(flags, count).copy()


def require_same_spaces(envs: Vector, trained_on: Vector) -> None:
    def sizes(each: Vector) -> list[Any]:
        observed = observation_layout(each.single_observation_space)
        layouts = observed, action_layout(each.single_action_space)
        return [(x.shape, x.choices, x.components, x.parts) for x in layouts] + [observed.start]

    if sizes(envs) != sizes(trained_on):
        raise ValueError(
            f"the spaces of {env_name(envs)} differ from those of {env_name(trained_on)}"
        )


def require_sound(layout: Layout, observations: Array) -> None:
    start, end = layout.start, layout.start + layout.choices
    if layout.choices and ((observations < start) | (observations >= end)).any():
        raise ValueError("the observation is outside the observation space")
    if layout.dtype.kind == "f" and not np.isfinite(observations).all():
        raise ValueError("the observation is not finite")


def _likeliest(logits: Array, allowed: Array | None, layout: Layout) -> Array:
    if allowed is not None:  # an allowed action wins even with a logit of -inf
        logits = np.where(allowed, np.maximum(logits, np.finfo(np.float32).min), -np.inf)
    if not layout.components:
        return logits.argmax(-1)
    parts = np.split(logits, np.cumsum(layout.components[:-1]), -1)
    return np.stack([part.argmax(-1) for part in parts], -1)


def _masks_of_states(envs: Vector, states: Array) -> Array:
    table = envs.table if type(envs) is NativeVectorEnv else None
    if table is None or table.action_masks is None or table.features is not None:
        raise ValueError(
            f"{env_name(envs)} has action masks, so predict() needs action_masks=, such as "
            "info['action_mask']; a mask of ones allows every action"
        )
    return table.action_masks[states]


def _as_batch(layout: Layout, observation: Any) -> tuple[Array, bool, Any]:
    """Also whether it was one observation, and its device if it was a tensor."""
    part = layout.parts[0] if layout.parts else None
    first = part.find(observation) if part else observation
    array = to_numpy(first, part.name if part else "the observation")
    shape = part.shape if part else layout.shape
    is_single = array.shape == shape
    if not is_single and (array.ndim == 0 or array.shape[1:] != shape):
        raise ValueError(
            f"{part.name if part else 'the observation'} must have shape {shape}, "
            f"or that with a batch axis first, not {array.shape}"
        )
    stored = layout.stored(observation if part else array, () if is_single else array.shape[:1])
    require_sound(layout, stored)
    return (
        stored[None] if is_single else stored,
        is_single,
        first.device if is_tensor(first) else None,
    )


def _like(batch: np.ndarray[Any, Any], is_single: bool, device: Any) -> Array:
    result = batch[0] if is_single else batch
    return result if device is None else torch.as_tensor(result, device=device)
