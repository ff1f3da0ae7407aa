"""What envs share outside their instances, of which each worker would have its own copy."""

import collections
import contextlib
import functools
import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Self

import gymnasium
import numpy as np

from pyacrl.envs.hosted.scores import layers

Slots = dict[str, tuple[Any, str]]  # by a name to show: a module's or a class's variable

# They keep nothing of a task's in their modules, and are large.
_LIBRARIES = {"gymnasium", "numpy", "scipy", "torch", "pyacrl", *sys.stdlib_module_names}
_DEPTH, _ELEMENTS = 4, 256  # how far into a value, and how much of a container, is read
_BYTES = 2**20  # of an array; a larger one is sampled


def classes_of(env: gymnasium.Env[Any, Any]) -> list[tuple[str, str]]:
    """By module and name, as another process can find them."""
    return [(type(each).__module__, type(each).__qualname__) for each in layers(env)]


class SharedState:
    """The globals and class attributes that the code of some classes names, as they are now."""

    def __init__(self, classes: Iterable[tuple[str, str]], *others: Any) -> None:
        """`others` are values that the envs were given."""
        self._slots: Slots = {}
        self._seen: set[int] = set()
        self._others = others
        for module, name in classes:
            with contextlib.suppress(AttributeError):  # this process has not imported it
                self._follow(functools.reduce(getattr, name.split("."), sys.modules.get(module)))
        self.marks = self._read()

    def changed(self) -> str | None:
        """The name of one that has changed since."""
        now = self._read()
        return next((name for name, mark in self.marks.items() if now[name] != mark), None)

    def keep_settings(self, after_play: dict[str, Any]) -> Self:
        """Forgets what may be a cache, which an env in this process would fill by itself."""
        empty = [_mark(None), _mark([])]
        same = ((name, mark) for name, mark in self.marks.items() if after_play.get(name) == mark)
        self.marks = {name: mark for name, mark in same if mark not in empty}
        return self

    def _read(self) -> dict[str, Any]:
        slots = self._slots.items()
        marks = {shown: _mark(vars(owner).get(name)) for shown, (owner, name) in slots}
        return marks | {"an argument of the env": _mark(self._others)}

    def _follow(self, value: Any) -> None:
        value = getattr(value, "fget", value) if isinstance(value, property) else value
        if isinstance(value, staticmethod | classmethod | MethodType):
            value = value.__func__
        kind = value if isinstance(value, type | FunctionType) else type(value)
        if id(kind) in self._seen or _is_library(kind.__module__):
            return
        self._seen.add(id(kind))
        if isinstance(kind, FunctionType):
            self._follow_names(sys.modules.get(kind.__module__), {*_names(kind.__code__)})
            self._follow(vars(kind).get("__wrapped__"))
            return
        for name in [*vars(kind)]:
            if callable(vars(kind)[name]) or not name.startswith(("__", "_abc_")):
                self._add(kind, name)
        for base in kind.__bases__:
            self._follow(base)

    def _follow_names(self, module: ModuleType | None, names: set[str]) -> None:
        if module is None or _is_library(module.__name__):
            return
        for name in sorted(names & vars(module).keys()):
            if isinstance(inner := vars(module)[name], ModuleType):
                self._follow_names(inner, names - {name})
            else:
                self._add(module, name)

    def _add(self, owner: Any, name: str) -> None:
        self._slots[f"{owner.__name__}.{name}"] = owner, name
        self._follow(vars(owner)[name])


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        yield from _names(each) if isinstance(each, CodeType) else ()


def _mark(value: Any, depth: int = 0) -> Any:
    """Equal for as long as the value stays as it is."""
    if isinstance(value, bool | int | float | str | bytes | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.shape, zlib.crc32(value.flat[:: 1 + value.nbytes // _BYTES].tobytes())
    if depth > _DEPTH or isinstance(value, type | ModuleType):
        return id(value)
    if isinstance(value, FunctionType):
        held = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        return id(value), _mark(held, depth + 1)
    if isinstance(value, functools.partial):
        return _mark((value.args, value.keywords), depth)
    if isinstance(value, GeneratorType):
        return _mark(getattr(value.gi_frame, "f_locals", None), depth + 1)
    if isinstance(value, dict | list | tuple | set | collections.deque):
        members = [*(value.values() if isinstance(value, dict) else value)]
        sample = members[:: 1 + len(members) // _ELEMENTS]
        return len(members), [_mark(each, depth + 1) for each in sample]
    if type(value).__module__ == "itertools":
        return repr(value)
    if isinstance(value, gymnasium.Space):  # reading its stream would change it
        return id(value)
    if not _is_library(type(value).__module__):
        return _mark(getattr(value, "__dict__", id(value)), depth + 1)
    with contextlib.suppress(Exception):  # such as a random generator, or an iterator
        return zlib.crc32(pickle.dumps(value))
    return id(value)
