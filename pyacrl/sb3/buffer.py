"""Stable-Baselines3's rollout buffer with native GAE and fewer copies."""

import abc
import copyreg
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from pyacrl.arrays import Array
from pyacrl.returns import gae

# What a minibatch holds, in its order.
SAMPLED = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class _SavedAsStock(abc.ABCMeta):
    """A model's zip holds its buffer's class, and must load where pyacrl is not installed."""


class RolloutBuffer(buffers.RolloutBuffer, metaclass=_SavedAsStock):
    """Pass it as `rollout_buffer_class`. Its arrays and minibatches are those of SB3's own."""

    def reset(self) -> None:
        if isinstance(self.observation_space, spaces.Dict):
            raise TypeError("Dict observations need SB3's own buffer: omit rollout_buffer_class")
        super().reset()

    def add(
        self,
        obs: Array,
        action: Array,
        reward: Array,
        episode_start: Array,
        value: torch.Tensor,
        log_prob: torch.Tensor,
    ) -> None:
        value, log_prob = value.detach().cpu(), log_prob.detach().cpu()
        store(self, obs, action, reward, episode_start, value.numpy(), log_prob.numpy())

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: Array) -> None:
        fill_advantages(self, last_values, dones)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> RolloutBufferSamples:
        observations, actions, *scalars = (getattr(self, name)[batch_inds] for name in SAMPLED)
        arrays = observations, actions.astype(np.float32, copy=False), *map(np.ravel, scalars)
        return RolloutBufferSamples(*(self.to_torch(array, copy=False) for array in arrays))


def _reduce_class(cls: type) -> Any:
    if cls is RolloutBuffer:
        return pkgutil.resolve_name, (f"{buffers.__name__}:RolloutBuffer",)
    return cls.__qualname__  # a user's subclass goes by its own name


copyreg.pickle(_SavedAsStock, _reduce_class)


def store(
    buffer: buffers.RolloutBuffer,
    observations: Array,
    actions: Array,
    rewards: Array,
    episode_starts: Array,
    values: Array,
    log_probs: Array,
) -> None:
    t = buffer.pos
    put_observations(buffer, t, observations)
    buffer.actions[t] = actions.reshape(buffer.actions.shape[1:])
    buffer.rewards[t] = rewards
    buffer.episode_starts[t] = episode_starts
    buffer.values[t] = values.ravel()
    buffer.log_probs[t] = log_probs.ravel()
    buffer.pos = t + 1
    buffer.full = buffer.pos == buffer.buffer_size


def each_array(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(each) for key, each in observations.items()}
    return function(observations)


def put_observations(buffer: Any, steps: int | slice, observations: Any) -> None:
    is_dict = isinstance(held := buffer.observations, dict)
    for key, target in held.items() if is_dict else [(None, held)]:
        given = observations[key] if is_dict else observations
        target[steps] = np.asarray(given).reshape(target[steps].shape)


def fill_advantages(buffer: buffers.RolloutBuffer, last_values: Array, dones: Array) -> None:
    """SB3 adds what a time limit cut off to the reward, so here every ending is a termination."""
    ended = np.empty(buffer.rewards.shape, bool)
    ended[:-1], ended[-1] = buffer.episode_starts[1:], dones
    buffer.advantages, buffer.returns = gae(
        *(buffer.rewards, buffer.values, last_values, ended),
        gamma=buffer.gamma,
        gae_lambda=buffer.gae_lambda,
    )


def flatten(buffer: buffers.RolloutBuffer) -> None:
    """Lays the samples out env by env, as the first `get` of a rollout does."""
    if not buffer.generator_ready:
        for name in vars(buffer).keys() & {*SAMPLED, "action_masks"}:
            setattr(buffer, name, each_array(buffer.swap_and_flatten, getattr(buffer, name)))
        buffer.generator_ready = True
