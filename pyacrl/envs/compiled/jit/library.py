"""The functions and methods that compile, with our own where Numba's are missing or differ."""

import functools
import math
from typing import Any

import numpy as np

from pyacrl import extras
from pyacrl.envs.compiled.jit import lists
from pyacrl.envs.compiled.jit.toolkit import (
    Function,
    caster,
    dtype_of,
    generic,
    handed_on,
    intrinsic,
    is_absent,
    is_array,
    is_number,
    is_sequence,
    jitable,
    reject,
    types,
)


@generic
def new_array(values: Any, dtype: Any = None) -> Function:
    if is_array(values):
        if is_absent(dtype):
            return lambda values, dtype=None: values.copy()
        if values.layout == "F":  # which astype would keep
            return lambda values, dtype=None: values.copy().astype(dtype)
        return lambda values, dtype=None: values.astype(dtype)
    if isinstance(values, types.BaseTuple) and len(values) and all(map(is_array, values)):
        return lambda values, dtype=None: as_array(np.stack(values), dtype)
    if is_absent(dtype):
        return lambda values, dtype=None: np.array(values)
    return lambda values, dtype=None: np.array(values, dtype)


@generic
def as_array(values: Any, dtype: Any = None) -> Function:
    if is_array(values) and (is_absent(dtype) or getattr(dtype, "dtype", None) == values.dtype):
        return lambda values, dtype=None: values
    return lambda values, dtype=None: new_array(values, dtype)


@generic
def numeric(value: Any) -> Function:
    """A tuple or list as the array that NumPy would make of it."""
    return (lambda value: new_array(value)) if is_sequence(value) else lambda value: value


@intrinsic
def evened(context: Any, values: Any) -> Any:
    """A tuple such as (0, 0.5) with one type throughout, which a loop or an index needs."""
    wanted = values
    is_uneven = isinstance(values, types.Tuple) and len(values)
    if is_uneven and (common := context.unify_types(*values)) is not None:
        wanted = types.UniTuple(common, len(values))
    return wanted(values), lambda context, builder, _, args: handed_on(
        context, builder, args[0], values, wanted
    )


@generic
def _list(values: Any) -> Function:
    if is_array(values) and values.ndim != 1:
        reject("only an array of one dimension can become a list")
    return lambda values: [each for each in values]


@generic
def _reversed(values: Any) -> Function:
    if isinstance(values, types.RangeType):
        return lambda values: range(
            values.start + (len(values) - 1) * values.step, values.start - values.step, -values.step
        )
    return lambda values: values[::-1]


@jitable
def position(keys: Any, key: Any) -> int:
    for i in range(len(keys)):
        if keys[i] == key:
            return i
    raise KeyError("the dict has no such key")


@generic
def contains(group: Any, member: Any) -> Function:
    if isinstance(group, types.UnicodeType | types.StringLiteral):
        return lambda group, member: member in group

    def search(group: Any, member: Any) -> bool:
        is_found = False
        for each in group:
            is_found |= each == member
        return is_found

    if is_array(group):
        return lambda group, member: (group == numeric(member)).any()
    return (lambda group, member: False) if group == types.Tuple(()) else search


@generic
def within(value: Any, low: Any, high: Any) -> Function:
    """As a space's `contains`."""
    if not np.can_cast(dtype_of(value), dtype_of(low)) or is_array(value) != is_array(low):
        reject("whether the space contains this depends on its type: compare with the limits")
    if is_number(value):
        return lambda value, low, high: low <= value <= high
    return lambda value, low, high: (
        value.shape == low.shape and ((low <= value) & (value <= high)).all()
    )


@functools.cache
def to_tuple(lengths: frozenset[str]) -> Any:
    """Its length must be fixed: that which Python was seen to give, or else that of a place."""
    length = int(min(lengths, default=2))
    message = f"tuple() was compiled for {length} elements: write them out, as in (a[0], a[1])"
    fixed = extras.require("numba.np.unsafe.ndarray", "jit").to_fixed_tuple

    def of_array(values: Any) -> Any:
        if len(values) != length:
            raise ValueError(message)
        return fixed(values, length)

    def convert(values: Any) -> Function:
        if isinstance(values, types.BaseTuple):
            return lambda values: values
        return of_array if is_array(values) else lambda values: tupled(new_array(values))

    tupled = generic(convert)
    return tupled


