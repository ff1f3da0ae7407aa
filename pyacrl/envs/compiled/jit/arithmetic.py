"""Operators with the dtypes that Python and NumPy 2 give them.

Numba knows no difference between a Python float and a float64, though only the second widens a
float32, and it computes every small integer in 64 bits. So each operator is told the types of
result that it was `seen` to give in Python. Where those leave an integer's width open, a result
that depends on the width is an error.
"""

import functools
import operator
from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit.elementwise import mapped, updating
from pyacrl.envs.compiled.jit.library import as_array
from pyacrl.envs.compiled.jit.toolkit import (
    DType,
    Function,
    caster,
    cgutils,
    dtype_of,
    generic,
    intrinsic,
    is_array,
    is_number,
    is_sequence,
    jitable,
    reject,
    types,
    unchanged,
)

Seen = frozenset[str]  # names of dtypes, and PYTHON's

ARITHMETIC: dict[str, tuple[Function, Function]] = {
    "Add": (operator.add, np.add),
    "Sub": (operator.sub, np.subtract),
    "Mult": (operator.mul, np.multiply),
    "Div": (operator.truediv, np.true_divide),
    "FloorDiv": (operator.floordiv, np.floor_divide),
    "Mod": (operator.mod, np.remainder),
    "Pow": (operator.pow, np.power),
    "LShift": (operator.lshift, np.left_shift),
    "RShift": (operator.rshift, np.right_shift),
    "BitAnd": (operator.and_, np.bitwise_and),
    "BitOr": (operator.or_, np.bitwise_or),
    "BitXor": (operator.xor, np.bitwise_xor),
}
COMPARISONS: dict[str, Function] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}
_PYTHON: dict[type, str] = {bool: "Python bool", int: "Python int", float: "Python float"}
_BOOL, _INT, _SINGLE, _DOUBLE = map(np.dtype, (np.bool_, np.int64, np.float32, np.float64))
_TOO_LARGE = "the integer does not fit in 64 bits, as it must in compiled code"


def label(value: Any) -> str | None:
    """What `Seen` holds for a result."""
    if isinstance(value, np.generic | np.ndarray):
        return str(_name(value.dtype)) if value.dtype.kind in "biuf" else None
    return _PYTHON.get(type(value))


def common_label(a: Any, b: Any) -> str | None:
    """The same for the dtype in which two values are compared."""
    return _name(np.result_type(a, b)) if label(a) and label(b) else None


@functools.cache
def _name(dtype: DType) -> str:
    return dtype.name  # which NumPy works out anew each time


def _dtypes(seen: Seen) -> list[DType]:
    return [np.dtype(name) for name in sorted(seen) if name not in _PYTHON.values()]


def _weakly(*operands: Any) -> DType:
    """The common dtype if every 64-bit number is Python's."""
    is_weak = [is_number(each) and dtype_of(each) in (_INT, _DOUBLE) for each in operands]
    pairs = zip(map(dtype_of, operands), is_weak, strict=True)
    return np.result_type(*(dtype.type().item() if weak else dtype for dtype, weak in pairs))


def _is_single(a: Any, b: Any, seen: Seen) -> bool:
    arrays = [dtype_of(each) for each in (a, b) if is_array(each)]
    if len(arrays) == 2 or _DOUBLE in arrays:
        return np.result_type(*arrays) == _SINGLE
    return "float32" in seen and "float64" not in seen if seen else _weakly(a, b) == _SINGLE


def _plan(name: str, a: Any, b: Any, seen: Seen) -> tuple[DType, DType | None]:
    """The dtype to compute in, and a narrower one that Python may be using instead."""
    kinds, dtypes = dtype_of(a).kind + dtype_of(b).kind, _dtypes(seen)
    if _is_single(a, b, seen):
        return _SINGLE, None
    if "f" in kinds or name == "Div" or (name == "Pow" and seen & {"Python float", "float64"}):
        return _DOUBLE, None
    if kinds == "bb" and (name.startswith("Bit") or is_array(a) or is_array(b)):
        return _BOOL, None
    if is_array(a) and is_array(b):
        return np.result_type(dtype_of(a), dtype_of(b)), None
    if len(seen) == len(dtypes) == 1 and dtypes[0].kind != "f":
        return dtypes[0], None
    narrow = [each for each in (dtypes if seen else [_weakly(a, b)]) if each.kind != "f"]
    narrow = [each for each in narrow if each != _INT and (each != _BOOL or name == "Add")]
    return _INT, min(narrow, key=lambda each: each.itemsize, default=None)


