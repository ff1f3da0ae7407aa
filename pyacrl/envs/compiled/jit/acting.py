"""Builds the action that a compiled `step` is given from the driver's row of numbers."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.envs.compiled.jit import dicts
from pyacrl.envs.compiled.jit.toolkit import jitable, numba, reject, types, unchanged
from pyacrl.spaces import Part


def actor(space: Any, given: Any, parts: dict[Any, Part], path: Any = ()) -> tuple[Any, Any]:
    """What gives the action at `path` as `ActionDecoder` does, and Numba's type of that.

    `given` finds the row of actions in a call, and `parts` are the space's by their paths.
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        example = np.zeros(space.shape, space.dtype)[()]
        return _array_actor(space, given, parts[path].begin), numba.typeof(example)
    is_dict = isinstance(space, spaces.Dict)
    if is_dict and not all(isinstance(key, str) for key in space):
        reject("the keys of a Dict of actions must be strings")
    act, kinds = jitable((lambda call: _empty()) if is_dict else lambda call: ()), dict[Any, Any]()
    for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        member, kinds[key] = actor(inner, given, parts, (*path, key))
        act = _extended(act, dicts.putter(key) if is_dict else _append, member)
    return act, dicts.Keyed(kinds) if is_dict else types.BaseTuple.from_types([*kinds.values()])


_empty, _append = dicts.empty, jitable(lambda members, last: members + (last,))  # noqa: RUF005


def _extended(earlier: Any, add: Any, member: Any) -> Any:
    return jitable(lambda call: add(earlier(call), member(call)))


def _array_actor(space: Any, given: Any, first: int) -> Any:
    scalar, shape, size = space.dtype.type, space.shape, math.prod(space.shape)
    if not isinstance(space, spaces.Box):
        starts = np.broadcast_to(getattr(space, "start", 0), shape).astype(np.int64).ravel()
        element = jitable(lambda call, i: scalar(np.int64(given(call)[first + i]) + starts[i]))
    else:
        low, high = (each.ravel().astype(np.float64) for each in (space.low, space.high))
        near = unchanged if space.dtype.kind == "f" else np.rint
        element = jitable(
            lambda call, i: scalar(min(max(near(given(call)[first + i]), low[i]), high[i]))
        )

    def array(call: Any) -> Any:
        action = np.empty(shape, scalar)  # a new one, since the env may keep it
        for i in range(size):
            action.flat[i] = element(call, i)
        return action

    return jitable(array if shape else lambda call: element(call, 0))
