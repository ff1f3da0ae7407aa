"""Argument checks whose errors name the argument and say what would be right."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

MAX_COUNT = 2**31 - 1  # the native code counts envs, steps and samples in 32 bits


def integer(name: str, value: Any, low: int = 1, high: float = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        limit = f"at least {low}" if int(value) < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if type(value) is float and low < value < high:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        real = float(value)
    except OverflowError:  # an integer past float's range
        real = math.inf
    if not (low <= real <= high and math.isfinite(real)):
        limit = (
            f"between {low:g} and {high:g}" if high < math.inf else f"finite and at least {low:g}"
        )
        raise ValueError(f"{name} must be {limit}, not {value}")
    return real


def flag(name: str, value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) > 0
    if is_array or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if close:
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"the choices are {', '.join(by_lower_case.values())}" if known else "there are none"


def known_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"unknown {what} {name!r}; {suggestion(name, known)}")


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; {suggestion(value, choices)}")
    return value
