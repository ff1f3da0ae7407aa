"""Copies an env's values into bytes and back. Arrays that share memory still do afterwards."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pyacrl.envs.compiled.jit.kinds import arrays_in
from pyacrl.envs.compiled.jit.states import Array, Values

_ALIGNMENT = 8


def packed(values: Values) -> tuple[dict[str, Any], Array]:
    """Plain data that JSON can hold, and the memory of the arrays that it describes."""
    blocks: list[list[int]] = []
    for low, high in sorted(byte_bounds(a) for a in arrays_in([*values.values()]) if a.size):
        if blocks and low < blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], high)
        else:
            blocks.append([low, high])
    sizes = [high - low for low, high in blocks]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
    memory = np.zeros(starts[-1], np.uint8)
    for (low, _), start, size in zip(blocks, starts, sizes, strict=False):
        interface = {"data": (low, True), "shape": (size,), "typestr": "|u1", "version": 3}
        memory[start : start + size] = np.asarray(SimpleNamespace(__array_interface__=interface))

    def describe(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [*map(describe, value)]
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else value
        at, pairs = value.ctypes.data, zip(blocks, starts, strict=False)
        offsets = [
            start + at - low for (low, high), start in pairs if value.size and low <= at < high
        ]
        layout = {"shape": value.shape, "strides": value.strides, "offset": sum(offsets)}
        return {"dtype": value.dtype.str, **layout}

    return {name: describe(value) for name, value in values.items()}, memory


def unpacked(described: dict[str, Any], memory: Array) -> Values:
    """The arrays are views of `memory`. NumPy checks that they lie within it."""

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restore, value))
        if not isinstance(value, dict):
            return value
        dtype = np.dtype(value["dtype"])
        if dtype.kind not in "biuf":
            raise ValueError(f"an env's state cannot hold an array of {dtype}")
        return np.ndarray(value["shape"], dtype, memory, value["offset"], value["strides"])

    return {name: restore(value) for name, value in described.items()}


def detached(values: Values) -> Values:
    """With arrays of their own."""
    copies = unpacked(*packed({name: v for name, v in values.items() if arrays_in(v)}))
    return values | copies
