"""Draws native envs with Gymnasium's own renderers."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from pyacrl.envs.native.kinds import EnvType
from pyacrl.envs.tables.table import NumpyArray


def render_metadata(env: EnvType) -> dict[str, Any]:
    if not env.has_twin:
        return {"render_modes": []}
    twin_class: Any = load_env_creator(str(gymnasium.spec(env.id).entry_point))
    return {key: copy.copy(twin_class.metadata[key]) for key in ("render_modes", "render_fps")}


class Renderer:
    def __init__(self, env: EnvType, render_mode: str, count: int) -> None:
        self._is_grid = env.table is not None
        self._twin = env.make_twin(render_mode)
        self._headings = [0] * count  # a taxi faces the way that it last drove
        self.last_actions: NumpyArray | None = None

    def draw(self, index: int, state: NumpyArray, elapsed: int) -> Any:
        twin, actions = self._twin, self.last_actions
        action = actions.flat[index] if elapsed and actions is not None else None
        if self._is_grid:
            twin.s, twin.lastaction = int(state[0]), action
            twin.taxi_orientation = self._headings[index] if elapsed else 0
        else:
            twin.state = state
        if hasattr(twin, "max_torque"):  # Pendulum draws the torque that it last felt
            limit = twin.max_torque
            twin.last_u = None if action is None else np.clip(action, -limit, limit)
        frame = twin.render()
        self._headings[index] = getattr(twin, "taxi_orientation", 0)
        return frame

    def close(self) -> None:
        self._twin.close()
