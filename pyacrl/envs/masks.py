"""Finds the action masks of envs: a method `action_masks()`, or else `info["action_mask"]`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from pyacrl.arrays import BOOL, HOST, Array, Place, Shape
from pyacrl.envs.native.driven import DrivenVectorEnv
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.spaces import Layout

KEY = "action_mask"
MaskMethod = Callable[[], Any]


def holds_envs(envs: object) -> bool:
    """Whether `call`, `get_attr` and `set_attr` reach a Gymnasium env for each row."""
    return isinstance(envs, SyncVectorEnv | AsyncVectorEnv) or hasattr(type(envs), "holds_envs")


def single_method(env: gymnasium.Env[Any, Any]) -> MaskMethod | None:
    found = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
    return found if callable(found) else None


def vector_method(envs: Any) -> MaskMethod | None:
    """The outermost one among the vector wrappers, the vector env and its own envs."""
    while not callable(getattr(envs, "action_masks", None)):
        if envs is envs.unwrapped:
            # Asking a worker for an attribute that it lacks would end it.
            if holds_envs(envs) and all(envs.call("has_wrapper_attr", "action_masks")):
                return lambda: envs.call("action_masks")
            return None
        envs = envs.env
    if isinstance(envs, DrivenVectorEnv) and not isinstance(envs, NativeVectorEnv):
        return envs.action_masks if envs.has_action_masks else None
    # A native env's are in its infos too, where a wrapper may have narrowed them.
    is_native = getattr(type(envs), "action_masks", None) is NativeVectorEnv.action_masks
    return None if is_native else envs.action_masks


def flat(mask: Any) -> Any:
    """One env's mask in one piece: Gymnasium gives a MultiDiscrete's as a tuple of arrays."""
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([np.ravel(flat(each)) for each in mask])
    return mask


def as_bools(masks: Any, actions: Layout, batch: Shape, place: Place = HOST) -> Array:
    """[*batch, choices], from one array or from each env's own mask. None allows everything."""
    if batch and (isinstance(masks, tuple | list) or getattr(masks, "dtype", None) == np.object_):
        everything = np.ones(actions.choices, bool)
        masks = np.array([everything if x is None else as_bools(x, actions, ()) for x in masks])
    array, shape = place.cast(flat(masks), BOOL, "the action mask"), (*batch, actions.choices)
    if array.shape != shape:
        raise ValueError(
            f"the action mask must have shape {shape}, a flag for each choice, "
            f"not {tuple(array.shape)}"
        )
    return array


def allow_nothing(masks: Array, actions: Layout) -> Array:
    """For each row of host masks, whether some component of the action is left with no choice."""
    if not actions.components:
        return ~masks.any(-1)
    firsts = np.cumsum((0, *actions.components[:-1]))
    return ~np.logical_or.reduceat(masks, firsts, axis=-1).all(-1)
