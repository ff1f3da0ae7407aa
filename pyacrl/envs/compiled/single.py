"""One C++ env with a state of its own kind, behind Gymnasium's single-env interface."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from pyacrl.envs.compiled.library import open_library
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.library import LibraryType
from pyacrl.envs.native.single import unbatched


class LibraryEnv(gymnasium.Env[Any, Any]):
    """Made by `gymnasium.make("pyacrl/<id>")`, which also adds the time limit."""

    def __init__(self, env_id: str, **keywords: Any) -> None:
        if not isinstance(kind := env_type(env_id), LibraryType):
            raise TypeError(f"{env_id} was not built with pyacrl_add_host_env")
        self._batch = batch = open_library(
            kind, autoreset_mode=AutoresetMode.DISABLED, max_episode_steps=-1, threads=1, **keywords
        )
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        if batch.has_action_masks:
            self.action_masks = self._masks

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._batch.reset(seed=seed, options=options)
        return self._only(observations), unbatched(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, ends, cuts, info = self._batch.step(np.asarray(action)[None])
        return self._only(observations), rewards.item(), ends.item(), cuts.item(), unbatched(info)

    def _masks(self) -> Any:
        return self._batch.call("action_masks")[0]

    def _only(self, observations: Any) -> Any:
        return next(iterate(self._batch.observation_space, observations))
