"""Envs that take and return torch tensors."""

from typing import Any, Protocol

from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pyacrl import checks

_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space")


class TensorEnv(Protocol):
    """A batch of envs on any device. It needs no base class."""

    num_envs: int
    single_observation_space: spaces.Space[Any]
    single_action_space: spaces.Space[Any]

    def reset(self, *, seed: int | None) -> tuple[Any, dict[str, Any]]:
        """Starts every env afresh, and returns (observations, info)."""

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Returns (observations, rewards, terminated, truncated, info).

        An env that ends starts its next episode in this call. If any was truncated,
        info["final_obs"] holds the whole batch of observations from before that.
        """


class View(VectorEnv[Any, Any, Any]):
    """Shows another kind of batch as a Gymnasium vector env."""

    inner: Any


class TensorVectorEnv(View):
    """Closing a `TensorEnv` is left to its owner."""

    def __init__(self, env: TensorEnv) -> None:
        if missing := [name for name in _ATTRIBUTES if not hasattr(env, name)]:
            raise TypeError(
                f"to be used as a tensor env, a {type(env).__name__} needs {', '.join(missing)}"
            )
        self.inner = env
        self.num_envs = checks.integer("num_envs", env.num_envs)
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.action_space = batch_space(env.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.action_masks = getattr(env, "action_masks", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.inner.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.inner.step(actions)
