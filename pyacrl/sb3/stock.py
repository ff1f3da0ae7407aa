"""Tells a library's own objects from those that a user has subclassed or patched."""

import functools
from collections.abc import Collection

from pyacrl.stock import is_original
from pyacrl.training.fusion import Unfusable

_LIBRARIES = ("stable_baselines3.", "gymnasium.", "pyacrl.")


def is_stock(thing: object, kinds: Collection[type]) -> bool:
    """`thing` is exactly one of `kinds`, and no method is replaced on it or on its class."""
    kind: type = type(thing)
    if kind not in kinds:
        return False
    methods, patched = inspect_class(kind)
    return not patched and methods.isdisjoint(vars(thing))


def require_stock(what: str, thing: object, *kinds: type) -> None:
    if not is_stock(thing, kinds):
        name = type(thing).__name__
        problem = "has a replaced method" if type(thing) in kinds else f"is a {name}"
        raise Unfusable(f"{what} {problem}")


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
