"""Draws native envs with Gymnasium's own renderers."""

import copy
from typing import Any

import numpy as np

from pyacrl.envs.native.counterparts import counterpart_class
from pyacrl.envs.native.kinds import EnvType
from pyacrl.envs.tables.table import NumpyArray


def render_metadata(env: EnvType) -> dict[str, Any]:
    if not env.has_counterpart:
        return {"render_modes": []}
    metadata = counterpart_class(env.id).metadata
    return {key: copy.copy(metadata[key]) for key in ("render_modes", "render_fps")}


class Renderer:
    def __init__(self, env: EnvType, render_mode: str, count: int) -> None:
        self._is_grid = env.table is not None
        self._counterpart = env.make_counterpart(render_mode.removesuffix("_list"))
        self._headings = [0] * count  # a taxi faces the way that it last drove
        self.frames: list[list[Any]] | None = None  # each env's, since its last reset or render
        if render_mode.endswith("_list"):
            self.frames = [[] for _ in range(count)]
        self.last_actions: NumpyArray | None = None

    def draw(self, index: int, state: NumpyArray, elapsed: int) -> Any:
        counterpart, actions = self._counterpart, self.last_actions
        action = actions.flat[index] if elapsed and actions is not None else None
        if self._is_grid:
            counterpart.s, counterpart.lastaction = int(state[0]), action
            counterpart.taxi_orientation = self._headings[index] if elapsed else 0
        else:
            counterpart.state = state
        if hasattr(counterpart, "max_torque"):  # Pendulum draws the torque that it last felt
            limit = counterpart.max_torque
            counterpart.last_u = None if action is None else np.clip(action, -limit, limit)
        frame = counterpart.render()
        self._headings[index] = getattr(counterpart, "taxi_orientation", 0)
        return frame

    def collect(self, index: int, state: NumpyArray, elapsed: int) -> None:
        """Draws an env that has just moved, and keeps the frame in a list mode."""
        frame = self.draw(index, state, elapsed)
        if self.frames is not None:
            if not elapsed:
                self.frames[index].clear()
            self.frames[index].append(frame)

    def close(self) -> None:
        self._counterpart.close()
