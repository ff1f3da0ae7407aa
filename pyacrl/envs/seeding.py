"""Gymnasium's seeds, as the 128-bit words that the native generators take."""

from typing import Any

import numpy as np

from pyacrl import checks

_LIMIT = 2**127


def seed_words(seed: Any, count: int) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Each env's seed as [low, high], and which envs have one. A number s gives env i s + i."""
    words = np.empty((count, 2), np.uint64)
    if isinstance(seed, list | tuple | np.ndarray) and np.ndim(seed) > 0:
        if len(seed) != count:
            raise ValueError(f"a list of seeds must have one per env: {count}, not {len(seed)}")
        words[:] = [_split(0 if each is None else each) for each in seed]
        return words.view(np.int64), np.array([each is not None for each in seed])
    low, high = (np.uint64(word) for word in _split(seed))
    words[:, 0] = low + np.arange(count, dtype=np.uint64)
    words[:, 1] = high + (words[:, 0] < low)
    return words.view(np.int64), np.ones(count, bool)


def _split(seed: Any) -> tuple[int, int]:
    high, low = divmod(checks.integer("seed", seed, 0, _LIMIT), 2**64)
    return low, high
