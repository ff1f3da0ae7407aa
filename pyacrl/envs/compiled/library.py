"""C++ envs with a state of their own kind, as programs."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from pyacrl import checks
from pyacrl.arrays import HOST, Array, require_fit
from pyacrl.envs.compiled.program import Program, State
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.library import Instance, LibraryType

_LINE = 64  # bytes; no two envs share a cache line


class LibraryProgram(Program):
    def __init__(self, instance: Instance, count: int) -> None:
        described, library = instance.description, instance.library
        self.name, self.count = described["id"], count
        self.observation_space = instance.observation_space
        self.action_space = instance.action_space
        self.has_masks = described["has_masks"]
        self.info_paths = tuple((name,) for name, _ in described["info"])
        self.info_dtypes = tuple(np.dtype(dtype) for _, dtype in described["info"])
        self.max_episode_steps = described["max_episode_steps"]
        self.metadata = {"render_modes": []}
        self.reset_address = _address(library.pyacrl_reset)
        self.step_address = _address(library.pyacrl_step)
        self._instance = self._replaced = instance
        self._cell = ctypes.c_void_p(instance.address)
        self.constants_address = ctypes.addressof(self._cell)

        size = described["state_bytes"]
        stride = size + -size % _LINE
        HOST.require_memory(count * stride, f"a batch of {count:,} envs")
        memory = np.zeros(count * stride + _LINE, np.uint8)
        rows = memory[-memory.ctypes.data % _LINE :][: count * stride].reshape(count, stride)
        self._states = rows[:, :size]
        self.state_addresses = np.arange(count, dtype=np.uint64) * stride + rows.ctypes.data

    def seed(self, index: int, seed: int) -> None:
        high, low = divmod(seed, 2**64)
        self._instance.library.pyacrl_seed(int(self.state_addresses[index]), low, high)

    def error(self, index: int, code: int) -> Exception:
        return self._instance.error(int(self.state_addresses[index]), code)

    def get_state(self) -> State:
        return {"states": self._states.copy()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        require_fit({"states": self._states}, state)
        self._states[:] = state["states"]

    def sibling(self, count: int) -> "LibraryProgram":
        return LibraryProgram(self._instance, count)

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed, (self.name, self._instance.given, self.count)

    def get_attr(self, name: str) -> list[Any]:
        if name not in self._instance.keywords:
            return super().get_attr(name)
        return [self._instance.keywords[name]] * self.count

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Changes a keyword under the running episodes."""
        old = self._instance
        if name not in old.keywords:
            return super().set_attr(name, values)
        if any(value is not values[0] and not np.array_equal(value, values[0]) for value in values):
            raise ValueError(f"the envs of a batch share one {name}: give a single value")
        new = Instance(old.library, old.given | {name: values[0]})
        if new.description != old.description:
            raise ValueError(f"that {name} changes what {self.name} describes: make new envs")
        self._instance, self._replaced = new, old  # another thread may be in a step of the old
        self._cell.value = new.address

    def task(self) -> dict[str, Any]:
        keywords = {name: table.tolist() for name, table in self._instance.given.items()}
        return {"keywords": keywords, "state_bytes": self._states.shape[1]}


def _installed(env_id: str, keywords: dict[str, Array], count: int) -> LibraryProgram:
    kind: Any = env_type(env_id)
    return LibraryProgram(Instance(kind.default.library, keywords), count)


def open_library(
    kind: LibraryType,
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    threads: int | None = None,
    device: Any = "cpu",
    render_mode: str | None = None,
    **keywords: Any,
) -> CompiledVectorEnv:
    if str(device) != "cpu":
        raise ValueError(f"{kind.id} steps on the host, so give device= to the agent alone")
    if render_mode is not None:  # on a TypeError, SB3 tries again without it
        raise TypeError(f"{kind.id} cannot be drawn, so it takes no render_mode")
    instance = Instance(kind.default.library, keywords) if keywords else kind.default
    return CompiledVectorEnv(
        LibraryProgram(instance, checks.integer("num_envs", num_envs)),
        autoreset_mode=autoreset_mode,
        max_episode_steps=max_episode_steps,
        threads=threads,
    )


def _address(function: Any) -> int:
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
