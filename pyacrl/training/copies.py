"""How many copies of an env an evaluation plays on."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch

from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted.streams import own_streams
from pyacrl.envs.replay import Replay, replay
from pyacrl.training.learner import Learner

_FEW = 8  # episodes, under which it does not pay to find out whether more copies could play
_ACTING = 20e-6  # seconds that a step costs, however few envs take it


@contextlib.contextmanager
def own_global_streams(seed: int, device: torch.device) -> Iterator[None]:
    """An env or a module that draws from them repeats its episodes, and leaves training's alone."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), own_streams(seed):
        yield


class Copies:
    """Of one batch's envs. Where their number depends on timings, it cannot change a score."""

    def __init__(self, original: EnvBatch, learner: Learner, threads: int | None) -> None:
        self._original, self._learner, self._threads = original, learner, threads
        self._replay: Replay | None = None

    def open(self, episodes: int, length: float, seed: int, has_files: bool) -> EnvBatch | None:
        """For episodes of about that `length`, which is 0 if unknown. None if there can be none."""
        original = self._original
        edits = [*map(repr, original.edits())] if original.core is None else []
        if len(set(edits)) > 1:
            width = original.num_envs // original.players
        elif has_files or original.envs.render_mode:  # a trial would show in its logs and films
            width = original.width
        else:
            width = self._width(episodes, length or original.time_limit or 100, seed)
        return original.copy(min(episodes, width), seed, self._threads)

    def _width(self, episodes: int, length: float, seed: int) -> int:
        original, network = self._original, self._learner.network
        # torch rounds a row differently in batches of different sizes.
        widest = original.widest if network.core is not None and episodes >= _FEW else 0
        if not original.may_carry_on or min(episodes, max(original.width, widest)) == 1:
            return original.width
        if self._replay is None:
            with own_global_streams(seed, network.device):
                self._replay = replay(original, seed, self._learner.buffer.is_masked)
        if self._replay.carries_on:  # each copy would start from the same episode
            return 1
        if not (widest and self._replay.repeats):
            return original.width
        # Making n copies takes n * making, and saves up to all but 1 / n of these seconds.
        seconds = episodes * length * (self._replay.stepping + _ACTING)
        return int(np.clip(math.sqrt(seconds / self._replay.making), 1, widest))
