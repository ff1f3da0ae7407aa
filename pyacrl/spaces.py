"""How Gymnasium spaces are stored and shown to a network."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import FLOAT32, HOST, INT64, Array, Place, Shape, library_of, torch_dtype

_MAX_WIDTH = 2**24 - 1  # indices up to here are exact in float32
_LOWEST = float(np.finfo(np.float32).min)
_INDEXED = (spaces.Discrete, spaces.MultiDiscrete)

Space = spaces.Space[Any]
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    """One array of an observation or an action, and its columns when that is flattened."""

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
            for key in self.path:
                observations = observations[key]
            return observations
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing") from None

    def write(self, flat: Array, observations: Any, place: Place) -> None:
        """Fills its columns of `flat`, which are zeros so far."""
        value, batch = self.find(observations), flat.shape[:-1]
        is_one_array = not batch and type(value) is type(flat) is np.ndarray
        if is_one_array and (value.shape, value.dtype) == self._as_stored:
            flat[self.begin : self.end] = value.ravel()
            return
        is_index = self.ranges and not (batch or self.shape) and isinstance(value, int | np.integer)
        if is_index and int(value) in self.ranges[0]:  # ten times quicker than the arrays below
            flat[self.begin + int(value) - self.ranges[0].start] = 1
            return
        shape = (*batch, *self.shape)
        if self.ranges:
            indices = HOST.convert(value, INT64, shape, self.name)
            hot = one_hot(indices.reshape(*batch, len(self.ranges)), *self.codes)
            if np.count_nonzero(hot) < indices.size:
                raise ValueError(f"{self.name} is outside {self.space}")
            columns = place.cast(hot, hot.dtype, self.name)
        else:
            columns = place.convert(value, self.space.dtype, shape, self.name)
        flat[..., self.begin : self.end] = columns.reshape(*batch, self.end - self.begin)

    @functools.cached_property
    def _as_stored(self) -> tuple[Shape, Any] | None:
        return None if self.ranges else (self.shape, self.space.dtype)

    @functools.cached_property
    def codes(self) -> Array:
        """For `one_hot`."""
        return np.array([(i, value) for i, each in enumerate(self.ranges) for value in each]).T


def one_hot(indices: Array, elements: Array, values: Array) -> Array:
    """Column k is true where element `elements[k]` of the last axis is `values[k]`."""
    return (indices if indices.shape[-1] == 1 else indices[..., elements]) == values


@dataclass(frozen=True)
class Layout:
    """One element of a space as it is stored."""

    shape: Shape
    dtype: np.dtype[Any]
    choices: int = 0  # of a Discrete, or of all the components of an action together
    start: int = 0
    components: tuple[int, ...] = ()  # the choices of each element of a MultiDiscrete action
    parts: tuple[Part, ...] = ()  # of what is stored flattened
    is_binary: bool = False  # the network sees only 0 and 1, or each component chooses between them
    spans: tuple[tuple[int, int], ...] = ()  # of each component's choices among them all

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def width(self) -> int:
        """Network inputs or outputs: one per choice or per element."""
        return self.choices + self.continuous

    @functools.cached_property
    def continuous(self) -> int:
        """Elements that are no choice. In a mixed action they come last, and all are float32."""
        is_mixed = self.choices and self.dtype == FLOAT32
        return self.size - len(self.components) if is_mixed or not self.choices else 0

    @functools.cached_property
    def firsts(self) -> Array:
        """Where each component's choices begin."""
        return np.array([begin for begin, _ in self.spans])

    @property
    def feature_shape(self) -> Shape:
        return (self.choices,) if self.choices else self.shape

    def stored(
        self, observations: Any, batch: Shape, place: Place = HOST, absent: Collection[str] = ()
    ) -> Array:
        """Observations as an env gives them, with leading axes `batch`, as one checked array.

        The columns of `absent` keys are zeros.
        """
        shape = (*batch, *self.shape)
        if not self.parts:
            array = place.convert(observations, self.dtype, shape, "observations")
            return array if array.shape == shape else array.reshape(shape)
        flat = place.zeros(shape, self.dtype)
        for part in self.parts:
            if not (absent and part.path[0] in absent):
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
        return _checked(Layout(space.shape, FLOAT32), "action")
    if isinstance(space, spaces.Discrete):
        return _checked(Layout((), INT64, int(space.n), int(space.start)), "action")
    leaves = [*_leaves(space, (), "action")]
    discrete = [leaf for _, leaf in leaves if not isinstance(leaf, spaces.Box)]
    counts = (np.broadcast_to(getattr(x, "nvec", _count(x)), x.shape).ravel() for x in discrete)
    sizes = tuple(size for each in counts for size in each.tolist())
    spans = tuple(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        is_binary = isinstance(space, spaces.MultiBinary)
        layout = Layout(leaves[0][1].shape, INT64, sum(sizes), 0, sizes, (), is_binary, spans)
        return _checked(layout, "action")
    parts, ends = [], {False: 0, True: len(sizes)}  # of the discrete columns, and of the others
    for path, leaf in leaves:
        begin = ends[is_box := isinstance(leaf, spaces.Box)]
        ends[is_box] += math.prod(leaf.shape)
        parts.append(Part(path, leaf.shape, begin, ends[is_box], leaf))
    dtype = FLOAT32 if ends[True] > len(sizes) else INT64
    return _checked(
        Layout((ends[True],), dtype, sum(sizes), 0, sizes, (*parts,), spans=spans), "action"
    )


def _count(leaf: Any) -> Any:
    return leaf.n if isinstance(leaf, spaces.Discrete) else 2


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
    """Gives the flat input of a network the structure of its Dict or Tuple space again.

    Args:
        space: The env's observation space.
        features: The batch that your module is called with.

    Returns:
        Dicts and tuples of batches, nested as in `space`. Indices stay one-hot encoded.
    """
    parts = {part.path: part for part in observation_parts(space)}
    flat = features.reshape(len(features), math.prod(features.shape[1:]))

    def columns_of(path: Path, leaf: Any) -> Array:
        part = parts.get(path)
        columns = flat[:, part.begin : part.end] if part else flat[:, :0]
        return columns if isinstance(leaf, _INDEXED) else columns.reshape(len(flat), *leaf.shape)

    return nest(space, itertools.starmap(columns_of, _leaves(space, ())))


def nest(space: Space, arrays: Iterator[Array]) -> Any:
    """One array for each leaf of the space, in its Dicts and Tuples."""
    if isinstance(space, spaces.Dict):
        return {key: nest(each, arrays) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(each, arrays) for each in space)
    return next(arrays)


class ActionDecoder:
    """From a batch of a policy's actions to the env's: within a Box, or counted from `start`.

    It takes NumPy arrays, or with a `device`, tensors there.
    """

    def __init__(self, space: Any, device: Any = None) -> None:
        self._space, parts = space, action_layout(space).parts
        is_flat_dict = isinstance(space, spaces.Dict) and all(len(x.path) == 1 for x in parts)
        self._keys = [*space] if is_flat_dict and len(parts) == len(space) else None
        self._parts = [(x.begin, x.end, _LeafDecoder(x.space, device)) for x in parts]
        self._whole = None if parts else _LeafDecoder(space, device)

    def __call__(self, actions: Array, finish: Callable[[Array], Any] | None = None) -> Any:
        """As a vector env takes them. `finish` is applied to each array."""
        if self._whole is not None:
            return finish(self._whole(actions)) if finish else self._whole(actions)
        return nest(self._space, map(finish or (lambda x: x), self.arrays(actions)))

    def arrays(self, actions: Array) -> list[Array]:
        """One for each leaf of the space."""
        if self._whole is not None:
            return [self._whole(actions)]
        return [decode(actions[:, begin:end]) for begin, end, decode in self._parts]

    def each(self, actions: Array) -> Any:
        """Element i is env i's."""
        if self._whole is not None:
            return self._whole(actions)
        rows = zip(*self.arrays(actions), strict=True)
        if self._keys:  # five times quicker than `nest`
            return [dict(zip(self._keys, own, strict=True)) for own in rows]
        return [nest(self._space, iter(own)) for own in rows]


class _LeafDecoder:
    def __init__(self, space: Any, device: Any) -> None:
        self._shape, self._dtype = space.shape, space.dtype
        self._is_box, self._rounds = isinstance(space, spaces.Box), space.dtype.kind != "f"
        wide = np.result_type(FLOAT32, space.dtype) if self._is_box else INT64
        limits = (space.low, space.high) if self._is_box else (getattr(space, "start", 0),)
        self._limits: list[Array] = [np.array(each, wide) for each in limits]
        self._library: Any = np
        if device is not None:
            import torch

            self._library, self._dtype = torch, torch_dtype(space.dtype)
            self._limits = [torch.as_tensor(each, device=device) for each in self._limits]

    def __call__(self, actions: Array) -> Array:
        actions, library = actions.reshape(actions.shape[0], *self._shape), self._library
        if self._is_box:
            nearest = actions.round() if self._rounds else actions
            actions = library.minimum(library.maximum(nearest, self._limits[0]), self._limits[1])
        else:
            whole = actions.astype(INT64, copy=False) if library is np else actions.long()
            actions = whole + self._limits[0]
        return actions.astype(self._dtype, copy=False) if library is np else actions.to(self._dtype)


def likeliest(outputs: Array, allowed: Array | None, layout: Layout) -> Array:
    """From a batch of logits and then means to greedy actions as stored, on NumPy or torch."""
    if not layout.choices:
        return outputs
    library, logits = library_of(outputs), outputs
    if layout.continuous:
        logits, means = outputs[:, : layout.choices], outputs[:, layout.choices :]
    if allowed is not None:  # an allowed action wins even with a logit of -inf
        finite = np.maximum(logits, _LOWEST) if library is np else logits.clip(min=_LOWEST)
        logits = library.where(allowed, finite, -math.inf)
    if not layout.components:
        return logits.argmax(-1)
    if (sizes := layout.components).count(sizes[0]) == len(sizes):
        chosen = logits.reshape(logits.shape[0], len(sizes), sizes[0]).argmax(-1)
    else:
        chosen = library.stack([logits[:, begin:end].argmax(-1) for begin, end in layout.spans], -1)
    if not layout.continuous:
        return chosen
    return library.concatenate(
        [chosen.astype(FLOAT32) if library is np else chosen.float(), means], 1
    )


def _leaves(space: Space, path: Path, role: str = "observation") -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key), role)
    elif isinstance(space, (spaces.Box, spaces.MultiBinary, *_INDEXED)):
        yield path, space
    else:
        where = "".join(f"[{key!r}]" for key in path)
        advice = ", or leave it out with gymnasium.wrappers.FilterObservation"
        advice *= bool(path) and role == "observation"
        raise TypeError(
            f"the {role} space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a "
            f"Dict or Tuple of them, not {type(space).__name__}. Turn {role}{where} into "
            f"numbers with a wrapper{advice}"
        )


def _checked(layout: Layout, role: str = "observation") -> Layout:
    if not 0 < layout.width <= _MAX_WIDTH or layout.dtype.itemsize > 8:
        raise ValueError(f"the {role} space must have 1 to {_MAX_WIDTH:,} values of up to 64 bits")
    return layout