def _overflowing(instruction: str) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = getattr(builder, instruction)(*args)
        with cgutils.if_unlikely(builder, builder.extract_value(result, 1)):
            context.call_conv.return_user_exc(builder, OverflowError, (_TOO_LARGE,))
        return builder.extract_value(result, 0)

    return intrinsic(lambda _, a, b: (types.int64(types.int64, types.int64), generate))


_multiply = _overflowing("smul_with_overflow")


@jitable
def _power(base: int, exponent: int) -> Any:
    if exponent < 0:
        raise ValueError("an integer to a negative power: make the base a float, as in 2.0 ** n")
    if abs(float(base)) ** exponent >= 2.0**63:
        raise OverflowError(_TOO_LARGE)
    return base**exponent


@jitable
def _shift_left(value: int, bits: int) -> Any:
    return _multiply(value, _power(2, bits))


@jitable
def _shift_right(value: int, bits: int) -> Any:
    if bits < 0:
        raise ValueError("negative shift count")
    return value >> min(bits, 63)


_PYTHON_INTEGERS = {
    "Add": _overflowing("sadd_with_overflow"),
    "Sub": _overflowing("ssub_with_overflow"),
    "Mult": _multiply,
    "Pow": _power,
    "LShift": _shift_left,
    "RShift": _shift_right,
}


@functools.cache
def _fitter(dtype: DType) -> Any:
    scalar = dtype.type
    message = (
        f"the result does not fit in {dtype}, and whether Python would wrap it round is not known "
        "here: convert the operands first, with int() or astype()"
    )

    def fit(value: Any) -> Any:
        if np.int64(scalar(value)) != value or (value < 0 < scalar(value)):
            raise OverflowError(message)
        return value

    return jitable(fit)


@functools.cache
def _on_numbers(function: Function, dtype: DType, narrow: DType | None = None) -> Function:
    scalar, finish = dtype.type, unchanged if narrow is None else _fitter(narrow)
    return lambda a, b: finish(function(scalar(a), scalar(b)))


_compiled = functools.cache(jitable)


def _on_other_types(exact: Function, plain: Function, a: Any, b: Any) -> Function | None:
    """The body unless both are numbers or arrays."""
    if all(is_number(each) or is_array(each) for each in (a, b)):
        return None
    if (is_array(a) and is_sequence(b)) or (is_sequence(a) and is_array(b)):
        return lambda a, b: exact(as_array(a), as_array(b))
    if isinstance(a, types.Optional) or isinstance(b, types.Optional):
        reject("a value here may be None: use a number such as -1 for that")
    return lambda a, b: plain(a, b)


def _operation(name: str, a: Any, b: Any, seen: Seen) -> tuple[Function, DType]:
    """On one number of each, and the dtype of an array of the results."""
    plain, function = ARITHMETIC[name]
    dtype, narrow = _plan(name, a, b, seen)
    may_be_python = not (is_array(a) or is_array(b)) and (
        not seen or len(_dtypes(seen)) < len(seen)
    )
    if dtype == _INT and (may_be_python or name == "Pow"):
        function = _PYTHON_INTEGERS.get(name, plain)
    elif may_be_python:
        function = plain
    return _on_numbers(function, dtype, narrow), dtype if narrow is None else narrow


@functools.cache
def binary(name: str, seen: Seen) -> Any:
    def operate(a: Any, b: Any) -> Function:
        if other := _on_other_types(exact, ARITHMETIC[name][0], a, b):
            return other
        function, dtype = _operation(name, a, b, seen)
        return mapped(_compiled(function), dtype.type) if is_array(a) or is_array(b) else function

    exact = generic(operate)
    return exact


