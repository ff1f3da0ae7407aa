"""What a compiler or a library must give for its envs to be stepped natively."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

State = dict[str, np.ndarray[Any, Any]]


class Program(abc.ABC):
    """The code and the memory of `count` envs. Its addresses stay fixed and valid for its life."""

    name: str
    count: int
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    has_masks: bool = False
    info_paths: tuple[tuple[str, ...], ...] = ()  # the keys that lead to each number
    info_dtypes: tuple[np.dtype[Any], ...] = ()  # in which they are shown
    max_episode_steps: int = 0  # 0 for none
    metadata: dict[str, Any] = {}  # noqa: RUF012
    render_mode: str | None = None

    reset_address: int  # of a PyacrlEnvFunction, like the next
    step_address: int
    constants_address: int
    state_addresses: np.ndarray[Any, np.dtype[np.uint64]]  # [count]

    @abc.abstractmethod
    def seed(self, index: int, seed: int) -> None:
        """Starts that env's random stream anew."""

    @abc.abstractmethod
    def error(self, index: int, code: int) -> Exception:
        """What to raise for the code that that env returned."""

    @abc.abstractmethod
    def get_state(self) -> State:
        """Copies of all that a reset or a step changes."""

    @abc.abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray[Any, Any]]) -> None: ...

    @abc.abstractmethod
    def sibling(self, count: int) -> "Program":
        """New envs like these, with whatever was set on them."""

    def __reduce__(self) -> tuple[Any, ...]:
        """How to make a `sibling` in any process."""
        raise TypeError(f"{self.name} cannot be pickled or copied")

    def require_current(self) -> None:  # noqa: B027
        """Raises if the user has changed something that the code cannot see."""

    def render(self, index: int) -> Any:
        raise NotImplementedError(f"{self.name} cannot draw itself")

    def get_attr(self, name: str) -> list[Any]:
        """The attribute of each env. Methods come back uncalled."""
        raise AttributeError(f"{self.name} has no attribute {name!r}")

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        raise AttributeError(f"setting {name!r} would not change {self.name}")

    def task(self) -> dict[str, Any] | None:
        """Data for JSON, with lists and no tuples. Saved episodes go on only where it is equal."""
        return None

    def close(self) -> None:  # noqa: B027
        """The memory must stay, as a closed batch can still be used."""
