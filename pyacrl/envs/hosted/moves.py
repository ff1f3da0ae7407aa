"""Notices when someone else has reset or stepped an env, without touching it.

Gymnasium cannot say where an env stands. So the attributes that a step changes are looked for once,
and read again whenever the user's code has run.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from pyacrl.arrays import is_tensor, to_numpy

Path = tuple[tuple[bool, Any], ...]  # attributes, marked True, and keys

_DEPTH, _ELEMENTS = 3, 1024  # how far in, and how much of an array, is read
_TRIES = 16  # steps in which to see something change


class MoveWatch:
    is_learning = True

    def __init__(self, env: object) -> None:
        self._env, self._steps = env, 0
        self._paths: list[Path] = []
        self._marks: list[Any] = []

    @contextlib.contextmanager
    def learning_from_step(self) -> Iterator[None]:
        before = {path: self._read(path) for path in _paths(self._env, ())}
        yield
        self._paths = [path for path, old in before.items() if self._read(path) != old]
        self._steps += 1
        # The first two steps are no guide: they also make attributes and set one-off flags.
        self.is_learning = self._steps < (3 if self._paths else _TRIES)

    def mark(self) -> None:
        self._marks = [*map(self._read, self._paths)]

    def was_moved(self) -> bool:
        """A move changes most of them. A user who clears one counter has moved nothing."""
        if (now := [*map(self._read, self._paths)]) == self._marks:
            return False
        return 2 * sum(map(operator.ne, now, self._marks)) >= len(self._paths)

    def _read(self, path: Path) -> Any:
        node: Any = self._env
        try:
            for is_attribute, key in path:
                node = vars(node)[key] if is_attribute else node[key]
        except (LookupError, TypeError):
            return None
        if isinstance(node, np.ndarray):
            return (node if node.size < _ELEMENTS else node.flat[:_ELEMENTS]).tobytes()
        return to_numpy(node.flatten()[:_ELEMENTS]).tobytes() if is_tensor(node) else repr(node)


def _paths(node: Any, path: Path) -> Iterator[Path]:
    if isinstance(node, int | float | np.generic | np.ndarray) or is_tensor(node):
        yield path
    elif len(path) - path.count((True, "env")) <= _DEPTH and len(path) < 32:  # wrappers add none
        is_object = not isinstance(node, dict | list | tuple)
        if is_object and (callable(node) or isinstance(node, ModuleType | Space)):
            return
        members = getattr(node, "__dict__", {}) if is_object else node
        pairs = members.items() if isinstance(members, dict) else enumerate(members[:4])
        for key, member in [*itertools.islice(pairs, 256)]:
            yield from _paths(member, (*path, (is_object, key)))
