"""Films an agent's episodes."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from pyacrl import extras
from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.opening import Vector, env_name, make_one
from pyacrl.files import write_atomically
from pyacrl.training.agent import Agent
from pyacrl.training.evaluation import Evaluation

Frame = np.ndarray[Any, Any]
Film = Iterator[Callable[[Frame], object]]


class _Filmed(VectorWrapper):
    def __init__(self, envs: Vector, add: Callable[[Frame], object], max_steps: int) -> None:
        super().__init__(envs)
        self._add, self._max_steps = add, max_steps

    def reset(self, **arguments: Any) -> Any:
        self._steps = 0
        return self.env.reset(**arguments)

    def step(self, actions: Any) -> Any:
        if not self._steps:  # not at the reset, since one may only be a look for action masks
            self._shoot()
        *outcome, truncated, info = self.env.step(actions)
        self._shoot()
        self._steps += 1
        return *outcome, truncated | (self._steps >= self._max_steps), info

    def _shoot(self) -> None:
        frames: Any = self.env.render()
        self._add(np.ascontiguousarray(frames[0]))


def record(
    agent: Agent[Any], path: Path, episodes: int, max_steps: int, fps: float | None, **play: Any
) -> Evaluation:
    """Plays what `agent.evaluate(episodes, **play)` does, each cut at `max_steps`."""
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # pygame would look for real ones
        os.environ.setdefault(driver, "dummy")
    film = _gif if path.suffix.lower() == ".gif" else _mp4
    with (
        contextlib.closing(_drawable(agent)) as envs,
        film(path, fps or envs.metadata.get("render_fps", 30)) as add,
    ):
        return agent.evaluate(episodes, _Filmed(envs, add, max_steps), **play)


def _drawable(agent: Agent[Any]) -> Vector:
    if "rgb_array" not in agent.envs.metadata.get("render_modes", ()):
        raise ValueError(f"{env_name(agent.envs)} cannot draw itself, so there is nothing to film")
    if isinstance(agent.envs, NativeVectorEnv):
        extras.require("pygame", "video")
        return agent.envs.sibling(1, render_mode="rgb_array", device="cpu")
    return SyncVectorEnv([lambda: make_one(str(agent._env), render_mode="rgb_array")])


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Film:
    image, frames = extras.require("PIL.Image", "video"), []
    yield lambda frame: frames.append(image.fromarray(frame).quantize(method=image.FASTOCTREE))
    # A GIF counts hundredths of a second, and viewers slow down frames shorter than two.
    ticks = np.unique(np.round(np.arange(len(frames)) * 50 / fps), return_index=True)
    first, *rest = (frames[i] for i in ticks[1])
    durations = [*(20 * np.diff(ticks[0])).tolist(), 500]
    data = io.BytesIO()
    first.save(data, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    write_atomically(path, data.getvalue())


@contextlib.contextmanager
def _mp4(path: Path, fps: float) -> Film:
    ffmpeg = extras.require("imageio_ffmpeg", "video")
    with tempfile.TemporaryDirectory() as scratch:
        draft, encoder = Path(scratch, "draft.mp4"), None

        def add(frame: Frame) -> None:
            nonlocal encoder
            if encoder is None:
                size, quiet = frame.shape[1::-1], {"ffmpeg_log_level": "error"}
                encoder = ffmpeg.write_frames(draft, size, fps=fps, macro_block_size=2, **quiet)
                encoder.send(None)
            encoder.send(frame)

        try:
            yield add
        finally:
            if encoder is not None:
                encoder.close()
        write_atomically(path, draft.read_bytes())
