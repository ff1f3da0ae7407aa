"""Notices when someone else has reset or stepped an env, without touching it.

Gymnasium cannot say where an env stands. So the attributes that a step changes are looked for once,
and read again whenever the user's code has run.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from pyacrl.arrays import is_tensor, to_numpy

Path = tuple[Any, ...]

_DEPTH, _ELEMENTS = 3, 1024  # how far in, and how much of an array, is read
_TRIES = 16  # steps in which to see something change


class MoveWatch:
    def __init__(self, env: object) -> None:
        self._env, self._steps = env, 0
        self._paths: list[Path] = []
        self._marks: list[Any] = []

    @property
    def is_learning(self) -> bool:
        """The first step is no guide: it also makes attributes and sets one-off flags."""
        return self._steps < (2 if self._paths else _TRIES)

    @contextlib.contextmanager
    def learning_from_step(self) -> Iterator[None]:
        before = {path: self._read(path) for path in _paths(self._env, ())}
        yield
        self._paths = [path for path, old in before.items() if self._read(path) != old]
        self._steps += 1

    def mark(self) -> None:
        self._marks = [self._read(path) for path in self._paths]

    def was_moved(self) -> bool:
        """A move changes most of them. A user who clears one counter has moved nothing."""
        changes = sum(
            self._read(x) != old for x, old in zip(self._paths, self._marks, strict=False)
        )
        return changes > 0 and 2 * changes >= len(self._paths)

    def _read(self, path: Path) -> Any:
        try:
            value = functools.reduce(lambda node, key: _members(node)[key], path, self._env)
        except LookupError:
            return None
        if isinstance(value, np.ndarray):
            return value.flat[:_ELEMENTS].tobytes()
        return to_numpy(value.flatten()[:_ELEMENTS]).tobytes() if is_tensor(value) else repr(value)


def _members(node: Any) -> Any:
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node[:4]))
    is_state = not (callable(node) or isinstance(node, ModuleType | Space))
    return getattr(node, "__dict__", {}) if is_state else {}


def _paths(node: Any, path: Path) -> Iterator[Path]:
    if isinstance(node, int | float | np.generic | np.ndarray) or is_tensor(node):
        yield path
    elif len(path) - path.count("env") <= _DEPTH and len(path) < 32:  # wrappers are no deeper
        for key, member in [*_members(node).items()][:256]:
            yield from _paths(member, (*path, key))
