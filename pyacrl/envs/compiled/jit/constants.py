"""The values that have become part of the code, so that a later change to one is noticed."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit.sameness import is_same


class Constants:
    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[str, Callable[[], Any], Any]] = {}

    def note(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        self._seen[id(owner), name] = name, read, _snapshot(read())

    def require_unchanged(self) -> None:
        for name, read, value in self._seen.values():
            if not is_same(read(), value):
                raise ValueError(
                    f"{name} has changed since the env was compiled, and the compiled code still "
                    "has its old value: make the envs again, or keep it on self as a number or an "
                    "array, and change it with set_attr"
                )


def _snapshot(value: Any) -> Any:
    """Other objects are kept as they are, since each attribute that is read has a note too."""
    if type(value) is dict:
        return {key: _snapshot(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return copy.copy(value) if isinstance(value, np.ndarray | dict | set) else value
