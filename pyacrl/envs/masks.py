"""Finds the action masks of envs: a method `action_masks()`, or else `info["action_mask"]`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from pyacrl.arrays import BOOL, HOST, INT64, Array, Place, Shape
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
    if actions.parts and (isinstance(masks, Mapping) or (not batch and _is_nested(masks))):
        masks = _joined(masks, actions, batch, place)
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


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _joined(masks: Any, actions: Layout, batch: Shape, place: Place) -> Array:
    """From masks in the nesting of a Dict or a Tuple. A part that has none allows everything."""
    joined = ~place.zeros((*batch, actions.choices), BOOL)
    discrete = [part for part in actions.parts if part.begin < len(actions.components)]
    known = {part.path[0] for part in actions.parts}
    for key in masks if isinstance(masks, Mapping) else ():
        if key not in known and str(key).removeprefix("_") not in masks.keys() - {key}:
            raise ValueError(f"the action mask has the key {key!r}, which the action lacks")
    for part in (each for each in discrete if each.end > each.begin):
        try:
            own = functools.reduce(lambda x, key: x if x is None else x[key], part.path, masks)
        except KeyError:
            continue
        if own is not None:
            begin, end = actions.spans[part.begin][0], actions.spans[part.end - 1][1]
            joined[..., begin:end] = as_bools(own, Layout((), INT64, end - begin), batch, place)
    return joined


def allow_nothing(masks: Array, actions: Layout) -> Array:
    """For each row of host masks, whether some component of the action is left with no choice."""
    if not actions.components:
        return ~masks.any(-1)
    return ~np.logical_or.reduceat(masks, actions.firsts, axis=-1).all(-1)
