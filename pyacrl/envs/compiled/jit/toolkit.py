"""The parts of Numba that the other modules build on."""

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from pyacrl import extras
from pyacrl.envs.compiled.jit.pipeline import Part

numba = extras.require("numba", "jit")
extending = extras.require("numba.extending", "jit")
cgutils = extras.require("numba.core.cgutils", "jit")
errors = extras.require("numba.core.errors", "jit")
numpy_support = extras.require("numba.np.numpy_support", "jit")
compiler_lock = extras.require("numba.core.compiler_lock", "jit").global_compiler_lock
ir = extras.require("llvmlite.ir", "jit")
llvm = extras.require("llvmlite.binding", "jit")
types = numba.types

Function = Callable[..., Any]
DType = np.dtype[Any]
intrinsic: Callable[[Function], Any] = extending.intrinsic
_OPTIONS = {"boundscheck": True, "pipeline_class": Part}
jitable: Callable[[Function], Any] = extending.register_jitable(**_OPTIONS)

REASON = re.compile("«(.*?)»", re.DOTALL)


def reject(reason: str) -> NoReturn:
    """While typing. The marks let `REASON` find it again in Numba's trace."""
    raise errors.TypingError(f"«{reason}»")


def generic(choose: Function) -> Any:
    """A function for compiled code. `choose` takes its arguments' types and gives its body."""

    def stub(*_: Any, **__: Any) -> None:
        raise TypeError(f"{choose.__name__} exists in compiled code only")

    stub.__name__ = stub.__qualname__ = choose.__name__
    extending.overload(stub, strict=False, jit_options=_OPTIONS)(choose)
    return stub


def is_array(given: Any) -> bool:
    return isinstance(given, types.Array)


def is_number(given: Any) -> bool:
    return isinstance(given, types.Integer | types.Float | types.Boolean)


def is_sequence(given: Any) -> bool:
    return isinstance(given, types.BaseTuple | types.List)


def is_absent(given: Any) -> bool:
    return given is None or isinstance(given, types.NoneType | types.Omitted)


def dtype_of(given: Any) -> DType:
    """Of a number or an array."""
    dtype: DType = numpy_support.as_dtype(given.dtype if is_array(given) else given)
    return dtype


def handed_on(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    """An argument as a result, which needs a reference of its own."""
    value = context.cast(builder, value, given, wanted)
    context.nrt.incref(builder, wanted, value)
    return value


@intrinsic
def unchanged(_: Any, value: Any) -> Any:
    return value(value), lambda context, builder, _, args: handed_on(
        context, builder, args[0], value, value
    )


@functools.cache
def caster(given: Any, dtype: DType) -> Any:
    """Turns a number or an array of the type `given` into one of `dtype`."""
    if dtype_of(given) == dtype:
        return unchanged
    scalar = dtype.type
    return jitable(lambda array: array.astype(scalar)) if is_array(given) else scalar
