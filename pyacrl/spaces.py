"""How Gymnasium spaces are stored and shown to a network."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import FLOAT32, HOST, INT64, Array, Host, Shape

_MAX_WIDTH = 2**24 - 1  # indices up to here are exact in float32
_INDEXED = (spaces.Discrete, spaces.MultiDiscrete)

Space = spaces.Space[Any]
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    """One array of an observation, and the columns that it takes when that is flattened."""

    path: Path  # the keys that lead to it
    shape: Shape
    begin: int
    end: int
    space: Any = field(compare=False)
    ranges: tuple[range, ...] = ()  # of each element, if they are one-hot encoded

    @functools.cached_property
    def name(self) -> str:
        return "observations" + "".join(f"[{key!r}]" for key in self.path)

    def find(self, observations: Any) -> Any:
        try:
            return functools.reduce(operator.getitem, self.path, observations)
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing") from None

    def write(self, flat: Array, observations: Any, place: Host) -> None:
        """Fills its columns of `flat`, which are zeros so far."""
        value, batch = self.find(observations), tuple(flat.shape[:-1])
        is_index = self.ranges and not (batch or self.shape) and isinstance(value, int | np.integer)
        if is_index and int(value) in self.ranges[0]:  # ten times quicker than the arrays below
            flat[self.begin + int(value) - self.ranges[0].start] = 1
            return
        shape = (*batch, *self.shape)
        if self.ranges:
            starts, sizes = self._limits
            indices = HOST.convert(value, INT64, shape, self.name)
            indices = indices.reshape(*batch, len(starts)) - starts
            if ((indices < 0) | (indices >= sizes)).any():
                raise ValueError(f"{self.name} is outside {self.space}")
            hot = np.zeros((*batch, self.end - self.begin), np.uint8)
            np.put_along_axis(hot, indices + (sizes.cumsum() - sizes), 1, axis=-1)
            columns = place.cast(hot, hot.dtype, self.name)
        else:
            columns = place.convert(value, self.space.dtype, shape, self.name)
        flat[..., self.begin : self.end] = columns.reshape(*batch, self.end - self.begin)

    @functools.cached_property
    def _limits(self) -> Array:
        return np.array([(each.start, len(each)) for each in self.ranges]).T


@dataclass(frozen=True)
class Layout:
    """One element of a space as it is stored."""

    shape: Shape
    dtype: np.dtype[Any]
    choices: int = 0  # of a Discrete, or of all the components of an action together
    start: int = 0
    components: tuple[int, ...] = ()  # the choices of each element of a MultiDiscrete action
    parts: tuple[Part, ...] = ()  # of an observation that is stored flattened
    is_binary: bool = False  # the network sees only 0 and 1, or each component chooses between them

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def width(self) -> int:
        """Network inputs or outputs: one per choice or per element."""
        return self.choices or self.size

    @property
    def feature_shape(self) -> Shape:
        return (self.choices,) if self.choices else self.shape

    def stored(self, observations: Any, batch: Shape, place: Host = HOST) -> Array:
        """Observations as an env gives them, with leading axes `batch`, as one checked array."""
        shape = (*batch, *self.shape)
        if not self.parts:
            array = place.convert(observations, self.dtype, shape, "observations")
            return array if array.shape == shape else array.reshape(shape)
        flat = place.zeros(shape, self.dtype)
        for part in self.parts:
            part.write(flat, observations, place)
        return flat


def observation_layout(space: Space) -> Layout:
    if isinstance(space, spaces.Discrete):
        return _checked(Layout((), INT64, int(space.n), int(space.start), is_binary=True))
    parts = observation_parts(space)
    dtypes = [np.dtype(np.uint8 if part.ranges else part.space.dtype) for part in parts]
    is_binary = not any(isinstance(part.space, spaces.Box) for part in parts)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _checked(Layout(space.shape, dtypes[0], is_binary=is_binary))
    # Networks read float32, so a mixture loses nothing by being stored as that.
    dtype = np.result_type(np.bool_, *dtypes)
    dtype = dtype if dtype.itemsize < 4 or len(set(dtypes)) == 1 else FLOAT32
    width = parts[-1].end if parts else 0
    return _checked(Layout((width,), dtype, parts=parts, is_binary=is_binary))


def action_layout(space: Space) -> Layout:
    if isinstance(space, spaces.Box):
        layout = Layout(space.shape, FLOAT32)
    elif isinstance(space, spaces.Discrete):
        layout = Layout((), INT64, int(space.n), int(space.start))
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        is_binary = isinstance(space, spaces.MultiBinary)
        sizes = tuple(np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel().tolist())
        layout = Layout(space.shape, INT64, sum(sizes), components=sizes, is_binary=is_binary)
    else:
        raise TypeError(
            f"the action space must be a Box, Discrete, MultiDiscrete or MultiBinary, not {space!r}"
        )
    return _checked(layout, "action")


def observation_parts(space: Space) -> tuple[Part, ...]:
    """The arrays of an observation, in the order of `gymnasium.spaces.flatten`."""
    parts: list[Part] = []
    for path, leaf in _leaves(space, ()):
        ranges: tuple[range, ...] = ()
        if isinstance(leaf, _INDEXED):
            sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
            pairs = zip(np.ravel(leaf.start).tolist(), np.ravel(sizes).tolist(), strict=True)
            ranges = tuple(range(start, start + size) for start, size in pairs)
        begin = parts[-1].end if parts else 0
        if width := sum(map(len, ranges)) or math.prod(leaf.shape):
            parts.append(Part(path, leaf.shape, begin, begin + width, leaf, ranges))
        elif not path:
            raise ValueError(f"the observation space {leaf!r} has no values")
    return tuple(parts)


def split_features(space: Space, features: Array) -> Any:
    """A batch of a network's inputs in the nesting of `space`. Indices stay one-hot encoded."""
    parts = {part.path: part for part in observation_parts(space)}
    flat = features.reshape(len(features), math.prod(features.shape[1:]))

    def build(inner: Any, path: Path) -> Any:
        if isinstance(inner, spaces.Dict):
            return {key: build(each, (*path, key)) for key, each in inner.items()}
        if isinstance(inner, spaces.Tuple):
            return tuple(build(each, (*path, i)) for i, each in enumerate(inner))
        part = parts.get(path)
        columns = flat[:, part.begin : part.end] if part else flat[:, :0]
        return columns if isinstance(inner, _INDEXED) else columns.reshape(len(flat), *inner.shape)

    return build(space, ())


def to_env_actions(actions: np.ndarray[Any, Any], space: Any) -> Array:
    """A batch of a policy's actions as the env takes them: within a Box, or from `start`."""
    actions = actions.reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        nearest = actions if space.dtype.kind == "f" else np.rint(actions)
        actions = np.minimum(np.maximum(nearest, space.low), space.high)
    else:
        actions = actions + np.asarray(getattr(space, "start", 0), np.int64)
    return actions.astype(space.dtype, copy=False)


def _leaves(space: Space, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key))
    elif isinstance(space, (spaces.Box, spaces.MultiBinary, *_INDEXED)):
        yield path, space
    else:
        raise TypeError(
            "the observation space must be a Box, Discrete, MultiDiscrete or MultiBinary, "
            f"or a Dict or Tuple of them, not {space!r}"
        )


def _checked(layout: Layout, role: str = "observation") -> Layout:
    if not 0 < layout.width <= _MAX_WIDTH or layout.dtype.itemsize > 8:
        raise ValueError(f"the {role} space must have 1 to {_MAX_WIDTH:,} values of up to 64 bits")
    return layout
