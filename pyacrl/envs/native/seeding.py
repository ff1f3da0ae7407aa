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


def seed_from(words: np.ndarray[Any, Any]) -> int:
    """The reverse, for one env. Words of -1 give -1, Gymnasium's sign for an unknown seed."""
    return -1 if (words == -1).all() else int.from_bytes(words.tobytes(), "little")


def _split(seed: Any) -> tuple[int, int]:
    high, low = divmod(checks.integer("seed", seed, 0, _LIMIT), 2**64)
    return low, high


def stream_of(generator: Any) -> np.ndarray[Any, Any]:
    """A NumPy generator's position, as a native stream."""
    if not isinstance(getattr(generator, "bit_generator", None), np.random.PCG64):
        raise TypeError(f"np_random must be a PCG64 Generator, not {generator!r}")
    position = generator.bit_generator.state["state"]
    return np.frombuffer((position["inc"] << 128 | position["state"]).to_bytes(32, "little"), "<i8")


def move_generator(generator: np.random.Generator, stream: np.ndarray[Any, Any]) -> None:
    increment, state = divmod(int.from_bytes(stream.tobytes(), "little"), 2**128)
    bits = generator.bit_generator
    bits.state = {**bits.state, "state": {"state": state, "inc": increment}}


def generator_from(stream: np.ndarray[Any, Any]) -> np.random.Generator:
    generator = np.random.default_rng(0)
    move_generator(generator, stream)
    return generator
