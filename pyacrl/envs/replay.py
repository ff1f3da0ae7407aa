"""Whether a seed decides an env's episode, so that it does not matter which copy plays it."""

import contextlib
import time
from typing import NamedTuple

import numpy as np

from pyacrl.arrays import BOOL, FLOAT64, HOST, Array
from pyacrl.envs.batch import EnvBatch
from pyacrl.spaces import likeliest

_STEPS = 32


class Replay(NamedTuple):
    repeats: bool = False  # a seed gave the same steps again, and again beside another copy
    carries_on: bool = False  # only new copies agree, as when each reset takes the next day's data
    making: float = 0.0  # seconds for one copy
    stepping: float = 0.0  # and for one of its steps


def replay(original: EnvBatch, seed: int, is_masked: bool) -> Replay:
    """Plays the start of one episode three times, on copies."""
    with contextlib.ExitStack() as undo:
        if (single := original.copy(1, seed, 1)) is None:
            return Replay()
        undo.callback(single.close)
        first, start = _play(single, original, seed, is_masked), time.perf_counter()
        again, middle = _play(single, original, seed, is_masked), time.perf_counter()
        if (pair := original.copy(2, seed, 1)) is None:
            return Replay()
        undo.callback(pair.close)
        making, stepping = (time.perf_counter() - middle) / 2, (middle - start) / _STEPS
        if _play(pair, original, seed, is_masked) != first:
            return Replay()
    return Replay(again == first, again != first, making, stepping)


def any_actions(batch: EnvBatch, random: np.random.Generator) -> Array:
    """Allowed ones. What an env gets does not depend on how many others there are."""
    layout, count = batch.action_layout, batch.num_envs
    outputs = random.normal(size=(1, layout.width)).repeat(count, 0)
    return (
        likeliest(outputs, batch.masks, layout).astype(layout.dtype).reshape(count, *layout.shape)
    )


def _play(batch: EnvBatch, original: EnvBatch, seed: int, is_masked: bool) -> list[bytes]:
    """What the first env shows and pays."""
    random, own = np.random.default_rng(seed), slice(batch.players)
    rows = [np.zeros(batch.num_envs, dtype) for dtype in (FLOAT64, BOOL, BOOL)]
    with batch.evaluating(original.statistics()):
        batch.prepare(HOST, is_masked)
        batch.reset(seed)
        seen = [batch.observations[own].tobytes()]
        for _ in range(_STEPS):
            batch.step(any_actions(batch, random), *rows)
            seen += [each[own].tobytes() for each in (batch.observations, *rows)]
    return seen