@functools.cache
def bound(name: str) -> Any:
    """Passes on a variable's value, if it has one."""
    message = f"cannot access local variable {name!r} where it is not associated with a value"

    def require(has_value: bool, value: Any) -> Any:
        if not has_value:
            raise UnboundLocalError(message)
        return value

    return jitable(require)


@generic
def _clip(a: Any, a_min: Any, a_max: Any) -> Function:
    if any(map(is_sequence, (a, a_min, a_max))):
        return lambda a, a_min, a_max: _clip(numeric(a), numeric(a_min), numeric(a_max))
    if is_absent(a_min):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if is_absent(a_max):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    if dtype_of(a) == np.float32 and is_array(a) and is_number(a_min) and is_number(a_max):
        return lambda a, a_min, a_max: np.minimum(
            np.maximum(a, np.float32(a_min)), np.float32(a_max)
        )
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@generic
def _where(condition: Any, x: Any = None, y: Any = None) -> Function:
    if is_absent(x):
        return lambda condition, x=None, y=None: np.nonzero(condition)
    if all(map(is_number, (condition, x, y))):
        return lambda condition, x=None, y=None: x if condition else y
    return lambda condition, x=None, y=None: np.where(condition, x, y)


@generic
def _piece(value: Any) -> Function:
    return (lambda value: np.array((value,))) if is_number(value) else lambda value: numeric(value)


@generic
def pieces(values: Any) -> Function:
    """A tuple of arrays from one of arrays, tuples and numbers."""
    if not isinstance(values, types.BaseTuple):
        reject("write out the arrays to be joined, as in np.concatenate([a, b])")
    if len(values) == 1:
        return lambda values: (_piece(values[0]),)
    return lambda values: (_piece(values[0]),) + pieces(values[1:])  # noqa: RUF005


@jitable
def _concatenate(arrays: Any, axis: int = 0, dtype: Any = None) -> Any:
    return as_array(np.concatenate(pieces(arrays), axis), dtype)


@generic
def dot(a: Any, b: Any) -> Function:
    """Numba's own needs SciPy."""
    if not (is_array(a) and is_array(b) and {a.ndim, b.ndim} <= {1, 2}):
        reject("a product needs arrays of one or two dimensions")
    scalar = np.result_type(dtype_of(a), dtype_of(b)).type

    def of_vectors(a: Any, b: Any) -> Any:
        if len(a) != len(b):
            raise ValueError("the shapes of a product are not aligned")
        total = scalar(0)
        for i in range(len(a)):
            total = scalar(total + a[i] * b[i])
        return total

    def by_rows(a: Any, b: Any) -> Any:
        product = np.empty(a.shape[:1] + b.shape[1:], scalar)
        for i in range(len(a)):
            product[i] = dot(a[i], b)
        return product

    if a.ndim == 2:
        return by_rows
    return of_vectors if b.ndim == 1 else lambda a, b: dot(b.T, a)


@jitable
def _norm(x: Any, ord: Any = None) -> Any:
    values = numeric(x)
    if ord is not None:
        if values.ndim != 1 or not (ord == 1 or ord == 2 or ord == np.inf):
            raise ValueError("compiled code has the norms 1, 2 and inf, of a vector")
        if ord != 2:
            return np.float64(np.abs(values).sum() if ord == 1 else np.abs(values).max())
    flat = values.ravel()
    return np.float64(np.sqrt(dot(flat, flat)))


@jitable
def _argsort(a: Any, kind: Any = None) -> Any:
    order = np.argsort(a, kind="mergesort")
    if kind is None or (kind != "stable" and kind != "mergesort"):
        for i in range(1, len(order)):
            if a[order[i]] == a[order[i - 1]]:
                raise ValueError("NumPy leaves the order of equal values open: say kind='stable'")
    return order


@generic
def _average(a: Any, axis: Any = None, weights: Any = None) -> Function:
    if not is_absent(axis):
        reject("average takes no axis here: write it with sum")
    if is_absent(weights):
        return lambda a, axis=None, weights=None: np.mean(a)
    return lambda a, axis=None, weights=None: np.average(a, weights=numeric(weights))


@generic
def only(value: Any) -> Function:
    """A number, or the one in an array."""

    def of_array(value: Any) -> Any:
        if value.size != 1:
            raise TypeError("only an array of one element can be converted to a number")
        return value.flat[0]

    if not (is_array(value) or is_number(value)):
        reject(f"a number is needed here, not {value}")
    return of_array if is_array(value) else lambda value: value


