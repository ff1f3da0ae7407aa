"""Broadcasting loops. On an env's small arrays, Numba's own are slower to compile and to run."""

from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit import lists
from pyacrl.envs.compiled.jit.toolkit import (
    Function,
    cgutils,
    generic,
    intrinsic,
    is_array,
    is_number,
    jitable,
    reject,
    types,
)

_MISMATCH = "operands could not be broadcast together"


@intrinsic
def element(_: Any, values: Any, index: Any) -> Any:
    """Of a number or an array, as if it were broadcast to a shape in which `index` lies."""
    if not is_array(values):
        return values(values, index), lambda context, builder, _, args: args[0]

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array = context.make_array(values)(context, builder, args[0])
        sizes, strides, at = (
            cgutils.unpack_tuple(builder, each) for each in (array.shape, array.strides, args[1])
        )
        pointer = array.data
        for size, stride, i in zip(sizes[::-1], strides[::-1], at[::-1], strict=False):
            step = builder.select(builder.icmp_signed("==", size, size.type(1)), i.type(0), i)
            pointer = cgutils.pointer_add(builder, pointer, builder.mul(step, stride))
        return context.unpack_value(builder, values.dtype, pointer)

    return values.dtype(values, index), generate


@generic
def shape_of(values: Any) -> Function:
    return (lambda values: values.shape) if is_array(values) else lambda values: ()


@intrinsic
def common_shape(_: Any, a: Any, b: Any) -> Any:
    wanted = a if len(a) >= len(b) else b

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        shorter, longer = sorted((cgutils.unpack_tuple(builder, each) for each in args), key=len)
        for axis, size in enumerate(shorter, len(longer) - len(shorter)):
            other = longer[axis]
            stretches = builder.icmp_signed("==", other, other.type(1))
            longer[axis] = builder.select(stretches, size, other)
            differs = builder.icmp_signed("!=", size, longer[axis])
            is_fixed = builder.icmp_signed("!=", size, size.type(1))
            with cgutils.if_unlikely(builder, builder.and_(differs, is_fixed)):
                context.call_conv.return_user_exc(builder, ValueError, (_MISMATCH,))
        return context.make_tuple(builder, wanted, longer)

    return wanted(a, b), generate


def mapped(function: Any, scalar: type) -> Function:
    """The body that applies a function of two numbers to arrays, and gives one of `scalar`."""

    def apply(a: Any, b: Any) -> Any:
        out: Any = np.empty(common_shape(shape_of(a), shape_of(b)), scalar)
        for index in np.ndindex(out.shape):
            out[index] = function(element(a, index), element(b, index))
        return out

    return apply


def updating(function: Any) -> Function:
    """The body that sets each element of `a` to a function of it and of `b`'s, and gives `a`."""

    def update(a: Any, b: Any) -> Any:
        if common_shape(a.shape, shape_of(b)) != a.shape:
            raise ValueError(_MISMATCH)
        source = _apart(a, b)
        for index in np.ndindex(a.shape):
            a[index] = function(element(a, index), element(source, index))
        return a

    return update


@intrinsic
def _may_overlap(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bounds = []
        for given, value in zip((a, b), args, strict=True):
            array = context.make_array(given)(context, builder, value)
            low = builder.ptrtoint(array.data, array.nitems.type)
            high = builder.add(low, array.itemsize)
            axes = (cgutils.unpack_tuple(builder, each) for each in (array.shape, array.strides))
            for size, stride in zip(*axes, strict=True):
                reach = builder.mul(builder.sub(size, size.type(1)), stride)
                is_back = builder.icmp_signed("<", reach, reach.type(0))
                low = builder.select(is_back, builder.add(low, reach), low)
                high = builder.select(is_back, high, builder.add(high, reach))
            bounds.append((low, high))
        (a_low, a_high), (b_low, b_high) = bounds
        return builder.and_(
            builder.icmp_signed("<", a_low, b_high), builder.icmp_signed("<", b_low, a_high)
        )

    return types.boolean(a, b), generate


@generic
def _apart(a: Any, b: Any) -> Function:
    """`b`, which writes to `a` will leave as it is."""
    if not is_array(b):
        return lambda a, b: b
    return lambda a, b: b.copy() if _may_overlap(a, b) else b


_overwrite = jitable(updating(jitable(lambda old, new: new)))


def _is_mask(array: Any, index: Any) -> bool:
    return is_array(array) and is_array(index) and index.dtype == types.boolean


@jitable
def _require_fit(array: Any, mask: Any) -> None:
    for axis in range(mask.ndim):
        if mask.shape[axis] != array.shape[axis]:
            raise IndexError("the mask does not have the shape of the array")


@generic
def fetch(array: Any, index: Any) -> Function:
    """`array[index]`. Numba checks no mask's length, and takes masks of one dimension alone."""

    def by_rows(array: Any, index: Any) -> Any:
        _require_fit(array, index)
        return array[index]

    def by_elements(array: Any, index: Any) -> Any:
        _require_fit(array, index)
        return array.ravel()[index.ravel()]

    if not _is_mask(array, index):
        return lambda array, index: array[index]
    if index.ndim not in (1, array.ndim):
        reject("a mask must have one dimension, or as many as the array")
    return by_rows if index.ndim == 1 else by_elements


@generic
def store(array: Any, index: Any, value: Any) -> Function:
    """`array[index] = value`."""

    def through_view(array: Any, index: Any, value: Any) -> None:
        _overwrite(array[index], value)

    def directly(array: Any, index: Any, value: Any) -> None:
        array[index] = value

    def by_arrays(array: Any, index: Any, value: Any) -> None:
        array[index] = _apart(array, value)

    def filled(array: Any, index: Any, value: Any) -> None:
        _require_fit(array, index)
        flags = _apart(array, index)
        for each in np.ndindex(array.shape):
            if flags[each]:
                array[each] = value

    def by_mask(array: Any, index: Any, value: Any) -> None:
        _require_fit(array, index)
        array[index] = _apart(array, value)

    lists.require_room(array, value)
    if _is_mask(array, index):
        if index.ndim == array.ndim and is_number(value):
            return filled
        if index.ndim > 1:
            reject("through a mask of several dimensions, only a number can be set: use np.where")
        return by_mask
    parts = index if isinstance(index, types.BaseTuple) else (index,)
    if not (is_array(array) and is_array(value)):
        return directly
    left = array.ndim - sum(isinstance(each, types.Integer) for each in parts)
    return (
        through_view if left >= max(value.ndim, 1) and not any(map(is_array, parts)) else by_arrays
    )
