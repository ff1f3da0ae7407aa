"""Tells a library's own functions from those that a user has put in their place."""

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any


def is_original(owner: Any, name: str) -> bool:
    """Whether that member of a class or a module is the one that its file defines."""
    member = vars(owner).get(name)
    function = getattr(member, "__func__", member)
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    home = sys.modules[owner.__module__] if isinstance(owner, type) else owner
    is_at_home = isinstance(function, FunctionType) and function.__globals__ is vars(home)
    return is_at_home and function.__code__.co_name == name


class Definitions:
    """The functions that native code stands in for: named ones, or all of a class or a module."""

    def __init__(self, *owners: Any) -> None:
        pairs = []
        for each in owners:
            owner, *names = each if isinstance(each, tuple) else (each,)
            members = vars(owner).items()
            names = names or [k for k, v in members if callable(v) and not isinstance(v, type)]
            pairs += [(owner, name) for name in names]
        self._owners, self._names = zip(*pairs, strict=True)

    def now(self) -> list[Any]:
        """Changes when one is replaced."""
        return [*map(getattr, self._owners, self._names)]

    def replaced(self) -> list[str]:
        pairs = zip(self._owners, self._names, strict=True)
        return [f"{owner.__name__}.{name}" for owner, name in pairs if not is_original(owner, name)]
