"""The states of a batch of compiled envs, as Python reads and writes them."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from pyacrl import extras
from pyacrl.envs.compiled.jit import fields, kinds, lists
from pyacrl.envs.compiled.jit.fields import Field
from pyacrl.envs.compiled.jit.kinds import Grid, Group, Kind, Listing, Number

Array = np.ndarray[Any, Any]
Values = dict[str, Any]  # by attribute. One that is not set yet is left out.

_HELPERS = extras.require("numba.core.runtime._nrt_python", "jit").c_helpers
_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_HELPERS["MemInfo_release"])
_LINE_WORDS = 8  # no two envs share a cache line
_OWNER, _DATA, _SHAPE = 0, 4, 5  # among the words of one of Numba's arrays


def fits(kind: Kind, value: Any) -> bool:
    """Whether it can be held without loss. A Python number has no width of its own."""
    if isinstance(kind, Group):
        is_whole = isinstance(value, tuple | list) and len(value) == len(kind.members)
        return is_whole and all(map(fits, kind.members, value))
    if isinstance(kind, Listing):  # JSON makes a list of any tuple, and a snapshot the reverse
        is_listed = isinstance(value, list | tuple)
        item: Kind = Number(kind.dtype)
        item = Group((item,) * kind.item_shape[0]) if kind.item_shape else item
        return is_listed and all(fits(item, each) for each in value)
    if isinstance(kind, Grid) and kind.is_also_tuple and isinstance(value, tuple):
        value = np.array(value)
    found = kinds.kind_of(value)
    if isinstance(kind, Grid):
        is_alike = isinstance(found, Grid) and found.ndim == kind.ndim
        return is_alike and np.can_cast(value.dtype, kind.dtype)
    if not isinstance(found, Number):
        return False
    with np.errstate(all="ignore"):
        held = np.asarray(value).astype(kind.dtype).item()
    return bool(held == value or (held != held and value != value))


class States:
    """Arrays that Python puts in have no owner in Numba's eyes, so no thread counts references."""

    def __init__(self, layout: tuple[Field, ...], count: int) -> None:
        self.fields = layout
        used = fields.HEADER + sum(1 + each.kind.words for each in layout)
        width = -(-used // _LINE_WORDS) * _LINE_WORDS
        memory = np.zeros(count * width + _LINE_WORDS, np.int64)
        start = -memory.ctypes.data // 8 % _LINE_WORDS
        self.words = memory[start : start + count * width].reshape(count, width)
        self.addresses = (self.words.ctypes.data + 8 * width * np.arange(count)).astype(np.uint64)
        self.streams = [np.random.PCG64(0) for _ in range(count)]
        self.words[:, fields.STREAM] = [each.ctypes.bit_generator.value for each in self.streams]
        self._held: list[list[Array]] = [[] for _ in range(count)]

    def read(self, index: int) -> Values:
        """Its arrays are the env's own memory, good until it next runs or is written."""
        row, values = self.words[index], Values()
        for field in self.fields:
            if (flag := row[field.offset]) != fields.MISSING:
                is_none = flag == fields.NONE
                values[field.name] = None if is_none else _read(row[field.offset + 1 :], field.kind)
        return values

    def write(self, index: int, values: Values) -> None:
        """Arrays are taken as they are, and must not be Numba's: see `detached`."""
        row, held = self.words[index], list[Array]()
        for field in self.fields:
            value, words = values.get(field.name), row[field.offset + 1 :]
            _clear(words, field.kind)
            row[field.offset] = fields.NONE if field.name in values else fields.MISSING
            if value is not None:
                _write(words, field.kind, value, held)
                row[field.offset] = fields.PRESENT
        self._held[index] = held

    def close(self) -> None:
        for index in range(len(self.words)):
            self.write(index, {})


def _read(words: Array, kind: Kind) -> Any:
    if isinstance(kind, Group):
        return tuple(_read(*member) for member in _members(words, kind))
    if isinstance(kind, Listing):
        return lists.read(int(words[_OWNER]), kind)
    if not isinstance(kind, Grid):
        number = words.view(kind.dtype)[0]
        return number.item() if kind.is_python else number
    sizes = words[_SHAPE : kind.words].tolist()
    interface = {
        "data": (int(words[_DATA]), kind.is_readonly),
        "shape": tuple(sizes[: kind.ndim]),
        "strides": tuple(sizes[kind.ndim :]),
        "typestr": kind.dtype.str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _write(words: Array, kind: Kind, value: Any, held: list[Array]) -> None:
    if isinstance(kind, Group):
        for member, each in zip(_members(words, kind), value, strict=True):
            _write(*member, each, held)
    elif isinstance(kind, Grid):
        array = np.require(value, kind.dtype, ["A", "C"] if kind.is_dense else ["A"])
        head = 0, 0, array.size, array.itemsize, array.ctypes.data
        words[: kind.words] = *head, *array.shape, *array.strides
        held.append(array)
    elif isinstance(kind, Listing):
        words[_OWNER] = lists.make(value, kind)
    else:
        words.view(kind.dtype)[0] = value


def _clear(words: Array, kind: Kind) -> None:
    if isinstance(kind, Group):
        for member in _members(words, kind):
            _clear(*member)
    elif isinstance(kind, Grid | Listing) and words[_OWNER]:
        _release(int(words[_OWNER]))
    words[: kind.words] = 0


def _members(words: Array, kind: Group) -> list[tuple[Array, Kind]]:
    starts = np.cumsum([0, *(each.words for each in kind.members)])
    return [(words[start:], each) for start, each in zip(starts, kind.members, strict=False)]
