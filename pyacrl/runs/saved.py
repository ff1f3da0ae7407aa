"""A saved agent that is only to act, however large its training was."""

import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from pyacrl.algorithms import agent_class
from pyacrl.checkpoint import spaces
from pyacrl.envs.opening import OF_COMPILED_BATCHES, EnvLike
from pyacrl.spaces import action_layout
from pyacrl.training.agent import Agent
from pyacrl.training.saving import Checkpoint

_WORTH_COMPILING = 100_000  # steps, which take a Python env about as long as compiling it


class SavedAgent(Checkpoint):
    def player(self, env: EnvLike | None, episodes: int = 0) -> Agent[Any]:
        """To play about that many episodes."""
        least = {"num_envs": 1, "num_workers": 1, "device": "auto", "engine": "auto", "verbose": 0}
        least["distributed"] = False
        if callable(env):  # only an id can come from EnvPool
            least |= {"vectorization_mode": "auto", "env_kwargs": {}}
        elif self.settings["vectorization_mode"] == "jit" and self._can_stay_python(episodes):
            least["vectorization_mode"] = "sync"
        changes: Any = {name: value for name, value in least.items() if name in self.settings}
        return agent_class(self.algorithm).from_checkpoint(self, env, **changes)

    def _can_stay_python(self, episodes: int) -> bool:
        if self.settings["env_kwargs"].keys() & OF_COMPILED_BATCHES:
            return False
        metrics = self.tree["progress"]["metrics"] or {}
        return bool(episodes * (metrics.get("episode_length") or math.inf) < _WORTH_COMPILING)

    def stand_in_env(self) -> gymnasium.Env[Any, Any]:
        return _StandIn(self.tree)

    def path_with(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name.removesuffix(".safetensors") + suffix)


class _StandIn(gymnasium.Env[Any, Any]):
    """Enough of an env to build an agent on. It cannot be played."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.observation_space = spaces.rebuild(tree["observation_space"])
        self.action_space = spaces.rebuild(tree["action_space"])
        if "obs_rms" in tree["wrappers"]:  # where its wrapper would hold them
            self.obs_rms = RunningMeanStd()
        mask = np.ones(action_layout(self.action_space).choices)
        self._info = {"action_mask": mask} if tree["is_masked"] else {}

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), self._info
