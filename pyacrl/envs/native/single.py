"""One native env behind Gymnasium's single-env interface."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from pyacrl import checks
from pyacrl.envs.native import attributes
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.seeding import move_generator, stream_of
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.tables.table import Table

# These are assigned as on any gymnasium.Env.
_OWN = (
    *("spec", "metadata", "observation_space", "action_space", "reset", "step", "render", "close"),
    *("np_random", "_np_random", "_np_random_seed", "_batch", "_has_ended"),
)


class NativeEnv(gymnasium.Env[Any, Any]):
    """Made by `gymnasium.make("pyacrl/<id>")`, which also adds the time limit."""

    metadata = {"render_modes": ["human", "rgb_array", "ansi"]}  # noqa: RUF012
    _has_ended = False

    def __init__(
        self, env_id: str | Table, render_mode: str | None = None, **keywords: Any
    ) -> None:
        checks.known_names("keyword", keywords, env_type(env_id).keywords)
        self._batch = batch = NativeVectorEnv(
            env_id,
            autoreset_mode=AutoresetMode.DISABLED,
            max_episode_steps=-1,
            threads=1,
            render_mode=render_mode,
            **keywords,
        )
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self.metadata = {k: v for k, v in batch.metadata.items() if k != "autoreset_mode"}
        vars(self)["render_mode"] = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._has_ended = False
        with self._drawing():
            observations, info = self._batch.reset(options=options)
        return _only(observations), unbatched(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch, had_ended = self._batch, self._has_ended
        if had_ended:  # Gymnasium's envs go on past their end
            batch.set_state(batch.get_state() | {"ended": np.zeros(1, bool)})
        with self._drawing() if batch.type.step_draws else contextlib.nullcontext():
            observations, rewards, terminated, _, info = batch.step(np.asarray(action)[None])
        reward, is_terminal = rewards.item(), terminated.item()
        if is_terminal:
            self._has_ended = batch.type.has_counterpart
            if had_ended and batch.env_id == "CartPole-v1":  # a pole that has fallen earns no more
                reward = min(reward, 0.0)
        return _only(observations), reward, is_terminal, False, unbatched(info)

    def render(self) -> Any:
        return self._batch.render_one(0)

    def close(self) -> None:
        self._batch.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return attributes.read(self._batch, name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or not attributes.has_meaning(self._batch, name):
            super().__setattr__(name, value)
        elif name.endswith("max_episode_steps"):
            raise AttributeError(f"{name} is the TimeLimit wrapper's: give it to gymnasium.make")
        else:
            attributes.write(self._batch, name, [value])
            vars(self)["render_mode"] = self._batch.render_mode

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        """Lends `np_random` to the native code, since users may draw from it or replace it."""
        streams = self._batch.streams
        streams[0] = stream_of(self.np_random)
        yield
        move_generator(self.np_random, streams[0])


def _only(batch: np.ndarray[Any, Any]) -> Any:
    return batch.item() if batch.ndim == 1 else batch[0]


def unbatched(info: dict[str, Any]) -> dict[str, Any]:
    return {key: _only(value) for key, value in info.items() if not key.startswith("_")}
