"""Loads an env that was built against `pyacrl/host/env.h`."""

import ctypes
import functools
import json
import weakref
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl import checks
from pyacrl.arrays import FLOAT64, HOST, Array, Place
from pyacrl.envs.native.kinds import EnvType
from pyacrl.spaces import Space, observation_layout

_VERSION = 1  # as in pyacrl/host/library.h, like the rest of these
_ERRORS = {2: ValueError, 3: IndexError}
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "pyacrl_create": (c_int32, c_void_p, c_int64, c_void_p),
    "pyacrl_destroy": (None, c_void_p),
    "pyacrl_describe": (c_char_p, c_void_p),
    "pyacrl_lay_out": (None, c_void_p, c_int, c_void_p),
    "pyacrl_seed": (None, c_void_p, c_uint64, c_uint64),
    "pyacrl_error": (c_char_p, c_void_p),
}


class _Keyword(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("axes", c_int64), ("shape", c_void_p), ("values", c_void_p))


class Instance:
    """The env's struct, made with these keywords."""

    def __init__(self, library: ctypes.CDLL, keywords: Mapping[str, Any]) -> None:
        self.library = library
        self.given = {name: _as_table(name, value) for name, value in keywords.items()}
        self.address = self._create()
        # Not at exit, when a daemon thread may still be stepping it.
        weakref.finalize(self, library.pyacrl_destroy, self.address).atexit = False
        fields = json.loads(library.pyacrl_describe(self.address), strict=False)
        self.keywords: dict[str, Any] = dict(fields.pop("keywords"))  # None for a table
        checks.known_names("keyword", keywords, self.keywords)
        self.keywords |= {name: table for name, table in self.given.items() if table.ndim}
        self.description: dict[str, Any] = fields
        self.observation_space = _space(**fields["observation_space"])
        self.action_space = _space(**fields["action_space"])
        layout = observation_layout(self.observation_space)
        edges = np.array([*([part.begin for part in layout.parts] or [0]), layout.size], np.int64)
        library.pyacrl_lay_out(self.address, layout.dtype.itemsize, edges.ctypes.data)

    def error(self, address: int, code: int) -> Exception:
        """The exception that C++ threw while it worked on that address."""
        text = self.library.pyacrl_error(address).decode(errors="replace")
        return _ERRORS.get(code, RuntimeError)(text)

    def _create(self) -> int:
        shapes = [np.array(table.shape, np.int64) for table in self.given.values()]
        listed = [
            _Keyword(name.encode(), table.ndim, shape.ctypes.data, table.ctypes.data)
            for (name, table), shape in zip(self.given.items(), shapes, strict=True)
        ]
        array, made = (_Keyword * len(listed))(*listed), c_void_p()
        if code := self.library.pyacrl_create(array, len(listed), ctypes.addressof(made)):
            raise self.error(ctypes.addressof(made), code)
        return int(made.value or 0)


@dataclass(frozen=True, kw_only=True)
class LibraryType(EnvType):
    default: Instance
    state_size: int = 0
    step_draws: bool = True
    has_counterpart: bool = False
    single_entry_point = "pyacrl.envs.compiled.single:LibraryEnv"

    def observation_space(self) -> Space:
        return self.default.observation_space

    def action_space(self) -> Space:
        return self.default.action_space

    def dynamics(self, place: Place) -> tuple[Any, list[float]]:
        raise TypeError(
            f"{self.id} has a state of its own kind, so it is no NativeVectorEnv: make it with "
            "pyacrl.make_vec"
        )


def load_library(path: str) -> LibraryType:
    try:
        library = ctypes.CDLL(path)
        version = library.pyacrl_version()
    except (OSError, AttributeError) as error:
        raise ImportError(f"{path} holds no pyacrl env: {error}") from None
    if version != _VERSION:
        raise ImportError(f"{path} is for another version of pyacrl: build and install it again")
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    try:
        default = Instance(library, {})
    except (RuntimeError, IndexError) as error:
        raise ImportError(f"{path} fails with its default keywords: {error}") from None
    env_id, limit = (default.description[name] for name in ("id", "max_episode_steps"))
    return LibraryType(
        id=env_id, max_episode_steps=limit, keywords=default.keywords, default=default
    )


def _as_table(name: str, value: Any) -> Array:
    table = HOST.cast(value, FLOAT64, name).copy()
    if not np.isfinite(table).all():
        raise ValueError(f"{name} must be finite")
    table.flags.writeable = False  # C++ has its own copy, so an edit in place would be lost
    return table


def _space(
    kind: str,
    name: str,
    shape: list[int],
    low: list[float],
    high: list[float],
    choices: list[int],
    entries: list[dict[str, Any]],
) -> Space:
    require = functools.partial(_require, name or f"a {kind}")
    if kind == "dict":
        names = [entry["name"] for entry in entries]
        require(all(names) and len(set(names)) == len(names), "a name of its own for each entry")
        return spaces.Dict([(entry["name"], _space(**entry)) for entry in entries])
    require(all(size > 0 for size in (*shape, *choices)), "sizes of 1 or more")
    if choices:
        return spaces.MultiDiscrete(choices) if shape else spaces.Discrete(choices[0])
    require(len(low) == len(high), "as many lower bounds as upper ones")
    dtype = np.uint8 if kind == "image" else np.float32
    bounds: Any = (np.resize(np.array(each, dtype), shape) for each in (low, high))
    return spaces.Box(next(bounds), next(bounds), dtype=dtype)


def _require(what: str, condition: bool, need: str) -> None:
    if not condition:
        raise ValueError(f"in describe(), {what} needs {need}")
