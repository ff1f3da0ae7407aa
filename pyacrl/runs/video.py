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
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.pools import is_atari, open_atari
from pyacrl.envs.opening import make_one
from pyacrl.envs.players.game import STATE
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
        self._seen, info = self.env.reset(**arguments)
        return self._seen, info

    def step(self, actions: Any) -> Any:
        if not self._steps:  # not at the reset, since one may only be a look for action masks
            self._add(self._frame())
        self._seen, rewards, terminated, truncated, info = self.env.step(actions)
        self._add(self._frame())
        self._steps += 1
        return self._seen, rewards, terminated | (self._steps >= self._max_steps), truncated, info

    def _frame(self) -> Frame:
        try:
            frames: Any = self.env.render()
        except Exception as error:  # graphics libraries raise kinds of their own
            raise RuntimeError(f"the env failed to draw: {error}") from error
        return np.ascontiguousarray(frames[0])


class _FilmedAtari(_Filmed):
    """ale-py's vector env cannot draw, so this shows the newest frame that the agent sees."""

    def _frame(self) -> Frame:
        return np.kron(self._seen[0, -1, :, :, None], np.ones((4, 4, 3), np.uint8))


def record(
    agent: Agent[Any], path: Path, episodes: int, max_steps: int, fps: float | None, **play: Any
) -> Evaluation:
    """Plays what `agent.evaluate(episodes, **play)` does, each cut at `max_steps`."""
    film = _gif if path.suffix.lower() == ".gif" else _mp4
    filmed: type[_Filmed]
    if is_atari(agent.env_source):
        envs, filmed, own_fps = (
            open_atari(str(agent.env_source), 1, 1, **agent.config.env_kwargs).envs,
            _FilmedAtari,
            15,
        )
    else:
        with agent.trainer.batch.guarding_files():
            envs, filmed = _drawable(agent), _Filmed
        own_fps = envs.metadata.get("render_fps", 30)
    with (
        contextlib.closing(envs),
        _without_devices(),
        film(path, fps or own_fps) as add,
    ):
        return agent.evaluate(episodes, filmed(envs, add, max_steps), **play)


@contextlib.contextmanager
def _without_devices() -> Iterator[None]:
    """Or pygame would look for a real screen and speakers."""
    unset = {"SDL_AUDIODRIVER", "SDL_VIDEODRIVER"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _drawable(agent: Agent[Any]) -> Vector:
    if "rgb_array" not in agent.envs.metadata.get("render_modes", ()):
        raise ValueError(
            f"{agent.trainer.batch.name} cannot draw itself, so there is nothing to film"
        )
    if isinstance(agent.envs, NativeVectorEnv):
        extras.require("pygame", "video")
        return agent.envs.sibling(1, render_mode="rgb_array", device="cpu")
    keywords = agent.config.env_kwargs | {"render_mode": "rgb_array"}
    with_state = STATE in agent.trainer.learner.network.critic_only
    return SyncVectorEnv([lambda: make_one(str(agent.env_source), with_state, **keywords)])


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
            height, width, _ = frame.shape
            frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # for H.264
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
