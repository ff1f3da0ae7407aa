"""Tells a library's own objects from those that a user has subclassed or patched."""

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

from pyacrl.stock import is_original
from pyacrl.training.fusion import Unfusable

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "gymnasium.", "pyacrl.")
_BUILDING = (
    *("__module__", "__doc__", "__annotations__", "__abstractmethods__", "_abc_impl", "__init__"),
    *("__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"),
    *("_build", "_build_mlp_extractor", "init_weights", "_get_constructor_parameters"),
)


def is_stock(thing: object, kinds: Collection[type]) -> bool:
    """`thing` is exactly one of `kinds`, and no method is replaced on it or on its class."""
    kind: type = type(thing)
    if kind not in kinds:
        return False
    methods, patched = inspect_class(kind)
    return not patched and methods.isdisjoint(vars(thing))


def contrib(module: str, *names: str) -> list[type]:
    """Those classes of sb3-contrib's for masks. If it is not imported, nothing is one of them."""
    found = sys.modules.get(f"sb3_contrib.common.maskable.{module}")
    return [getattr(found, name) for name in names if found]


def stock_base(kind: type, kinds: Collection[type]) -> list[type]:
    """`kinds`, and `kind` too if it differs from one of them only in how it is built."""
    for base in kinds:
        if issubclass(kind, base):
            added = {name for each in set(kind.__mro__) - {*base.__mro__} for name in vars(each)}
            if all(name in _BUILDING or not hasattr(base, name) for name in added):
                return [kind]
    return [*kinds]


def require_stock(what: str, thing: object, *kinds: type) -> None:
    if not is_stock(thing, kinds):
        name = type(thing).__name__
        problem = "has a replaced method" if type(thing) in kinds else f"is a {name}"
        raise Unfusable(f"{what} {problem}")


def obstacle(require: Callable[..., object], *args: Any) -> str | None:
    """Why that requirement does not hold, if it does not."""
    try:
        require(*args)
    except Unfusable as error:
        return str(error)
    return None


@functools.cache  # each learn() clears it
def inspect_class(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The names of its methods, and of those that were not written in their class's own file."""
    methods, patched = set(), set()
    for base in kind.__mro__:
        is_checked = base.__module__.startswith(_LIBRARIES)
        for name, member in vars(base).items():
            if not callable(member) or isinstance(member, type) or name.startswith("__"):
                continue
            methods.add(name)
            if is_checked and not is_original(base, name):
                patched.add(name)
    return frozenset(methods), frozenset(patched)