@jitable
def to_float(value: Any) -> Any:
    return np.float64(only(value))  # Numba's float() leaves a float32 as it is


@jitable
def _to_int(value: Any) -> Any:
    number = only(value)
    if not abs(np.float64(number)) <= 2.0**63:
        raise ValueError("cannot convert NaN, infinity or so large a float to an integer")
    return np.int64(number)


@generic
def _item(value: Any) -> Function:
    convert = {"f": to_float, "b": bool}.get(dtype_of(value).kind, _to_int)
    return lambda value: convert(only(value))


@jitable
def _round(number: Any) -> Any:
    return _to_int(np.rint(to_float(number)))


@generic
def _abs(value: Any) -> Function:
    return (lambda value: np.abs(value)) if is_array(value) else lambda value: abs(value)


@intrinsic
def _as_readonly(_: Any, array: Any) -> Any:
    wanted = array.copy(readonly=True)
    return wanted(array), lambda context, builder, _, args: handed_on(
        context, builder, args[0], array, wanted
    )


@generic
def _reshape(array: Any, *shape: Any) -> Function:
    if array.layout == "C":
        return lambda array, *shape: array.reshape(*shape)
    # NumPy might give a view, so this copy must not be written to.
    return lambda array, *shape: _as_readonly(array.copy().reshape(*shape))


def _reduction(function: Function) -> Any:
    """With `axis` and `keepdims`. Numba lacks them, or for a sum, takes seconds over them."""

    def reduce(a: Any, axis: Any = None, dtype: Any = None, keepdims: Any = None) -> Function:
        def along(a: Any, axis: Any = None, dtype: Any = None, keepdims: Any = None) -> Any:
            if not -2 <= axis < 2:
                raise ValueError("the axis is out of bounds")
            rows = a if axis % 2 else a.T
            out: Any = np.empty(len(rows), scalar)
            for i in range(len(rows)):
                out[i] = function(rows[i])
            return out

        def kept(a: Any, axis: Any = None, dtype: Any = None, keepdims: Any = None) -> Any:
            if not keepdims:
                raise ValueError("compiled code takes keepdims=True alone: leave it out otherwise")
            return np.expand_dims(reduced(a, axis), axis)

        is_table = getattr(a, "ndim", 0) == 2 and not is_absent(axis) and is_absent(dtype)
        if is_table:
            scalar = function(np.ones(1, dtype_of(a))).dtype.type
            return along if is_absent(keepdims) else kept
        if all(map(is_absent, (axis, dtype, keepdims))):
            return lambda a, axis=None, dtype=None, keepdims=None: function(a)
        if function is not np.sum or not is_absent(keepdims):
            reject(f"{function.__name__} takes an axis only in two dimensions: write a loop")
        if is_absent(axis):
            return lambda a, axis=None, dtype=None, keepdims=None: np.sum(a, dtype=dtype)
        if is_absent(dtype):
            return lambda a, axis=None, dtype=None, keepdims=None: np.sum(a, axis)
        return lambda a, axis=None, dtype=None, keepdims=None: np.sum(a, axis, dtype)

    reduced = generic(reduce)
    return reduced


@generic
def _sum(values: Any) -> Function:
    if is_array(values) and dtype_of(values).itemsize < 8 and dtype_of(values).kind in "iu":
        reject(f"sum() of an array of {values.dtype} wraps round: use the array's .sum()")
    if is_array(values):
        return (
            (lambda values: values.sum()) if values.ndim == 1 else lambda values: _sums(values, 0)
        )
    return lambda values: sum(evened(values))


@generic
def _astype(value: Any, dtype: Any) -> Function:
    if is_array(value):
        return lambda value, dtype: value.astype(dtype)
    cast = caster(value, dtype_of(dtype.dtype))
    return lambda value, dtype: cast(value)


@jitable
def _any(values: Any) -> bool:
    count = 0
    for value in evened(values):
        count += bool(value)
    return count > 0


@jitable
def _all(values: Any) -> bool:
    count = 0
    for value in evened(values):
        count += not value
    return count == 0


def _of_one(function: Function) -> Any:
    def call(x: Any) -> Any:
        number = to_float(x)
        result = function(number)
        if not math.isfinite(result) and math.isfinite(number):
            raise ValueError("math domain or range error")
        return result

    return jitable(call)


