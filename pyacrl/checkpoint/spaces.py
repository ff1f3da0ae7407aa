"""Gymnasium's spaces as data."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.checkpoint.container import Tree

Space = spaces.Space[Any]


def describe(space: Space) -> Tree:
    match space:
        case spaces.Box():
            return {"type": "Box", "low": space.low, "high": space.high}
        case spaces.Discrete():
            counts = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", **counts, "dtype": np.dtype(space.dtype).name}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Dict():  # as lists, since the order counts and a key may be a number
            keys = [*map(_plain_key, space)]
            if len(set(keys)) < len(keys):
                raise TypeError(f"two keys of {space} would be saved alike: rename one")
            return {"type": "Dict", "keys": keys, "spaces": [*map(describe, space.values())]}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"type": kind, "spaces": [*map(describe, space.spaces)]}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case spaces.Sequence():
            return {"type": "Sequence", "of": describe(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else describe(space.edge_space)
            return {"type": "Graph", "nodes": describe(space.node_space), "edges": edges}
    raise TypeError(f"a {type(space).__name__} is not one of Gymnasium's spaces")


def rebuild(data: Tree) -> Any:
    parts = [rebuild(each) for each in data.get("spaces", [])]
    match data["type"]:
        case "Box":
            low, high = np.asarray(data["low"]), np.asarray(data["high"])
            return spaces.Box(low, high, low.shape, low.dtype)
        case "Discrete":
            # Older versions of Gymnasium have no choice of dtype.
            narrow = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
            return spaces.Discrete(data["n"], start=data["start"], **narrow)
        case "MultiDiscrete":
            counts = np.asarray(data["nvec"])
            return spaces.MultiDiscrete(counts, counts.dtype, start=np.asarray(data["start"]))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":
            return spaces.Dict(list(zip(data["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case "OneOf":
            return spaces.OneOf(parts)
        case "Text":
            shortest, charset = data["min_length"], data["charset"]
            return spaces.Text(data["max_length"], min_length=shortest, charset=charset)
        case "Sequence":
            return spaces.Sequence(rebuild(data["of"]), stack=data["stack"])
        case "Graph":
            return spaces.Graph(rebuild(data["nodes"]), data["edges"] and rebuild(data["edges"]))
    raise ValueError(f"unknown space {data['type']!r}: upgrade pyacrl")


def outline(space: Space) -> Any:
    """What a network depends on. A Box's bounds and dtype count only if it may hold pixels."""
    if isinstance(space, spaces.Box) and space.dtype != np.uint8:
        return space.shape
    if isinstance(space, spaces.Dict):
        return [(_plain_key(key), outline(each)) for key, each in space.items()]
    return [*map(outline, space.spaces)] if isinstance(space, spaces.Tuple) else space


def _plain_key(key: object) -> Any:
    """As JSON holds it. An Enum, a tuple and the like go by their text."""
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, str | int | None) or (isinstance(key, float) and math.isfinite(key)):
        return key
    if " at 0x" in str(key):
        raise TypeError(f"the key {key!r} has no lasting name to be saved under: use a string")
    return str(key)
