"""What an attribute can hold: a number, an array, a list, or a tuple of numbers and arrays."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit.toolkit import DType, dtype_of, is_array, is_number, numba, types

_LONGEST_TUPLE = 256


@dataclass(frozen=True)
class Number:
    dtype: DType
    is_python: bool = field(default=False, compare=False)  # how Python is given it back
    words = 1

    @property
    def type(self) -> Any:
        return numba.from_dtype(self.dtype)

    def __str__(self) -> str:
        return f"a number of {self.dtype}"


@dataclass(frozen=True)
class Grid:
    """An array. Its shape may change."""

    dtype: DType
    ndim: int
    is_dense: bool = True
    is_readonly: bool = False
    is_also_tuple: bool = False  # Python holds a tuple of numbers there at times

    @property
    def words(self) -> int:
        return 5 + 2 * self.ndim  # as Numba lays an array out

    @property
    def type(self) -> Any:
        layout = "C" if self.is_dense else "A"
        return types.Array(numba.from_dtype(self.dtype), self.ndim, layout, self.is_readonly)

    def __str__(self) -> str:
        return f"a {self.ndim}-d array of {self.dtype}"


@dataclass(frozen=True)
class Group:
    """A tuple."""

    members: tuple["Kind", ...]

    @property
    def words(self) -> int:
        return sum(each.words for each in self.members)

    @property
    def type(self) -> Any:
        return types.BaseTuple.from_types([each.type for each in self.members])

    def __str__(self) -> str:
        return f"a tuple of {len(self.members)}"


@dataclass(frozen=True)
class Listing:
    """A list of numbers, or of equally long tuples of them."""

    dtype: DType
    item_shape: tuple[int, ...] = ()
    is_open: bool = False  # it has only been seen empty
    words = 2  # as Numba lays a list out

    @property
    def type(self) -> Any:
        scalar = numba.from_dtype(self.dtype)
        return types.List(types.UniTuple(scalar, *self.item_shape) if self.item_shape else scalar)

    def __str__(self) -> str:
        tuples = "".join(f"tuples of {width} " for width in self.item_shape)
        return f"a list of {tuples}{self.dtype}"


Kind = Number | Grid | Group | Listing
EMPTY_LIST = Listing(np.dtype(np.float64), is_open=True)


def _is_supported(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def kind_of(value: Any, takes_lists: bool = False) -> Kind | None:
    """None for what compiled code cannot hold. A list that nothing changes is as a tuple."""
    if type(value) in (bool, int, float) or isinstance(value, enum.IntEnum):
        dtype = np.asarray(value).dtype
        return Number(dtype, True) if dtype.kind in "bif" else None
    if isinstance(value, np.generic) and _is_supported(value.dtype):
        return Number(value.dtype)
    if type(value) in (np.ndarray, np.memmap) and _is_supported(value.dtype):
        return Grid(value.dtype, value.ndim, value.flags.c_contiguous, not value.flags.writeable)
    if type(value) is tuple or (takes_lists and type(value) is list):
        if len(value) > _LONGEST_TUPLE:
            return None
        return _group([kind_of(each, takes_lists) for each in value])
    return _listing(map(kind_of, value)) if type(value) is list else None


def _listing(items: Iterable[Kind | None]) -> Listing | None:
    found: Any = EMPTY_LIST
    for item in set(items):
        members = item.members if isinstance(item, Group) else (item,)
        dtypes = [each.dtype for each in members if isinstance(each, Number)]
        if not dtypes or len(dtypes) < len(members):
            return None
        shape = (len(members),) if isinstance(item, Group) else ()
        found = found and join(found, Listing(np.result_type(*dtypes), shape))
    return found  # type: ignore[no-any-return]


def kind_of_type(given: Any) -> Kind | None:
    if is_number(given):
        return Number(dtype_of(types.unliteral(given)), True)
    if is_array(given):
        return Grid(dtype_of(given), given.ndim, given.layout == "C", not given.mutable)
    if isinstance(given, types.BaseTuple):
        return _group([kind_of_type(each) for each in given])
    return _listing([kind_of_type(given.dtype)]) if isinstance(given, types.List) else None


def join(a: Kind, b: Kind) -> Kind | None:
    """The kind that holds both, if there is one."""
    if isinstance(a, Number) and isinstance(b, Number):
        dtype = np.result_type(a.dtype, b.dtype)
        if dtype.kind == "f" and "f" not in (a.dtype.kind, b.dtype.kind):
            dtype = np.dtype(np.int64)  # for uint64, which would stop being an index
        return Number(dtype, a.is_python if a.dtype == dtype else b.is_python)
    if isinstance(a, Grid) and isinstance(b, Grid) and a.ndim == b.ndim:
        # A write to a widened array would round otherwise than one to the original.
        is_readonly = a.is_readonly or b.is_readonly or a.dtype != b.dtype
        dtype = np.result_type(a.dtype, b.dtype)
        is_also_tuple = a.is_also_tuple or b.is_also_tuple
        return Grid(dtype, a.ndim, a.is_dense and b.is_dense, is_readonly, is_also_tuple)
    if isinstance(a, Listing) and isinstance(b, Listing):
        if a.is_open or b.is_open:
            return b if a.is_open else a
        is_alike = a.item_shape == b.item_shape
        return Listing(np.result_type(a.dtype, b.dtype), a.item_shape) if is_alike else None
    if isinstance(a, Group) and isinstance(b, Grid):
        return join(b, a)
    if isinstance(a, Grid) and isinstance(b, Group) and b.members:
        dtypes = [each.dtype for each in b.members if isinstance(each, Number)]
        if len(dtypes) == len(b.members):
            return join(a, Grid(np.result_type(*dtypes), 1, True, True, True))
    if isinstance(a, Group) and isinstance(b, Group) and len(a.members) == len(b.members):
        members = [join(*pair) for pair in zip(a.members, b.members, strict=True)]
        return None if any(getattr(m, "is_also_tuple", 0) for m in members) else _group(members)
    return None


def readonly(kind: Kind) -> Kind:
    if isinstance(kind, Group):
        return Group(tuple(map(readonly, kind.members)))
    return replace(kind, is_readonly=True) if isinstance(kind, Grid) else kind


def arrays_in(value: Any) -> list[np.ndarray[Any, Any]]:
    if isinstance(value, tuple | list):
        return [array for each in value for array in arrays_in(each)]
    return [value] if isinstance(value, np.ndarray) else []


def _group(members: list[Kind | None]) -> Group | None:
    known = tuple(each for each in members if isinstance(each, Number | Grid | Group))
    return Group(known) if len(known) == len(members) else None