def _of_two(function: Function) -> Any:
    return jitable(lambda x, y: function(to_float(x), to_float(y)))


def _to_whole(function: Function) -> Any:
    return jitable(lambda x: _to_int(function(to_float(x))))


@jitable
def _log(x: Any, base: Any = None) -> Any:
    return _natural_log(x) if base is None else _natural_log(x) / _natural_log(base)


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


_natural_log = _of_one(math.log)
_MATH = "sin cos tan asin acos atan sinh cosh tanh exp expm1 log2 log10 log1p sqrt fabs erf "
_MATH += "degrees radians isnan isinf isfinite"
_ON_ARRAYS = _named(
    np,
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh exp expm1 log log2 log10 log1p sqrt "
    "square abs fabs sign floor ceil rint trunc hypot deg2rad rad2deg degrees radians minimum "
    "maximum power mod fmod add subtract multiply divide logical_and logical_or logical_not "
    "logical_xor invert isnan isinf isfinite sum prod mean std var median min max amin amax argmin "
    "argmax any all cumsum cumprod diff count_nonzero nonzero flatnonzero argwhere array_equal "
    "allclose isclose sort searchsorted interp round copy ravel outer dot append ptp average "
    "argsort nan_to_num cross",
)
# How many of their first arguments are arrays, for which a tuple or a list will do.
ON_ARRAYS: dict[Any, int] = {each: getattr(each, "nin", 1) for each in _ON_ARRAYS}
ON_ARRAYS |= dict.fromkeys(_named(np, "array_equal allclose isclose outer dot append cross"), 2)
ON_ARRAYS[np.interp] = 3
_AS_THEY_ARE = _named(
    np,
    "zeros ones full empty zeros_like ones_like full_like empty_like arange linspace eye identity "
    "transpose expand_dims stack vstack column_stack roll flip fliplr flipud rot90 repeat "
    "diag trace unique bincount float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 bool_",
)
_REDUCING = "sum ptp mean std var min max amin amax any all prod median"
_REDUCTIONS = {each: _reduction(each) for each in _named(np, _REDUCING)}
_sums = _REDUCTIONS[np.sum]
FUNCTIONS: dict[Any, Any] = {
    **{each: each for each in (*ON_ARRAYS, *_AS_THEY_ARE)},
    **{each: each for each in (min, max, len, range, enumerate, zip, bool, divmod)},
    **{each: _of_one(each) for each in _named(math, _MATH)},
    **{each: _of_two(each) for each in _named(math, "atan2 hypot copysign pow")},
    math.floor: _to_whole(np.floor),
    math.ceil: _to_whole(np.ceil),
    math.trunc: _to_int,
    math.log: _log,
    float: to_float,
    int: _to_int,
    **_REDUCTIONS,
    abs: _abs,
    round: _round,
    np.reshape: _reshape,
    sum: _sum,
    any: _any,
    all: _all,
    np.array: new_array,
    np.asarray: as_array,
    np.clip: _clip,
    np.where: _where,
    np.concatenate: _concatenate,
    np.hstack: jitable(lambda arrays: np.hstack(pieces(arrays))),
    np.dot: dot,
    np.matmul: dot,
    np.linalg.norm: _norm,
    np.argsort: _argsort,
    np.average: _average,
    list: _list,
    sorted: jitable(lambda values, reverse=False: sorted(_list(values), reverse=reverse)),
    reversed: _reversed,
}

_METHODS = "argmin argmax cumsum nonzero copy ravel flatten transpose fill sort append pop "
_METHODS += "index count remove clear reverse"
METHODS: dict[str, Any] = {
    **dict.fromkeys(_METHODS.split()),  # Numba's own
    **{f.__name__: each for f, each in _REDUCTIONS.items() if hasattr(np.ndarray, f.__name__)},
    "reshape": _reshape,
    "astype": _astype,
    "item": _item,
    "clip": _clip,
    "dot": dot,
    "round": np.round,
    "argsort": _argsort,
    "tolist": _list,
    "insert": lists.insert,
}
WRITING_METHODS = ("fill", "sort", "shuffle")
CHANGING_LISTS = ("append", "pop", "insert", "remove", "clear", "reverse")
ATTRIBUTES = ("shape", "size", "ndim", "dtype", "T")
ON_LISTS = ("append", "index", "count", "shuffle")  # to which a list is not as a tuple
