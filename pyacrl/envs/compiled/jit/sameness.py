"""Compares and fingerprints values of any type."""

import contextlib
import hashlib
import inspect
from typing import Any

import numpy as np

_BY_IDENTITY = vars(object)["__eq__"]


def is_same(a: Any, b: Any, depth: int = 8) -> bool:
    """By value, all the way down."""
    if a is b:
        return True
    if type(a) is not type(b) or not depth:
        return False
    if isinstance(a, np.ndarray | np.generic):
        is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
        return is_alike and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, dict):
        a, b = [*a.items()], [*b.items()]
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(
            is_same(*pair, depth - 1) for pair in zip(a, b, strict=True)
        )
    if hasattr(a, "__func__"):
        is_env = hasattr(a.__self__, "np_random")
        return a.__func__ is b.__func__ and (is_env or is_same(a.__self__, b.__self__, depth - 1))
    if (
        inspect.getattr_static(a, "__eq__") is _BY_IDENTITY
        and hasattr(a, "__dict__")
        and not callable(a)
    ):
        return is_same(vars(a), vars(b), depth - 1)
    with contextlib.suppress(ValueError):  # from a dataclass that holds arrays
        return bool(a == b) or (a != a and b != b)
    return is_same(vars(a), vars(b), depth - 1)


def digest(value: Any, tables: dict[int, str] | None = None) -> str:
    """A function counts by identity. `tables` remembers arrays, which must stay alive meanwhile."""
    tables = {} if tables is None else tables
    if isinstance(value, np.ndarray):
        if id(value) not in tables:
            head = repr((value.dtype, value.shape)).encode()
            tables[id(value)] = hashlib.sha256(head + value.tobytes()).hexdigest()
        return tables[id(value)]
    if isinstance(value, tuple | list):
        text = " ".join(digest(each, tables) for each in value)
    else:
        text = repr((value, id(value) if callable(value) else 0))
    return hashlib.sha256(text.encode()).hexdigest()
