"""What the vector envs that the extension steps have in common."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pyacrl import checks, native
from pyacrl.arrays import BOOL, Array, Place, to_numpy
from pyacrl.envs.tables.table import NumpyArray
from pyacrl.envs.tally import RowTally

# In the order of the native enumeration.
AUTORESET_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)


class DrivenVectorEnv(VectorEnv[Array, Array, Array], abc.ABC):
    env_id: str
    place: Place
    core: Any
    tally: RowTally
    threads: int
    max_episode_steps: int  # -1 for none
    has_action_masks: bool
    move_count: int  # tells a trainer that someone else has reset or stepped the envs
    _is_running: bool
    _fault: Array

    # Batched spaces hold arrays of bounds for every env, so they are built only if asked for.
    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @abc.abstractmethod
    def sibling(self, num_envs: int, **changes: Any) -> "DrivenVectorEnv": ...

    @abc.abstractmethod
    def action_masks(self) -> Array | None: ...

    @abc.abstractmethod
    def render_one(self, index: int) -> Any: ...

    def check(self) -> None:
        """Raises the error that made `step` hold still. Only a replayed CUDA graph needs to ask."""
        code = float(self._fault[0])
        if code == math.inf:
            return
        self._fault[0] = math.inf
        env, cause = native.decode_fault(code)
        if cause == "needs_reset":
            raise error.ResetNeeded(
                f"env {env} of {self.env_id} has ended and autoreset is disabled: "
                "call reset(options={'reset_mask': terminated | truncated}) first"
            )
        space = self.single_action_space
        problem = "not finite" if isinstance(space, spaces.Box) else f"outside {space}"
        if isinstance(space, spaces.Discrete):
            problem = f"outside {space.start} to {space.start + space.n - 1}"
        raise ValueError(f"the action for env {env} of {self.env_id} is {problem}")

    def render(self) -> tuple[Any, ...]:
        return tuple(self.render_one(i) for i in range(self.num_envs))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute, or the result of calling it."""
        if name == "get_wrapper_attr":
            return tuple(self._read(args[0]))
        if name == "has_wrapper_attr":
            return (self._has(args[0]),) * self.num_envs
        if name == "set_wrapper_attr":
            self._write(args[0], [args[1]] * self.num_envs)
            return (True,) * self.num_envs
        found = self._read(name)
        return tuple(each(*args, **kwargs) if callable(each) else each for each in found)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple holds a value for each env; anything else goes to all of them."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{name} needs a value per env: {self.num_envs}, not {len(values)}")
        self._write(name, values)

    def get_state(self) -> dict[str, NumpyArray]:
        """Copies of all that `reset` and `step` change."""
        arrays = {name: to_numpy(array).copy() for name, array in self._arrays().items()}
        return arrays | {"running": np.array([self._is_running])}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Takes what `get_state` gave, for the same env and count, from any device."""
        place, models = self.place, DrivenVectorEnv.get_state(self)
        if state.keys() != models.keys():
            raise ValueError(f"the state must hold {', '.join(models)}, not {', '.join(state)}")
        given = {k: place.convert(state[k], v.dtype, v.shape, k) for k, v in models.items()}
        for name, array in self._arrays().items():
            array[:] = given[name].reshape(array.shape)
        self.move_count += 1
        self._is_running = bool(given["running"].any())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env_id}, num_envs={self.num_envs})"

    @abc.abstractmethod
    def _arrays(self) -> dict[str, Array]:
        """Those that `reset` and `step` change."""

    @abc.abstractmethod
    def _read(self, name: str) -> Sequence[Any]:
        """The attribute of each env. Methods come back uncalled."""

    @abc.abstractmethod
    def _write(self, name: str, values: Sequence[Any]) -> None: ...

    def _has(self, name: str) -> bool:
        try:
            self._read(name)
        except AttributeError:
            return False
        return True

    def _parse_mask(self, mask: Any) -> Array:
        self._require_running("a partial reset")
        if to_numpy(mask, "reset_mask").dtype != BOOL:
            raise TypeError("reset_mask must be an array of bools")
        return self.place.convert(mask, BOOL, (self.num_envs,), "reset_mask").reshape(-1)

    def _require_running(self, action: str) -> None:
        if not self._is_running:
            raise error.ResetNeeded(f"call reset() before {action}")


def parse_mode(mode: AutoresetMode | str) -> AutoresetMode:
    if isinstance(mode, AutoresetMode):
        return mode
    return AutoresetMode(checks.choice("autoreset_mode", mode, [m.value for m in AutoresetMode]))


def parse_time_limit(limit: int | None, default: int) -> int:
    """-1 lifts the limit, as in `gymnasium.make`."""
    if limit is None:
        return default or -1
    return -1 if limit == -1 else checks.integer("max_episode_steps", limit)
