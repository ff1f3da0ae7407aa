"""Actions and values for observations that users pass in."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from pyacrl.arrays import FLOAT32, HOST, Array, is_tensor, to_numpy
from pyacrl.envs.opening import Vector, env_name
from pyacrl.rollout.actors import Actor
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.sources import to_env_actions
from pyacrl.spaces import action_layout, observation_layout


def predict(
    actor: Actor,
    buffer: RolloutBuffer,
    space: spaces.Space[Any],
    observation: Array,
    random: np.random.Generator | None,
) -> Array:
    batch, is_single = _as_batch(buffer, observation)
    raw_outputs, log_stds = actor.outputs(batch)
    outputs = to_numpy(raw_outputs)
    if np.isnan(outputs).any():
        raise ValueError("the policy's output is NaN")
    if log_stds is None:
        noisy = outputs if random is None else outputs + random.gumbel(size=outputs.shape)
        actions = noisy.argmax(-1)
    elif random is None:
        actions = outputs
    else:
        actions = outputs + np.exp(to_numpy(log_stds)) * random.standard_normal(outputs.shape)
    return _like(observation, to_env_actions(actions, space), is_single)


def value(actor: Actor, buffer: RolloutBuffer, observation: Array) -> Array:
    batch, is_single = _as_batch(buffer, observation)
    values = buffer.place.empty(len(batch), FLOAT32)
    actor.values(batch, values)
    return _like(observation, to_numpy(values) / buffer.reward_scale, is_single)


def require_same_spaces(envs: Vector, trained_on: Vector) -> None:
    def sizes(each: Vector) -> list[tuple[Any, ...]]:
        observed = observation_layout(each.single_observation_space)
        layouts = observed, action_layout(each.single_action_space)
        return [(layout.shape, layout.choices) for layout in layouts] + [(observed.start,)]

    if sizes(envs) != sizes(trained_on):
        raise ValueError(
            f"the spaces of {env_name(envs)} differ from those of {env_name(trained_on)}"
        )


def _as_batch(buffer: RolloutBuffer, observation: Array) -> tuple[Array, bool]:
    layout = buffer.observation_layout
    array = HOST.cast(observation, layout.dtype, "the observation")
    is_single = array.shape == layout.shape
    if not is_single and (array.ndim == 0 or array.shape[1:] != layout.shape):
        raise ValueError(
            f"the observation must have shape {layout.shape}, or that with a batch axis first, "
            f"not {array.shape}"
        )
    if layout.choices and ((array < layout.start) | (array >= layout.start + layout.choices)).any():
        raise ValueError("the observation is outside the observation space")
    if layout.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("the observation is not finite")
    batch = array[None] if is_single else array
    return buffer.place.cast(batch, layout.dtype, "the observation"), is_single


def _like(observation: Array, batch: np.ndarray[Any, Any], is_single: bool) -> Array:
    result = batch[0] if is_single else batch
    return torch.as_tensor(result, device=observation.device) if is_tensor(observation) else result
