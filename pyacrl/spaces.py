"""How Gymnasium spaces are stored and shown to a network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import FLOAT32, INT64, Shape

_MAX_WIDTH = 2**24 - 1  # indices up to here are exact in float32


@dataclass(frozen=True)
class Layout:
    """One element of a space. A Discrete one has `choices` and `start`; a Box has a shape."""

    shape: Shape
    dtype: np.dtype[Any]
    choices: int = 0
    start: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Network inputs or outputs: one per choice or per element."""
        return self.choices or self.size

    @property
    def feature_shape(self) -> Shape:
        return (self.choices,) if self.choices else self.shape


def observation_layout(space: spaces.Space[Any]) -> Layout:
    return _layout(space, "observation")


def action_layout(space: spaces.Space[Any]) -> Layout:
    layout = _layout(space, "action")
    if layout.choices:
        return layout
    if layout.dtype.kind != "f":
        raise TypeError(f"a Box action space must have a float dtype, not {layout.dtype}")
    return Layout(layout.shape, FLOAT32)


def _layout(space: spaces.Space[Any], role: str) -> Layout:
    if isinstance(space, spaces.Discrete):
        layout = Layout((), INT64, int(space.n), int(space.start))
    elif isinstance(space, spaces.Box):
        layout = Layout(space.shape, np.dtype(space.dtype))
    else:
        raise TypeError(f"the {role} space must be a Box or a Discrete, not {space!r}")
    if not 0 < layout.width <= _MAX_WIDTH or layout.dtype.itemsize > 8:
        raise ValueError(f"the {role} space must have 1 to {_MAX_WIDTH:,} values of up to 64 bits")
    return layout
