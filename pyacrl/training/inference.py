"""Actions and values for observations that users pass in."""

import threading
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from pyacrl.arrays import BOOL, FLOAT32, HOST, Array, is_tensor, to_numpy
from pyacrl.envs import masks
from pyacrl.networks.network import Memory, Network
from pyacrl.spaces import ActionDecoder, Layout, likeliest

Random = np.random.Generator | None  # None for greedy actions


class Task(Protocol):
    """What acting needs to know of an `EnvBatch`."""

    name: str
    observation_layout: Layout
    action_space: Any

    def masks_at(self, observations: Array) -> Array | None: ...


class Recollection(NamedTuple):
    state: Array
    missed: Array  # the episodes in which the critic has gone without its own keys


class Player:
    """Answers one run of observations after another, and carries a recurrent policy's state."""

    def __init__(self, network: Network, batch: Task, is_masked: bool) -> None:
        self._network, self._batch, self._is_masked = network, batch, is_masked
        self._layout, self._decode = batch.observation_layout, ActionDecoder(batch.action_space)
        self._thread = threading.local()  # each has a memory of its own

    @property
    def recollection(self) -> Recollection | None:
        """This thread's."""
        if (state := getattr(self._thread, "state", None)) is None:
            return None
        return Recollection(to_numpy(state), getattr(self._thread, "missed", False))

    @recollection.setter
    def recollection(self, memory: Recollection | None) -> None:
        self._thread.state, self._thread.missed = memory or (None, False)

    def choose(self, observations: Array, allowed: Array, starts: Any, random: Random) -> Array:
        """Actions as a buffer stores them, for a batch of observations as it stores those."""
        memory = self._memory(len(observations), starts)
        raw_outputs, log_stds, state = self._network.outputs(self._placed(observations), memory)
        outputs = to_numpy(raw_outputs)
        if np.count_nonzero(np.isnan(outputs)):
            raise ValueError("the policy's output is NaN")
        self._thread.state = state
        layout = self._network.actions
        if random is None:
            return likeliest(outputs, allowed, layout)
        noise = [random.gumbel(size=(len(outputs), layout.choices))] if layout.choices else []
        if log_stds is not None:
            if np.isnan(log_stds := to_numpy(log_stds)).any():
                raise ValueError("the policy's log_std is NaN")
            noise += [np.exp(log_stds) * random.standard_normal((len(outputs), layout.continuous))]
        return likeliest(outputs + np.hstack(noise), allowed, layout)

    def predict(self, observation: Any, given_masks: Any, starts: Any, random: Random) -> Array:
        optional = self._network.critic_only
        if optional and not isinstance(observation, Mapping):  # that of the actor's only key
            keys = {part.path[0] for part in self._layout.parts} - {*optional}
            observation = {keys.pop(): observation} if len(keys) == 1 else {}
        absent = [key for key in optional if key not in observation]
        batch, is_single, device = _as_batch(self._layout, observation, absent)
        allowed, layout = None, self._network.actions
        if given_masks is not None:
            if not layout.choices:
                raise ValueError("action masks need discrete actions")
            allowed = masks.as_bools(given_masks, layout, () if is_single else (len(batch),))
            if masks.allow_nothing(allowed, layout).any():
                raise ValueError("the action mask allows no action")
        elif self._is_masked and (allowed := self._batch.masks_at(batch)) is None:
            raise ValueError(
                f"{self._batch.name} has action masks, so predict() needs action_masks=, such "
                "as info['action_mask']; a mask of ones allows every action"
            )
        actions = self.choose(batch, allowed, starts, random)
        if optional and self._network.state_size:
            self._thread.missed = self._missed(len(batch), starts) | bool(absent)
        return self._decode(actions, lambda each: _like(each, is_single, device))

    def value(self, observation: Any, starts: Any, reward_scale: float) -> Array:
        batch, is_single, device = _as_batch(self._layout, observation)
        values = self._network.encoding.place.empty(len(batch), FLOAT32)
        self._network.values(self._placed(batch), values, None, self._memory(len(batch), starts))
        if self._network.critic_only and self._missed(len(batch), starts).any():
            raise ValueError(
                "the critic's memory has missed part of this episode: for value(), give "
                f"predict() the critic_only keys too ({', '.join(self._network.critic_only)})"
            )
        if not np.isfinite(values := to_numpy(values)).all():
            raise ValueError("the critic's output is not finite")
        return _like(values / reward_scale, is_single, device)

    def _missed(self, count: int, starts: Any) -> Array:
        """The episodes in which a recurrent critic has gone without its own keys."""
        goes_on = np.broadcast_to(~HOST.cast(starts, BOOL, "episode_start"), count)
        return goes_on & getattr(self._thread, "missed", False) if goes_on.any() else goes_on

    def _placed(self, observations: Array) -> Array:
        place = self._network.encoding.place
        return place.cast(observations, self._layout.dtype, "the observation")

    def _memory(self, count: int, starts: Any) -> Memory | None:
        if not (size := self._network.state_size):
            return None
        flags = HOST.cast(starts, BOOL, "episode_start")
        if flags.shape not in ((), (count,)):
            raise ValueError(f"episode_start must be one flag or {count}, not {flags.shape}")
        if (state := getattr(self._thread, "state", None)) is None or flags.all():
            return np.zeros((count, size), FLOAT32), np.ones(count, bool)
        if len(state) != count:
            raise ValueError(
                f"the policy remembers {len(state)} episodes, not {count}: "
                "pass episode_start=True to begin new ones"
            )
        return state, np.broadcast_to(flags, count).copy()


def require_sound(layout: Layout, observations: Array) -> None:
    start, end = layout.start, layout.start + layout.choices
    if layout.choices and np.count_nonzero((observations < start) | (observations >= end)):
        raise ValueError("the observation is outside the observation space")
    # Counting takes a third of the time of `all` on one observation.
    if layout.dtype.kind == "f" and np.count_nonzero(np.isfinite(observations)) < observations.size:
        raise ValueError("the observation is not finite")


def _as_batch(
    layout: Layout, observation: Any, absent: Collection[str] = ()
) -> tuple[Array, bool, Any]:
    """Also whether it was one observation, and its device if it was a tensor."""
    part = layout.parts[0] if layout.parts else None
    if absent:
        part = next(each for each in layout.parts if each.path[0] not in absent)
    first = part.find(observation) if part else observation
    array = to_numpy(first, part.name if part else "the observation")
    shape = part.shape if part else layout.shape
    is_single = array.shape == shape
    if not is_single and (array.ndim == 0 or array.shape[1:] != shape):
        raise ValueError(
            f"{part.name if part else 'the observation'} must have shape {shape}, "
            f"or that with a batch axis first, not {array.shape}"
        )
    axes = () if is_single else array.shape[:1]
    stored = layout.stored(observation if part else array, axes, HOST, absent)
    require_sound(layout, stored)
    return (
        stored[None] if is_single else stored,
        is_single,
        first.device if is_tensor(first) else None,
    )


def _like(batch: np.ndarray[Any, Any], is_single: bool, device: Any) -> Array:
    result = batch[0] if is_single else batch
    return result if device is None else torch.as_tensor(result, device=device)