@functools.cache
def in_place(name: str, seen: Seen) -> Any:
    """`a = in_place(a, b)` is `a += b`, and so on."""

    def update(a: Any, b: Any) -> Function:
        if isinstance(a, types.List):
            reject("a list cannot be updated with an operator: use append")
        if not is_array(writable_type(a)):
            operate = binary(name, seen)
            return lambda a, b: operate(a, b)
        if is_sequence(b):
            return lambda a, b: exact(a, as_array(b))
        # What was seen is the array's dtype, and an array that is added may be wider than that.
        function, dtype = _operation(name, a, b, frozenset() if is_array(b) else seen)
        if dtype.kind == "f" and dtype_of(a).kind != "f":
            reject(f"floats cannot be put into an array of {a.dtype} in place: make it of floats")
        return updating(_compiled(function))

    exact = generic(update)
    return exact


def writable_type(given: Any) -> Any:
    if is_array(given) and not given.mutable:
        reject(
            "this writes to an array that is global, or a table shared between the envs, or whose "
            "dtype changes. Give the env its own in reset, with .copy(), and keep it of one dtype"
        )
    return given


@intrinsic
def writable(_: Any, value: Any) -> Any:
    """Passes on what is about to be written to. Numba's own check misses some ways of writing."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        context.nrt.incref(builder, value, args[0])
        return args[0]

    return writable_type(value)(value), generate


@functools.cache
def comparison(name: str, seen: Seen) -> Any:
    plain = COMPARISONS[name]

    def compare(a: Any, b: Any) -> Function:
        if other := _on_other_types(exact, plain, a, b):
            return other
        dtype = np.result_type(dtype_of(a), dtype_of(b))
        function = _on_numbers(plain, _SINGLE if _is_single(a, b, seen) else dtype)
        return mapped(_compiled(function), np.bool_) if is_array(a) or is_array(b) else function

    exact = generic(compare)
    return exact


@functools.cache
def result(seen: Seen) -> Any:
    """Gives what a NumPy function returns the dtype that it has in Python."""
    dtypes = _dtypes(seen)
    if not len(seen) == len(dtypes) == 1:
        return unchanged

    def conform(value: Any) -> Function:
        is_numeric = is_number(value) or is_array(value)
        is_alike = is_numeric and (dtype_of(value).kind == "f") == (dtypes[0].kind == "f")
        cast = caster(value, dtypes[0]) if is_alike and dtypes[0] != _BOOL else unchanged
        return lambda value: cast(value)

    return generic(conform)


@functools.cache
def negative(seen: Seen) -> Any:
    multiply = binary("Mult", seen)

    def negate(value: Any) -> Function:
        is_real = (is_number(value) or is_array(value)) and dtype_of(value).kind == "f"
        return (lambda value: -value) if is_real else lambda value: multiply(value, -1)

    return generic(negate)


@functools.cache
def invert(seen: Seen) -> Any:
    def flip(value: Any) -> Function:
        if isinstance(value, types.Boolean) and seen != {"bool"}:
            reject("~ turns a Python bool into -1 or -2: use `not`")
        return lambda value: np.invert(value)

    return generic(flip)


@intrinsic
def _fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda context, builder, _, args: builder.fma(*args)


@jitable
def _round_as_python(number: float, digits: int) -> Any:
    """By the exact value. NumPy rounds the product with a power of ten, which may be a tie."""
    if not 0 <= digits <= 22:
        raise ValueError("compiled code rounds to between 0 and 22 digits")
    scale = 10.0**digits
    scaled = number * scale
    if not abs(scaled) < 2.0**52:
        return number
    error = _fused_multiply_add(number, scale, -scaled)
    is_false_tie = error != 0 and scaled - np.floor(scaled) == 0.5
    return (scaled + np.sign(error) / 2 if is_false_tie else np.rint(scaled)) / scale


@functools.cache
def rounding(seen: Seen) -> Any:
    """round(number, digits)."""
    dtypes = _dtypes(seen)

    def either(number: Any, digits: Any) -> Any:
        rounded = _round_as_python(np.float64(number), digits)
        if abs(rounded - np.round(np.float64(number), digits)) > 0:
            raise ValueError(
                "Python and NumPy round this tie differently: say float(x) or np.round"
            )
        return rounded

    def choose(number: Any, digits: Any) -> Function:
        if not isinstance(number, types.Float):
            reject("round(x, digits) compiles for floats: use float(x)")
        if seen and not dtypes:
            return lambda number, digits: _round_as_python(np.float64(number), digits)
        if len(seen) == len(dtypes) == 1:
            scalar = dtypes[0].type
            return lambda number, digits: scalar(np.round(scalar(number), digits))
        return either

    return generic(choose)
