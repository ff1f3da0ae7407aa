"""Attributes that are lists. Each is one of Numba's own, which Python reads and makes by hand."""

import ctypes
import functools
from typing import Any

import numpy as np

from pyacrl import extras
from pyacrl.envs.compiled.jit.kinds import Listing, join, kind_of_type
from pyacrl.envs.compiled.jit.toolkit import Function, generic, jitable, reject, types

_HELPERS = extras.require("numba.core.runtime._nrt_python", "jit").c_helpers
_allocate = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t)(_HELPERS["MemInfo_new_varsize"])
_PAYLOAD = 3  # the word of a list's owner that points at its length, its room, a flag and its items


def _payload(owner: int, kind: Listing, count: int = -1) -> tuple[Any, Any]:
    """The two sizes, and the items."""
    address = ctypes.c_int64.from_address(owner + 8 * _PAYLOAD).value
    sizes = (ctypes.c_int64 * 2).from_address(address)
    shape = (sizes[0] if count < 0 else count, *kind.item_shape)
    room = ctypes.c_char * (int(np.prod(shape)) * kind.dtype.itemsize)
    items = room.from_address(address + 16 + kind.dtype.itemsize)
    return sizes, np.frombuffer(memoryview(items), kind.dtype).reshape(shape)


def read(owner: int, kind: Listing) -> list[Any]:
    items: list[Any] = _payload(owner, kind)[1].tolist()
    return [*map(tuple, items)] if kind.item_shape else items


def make(values: list[Any], kind: Listing) -> int:
    """Gives the owner of a new list, with one reference."""
    items = np.array(values, kind.dtype).reshape(len(values), *kind.item_shape)
    if not (owner := int(_allocate(24 + items.nbytes))):
        raise MemoryError
    sizes, room = _payload(owner, kind, len(values))
    sizes[:], room[...] = (len(values), len(values)), items
    return owner


@functools.cache
def converter(kind: Listing) -> Function:
    """Copies a list or a tuple into a new list of that kind."""
    scalar, width = kind.dtype.type, sum(kind.item_shape)
    zero = (scalar(0),) * width if width else scalar(0)

    def convert(values: Any) -> Any:
        made = [zero] * len(values)
        for i in range(len(values)):
            made[i] = values[i]
        return made

    return convert


@functools.cache
def empty(kind: Listing) -> Any:
    convert, width = jitable(converter(kind)), sum(kind.item_shape)
    model = ((0,) * width if width else 0,)
    return jitable(lambda: convert(model)[:0])


def require_room(values: Any, item: Any) -> None:
    """While typing. Numba would cut a float short to put it among integers."""
    if isinstance(values, types.List) and (kind := kind_of_type(values)) is not None:
        given = kind_of_type(item if isinstance(item, types.List) else types.List(item))
        if given is None or join(kind, given) != kind:
            reject(f"{item} does not fit in {kind}: start it with that type, as in [0.0]")


@generic
def append(values: Any, item: Any) -> Function:
    """To a list whose type is settled."""
    require_room(values, item)
    return lambda values, item: values.append(item)


@generic
def insert(values: Any, index: Any, item: Any) -> Function:
    require_room(values, item)
    return lambda values, index, item: values.insert(index, item)
