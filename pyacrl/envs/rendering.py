"""Draws native envs with Gymnasium's own renderers."""

from typing import Any

import gymnasium
import numpy as np

MODES = ("human", "rgb_array")


class Renderer:
    def __init__(self, env_id: str, render_mode: str) -> None:
        self._twin: Any = gymnasium.make(env_id, render_mode=render_mode).unwrapped
        self.fps: int = self._twin.metadata["render_fps"]
        self.last_actions: np.ndarray[Any, Any] | None = None

    def draw(self, states: np.ndarray[Any, Any], elapsed: np.ndarray[Any, Any]) -> tuple[Any, ...]:
        frames = []
        for i, state in enumerate(states):
            self._twin.state = state
            if hasattr(self._twin, "max_torque") and self.last_actions is not None:
                limit = self._twin.max_torque  # Pendulum draws the torque that it last felt
                torque = np.clip(self.last_actions.flat[i], -limit, limit)
                self._twin.last_u = torque if elapsed[i] else None
            else:
                self._twin.last_u = None
            frames.append(self._twin.render())
        return tuple(frames)

    def close(self) -> None:
        self._twin.close()
