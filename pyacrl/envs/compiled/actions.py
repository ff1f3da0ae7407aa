"""Actions as a program takes them: one row for each env, in which choices count from 0."""

import functools
import operator
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import FLOAT64, HOST, INT64, Array
from pyacrl.spaces import Layout, Part, Space, action_layout


def action_parts(space: Space) -> tuple[Part, ...]:
    """One that is no Dict or Tuple is its own only part."""
    layout = action_layout(space)
    return layout.parts or (Part((), space.shape or (), 0, layout.size, space),)


def action_bounds(space: Space) -> tuple[Array, Array]:
    """Of each column."""
    layout = action_layout(space)
    low, high = np.zeros((2, layout.size))
    counts = layout.components or [layout.choices]
    high[: len(counts)] = np.array(counts) - 1
    for part in action_parts(space):
        if isinstance(part.space, spaces.Box):
            low[part.begin : part.end] = part.space.low.ravel()
            high[part.begin : part.end] = part.space.high.ravel()
    return low, high


def joined(actions: Any, layout: Layout, count: int) -> Array:
    """From the Dict or the Tuple of batches that a vector env's `step` is given."""
    rows = np.empty((count, layout.size), layout.dtype)
    for part in layout.parts:
        name = "actions" + "".join(f"[{key!r}]" for key in part.path)
        try:
            given = functools.reduce(operator.getitem, part.path, actions)
        except (LookupError, TypeError):
            raise ValueError(f"{name} is missing") from None
        is_box, shape = isinstance(part.space, spaces.Box), (count, *part.shape)
        values = HOST.convert(given, FLOAT64 if is_box else INT64, shape, name).reshape(count, -1)
        if is_box and not np.isfinite(values).all():
            raise ValueError(f"{name} is not finite")
        if not is_box:
            values = values - np.ravel(getattr(part.space, "start", 0))
            if ((values < 0) | (values >= layout.components[part.begin : part.end])).any():
                raise ValueError(f"{name} is outside {part.space}")
        rows[:, part.begin : part.end] = values
    return rows
