"""From the rows that a program writes to what Gymnasium's users expect."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import Array
from pyacrl.spaces import Part, Path, Space, observation_layout

Reader = Callable[[Array], Any]


def observation_reader(space: Space) -> Reader:
    """Copies a batch of stored observations out, in the space's own nesting and dtypes."""
    parts = {part.path: part for part in observation_layout(space).parts}
    if not parts:
        return lambda rows: rows.astype(space.dtype)

    def reader(inner: Any, path: Path) -> Reader:
        if isinstance(inner, spaces.Dict):
            named = [(key, reader(each, (*path, key))) for key, each in inner.items()]
            return lambda rows: {key: read(rows) for key, read in named}
        if isinstance(inner, spaces.Tuple):
            listed = [reader(each, (*path, i)) for i, each in enumerate(inner)]
            return lambda rows: tuple(read(rows) for read in listed)
        if path not in parts:
            return lambda rows: np.zeros((len(rows), *inner.shape), inner.dtype)
        return _part_reader(parts[path])

    return reader(space, ())


def read_infos(
    paths: Sequence[Sequence[str]],
    dtypes: Sequence[np.dtype[Any]],
    rows: Array,
    reporting: Array | None,
) -> dict[str, Any]:
    """A key is left out if none of the `reporting` envs has it."""
    info: dict[str, Any] = {}
    for (*outer, name), dtype, column in zip(paths, dtypes, rows.T, strict=True):
        has = column == column if reporting is None else (column == column) & reporting
        if found := np.count_nonzero(has):
            values = column if found == len(has) else np.where(has, column, 0)
            inner = info
            for key in outer:
                inner[f"_{key}"] = inner.get(f"_{key}", False) | has
                inner = inner.setdefault(key, {})
            inner[name], inner[f"_{name}"] = values.astype(dtype), has
    return info


def _part_reader(part: Part) -> Reader:
    columns, shape, dtype = slice(part.begin, part.end), (-1, *part.shape), part.space.dtype
    if not part.ranges:
        return lambda rows: rows[:, columns].astype(dtype).reshape(shape)
    return functools.partial(_indices, part, np.cumsum([0, *map(len, part.ranges)]) + part.begin)


def _indices(part: Part, edges: Array, rows: Array) -> Array:
    found = np.empty((len(rows), len(part.ranges)), part.space.dtype)
    for k, values in enumerate(part.ranges):
        found[:, k] = rows[:, edges[k] : edges[k + 1]].argmax(1) + values.start
    return found.reshape(-1, *part.shape)
