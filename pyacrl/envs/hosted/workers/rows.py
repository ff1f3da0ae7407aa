"""The arrays that the caller and its workers share."""

import contextlib
import math
import mmap
import os
import tempfile
from typing import IO, Any

import numpy as np

from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, Array, Shape
from pyacrl.spaces import Layout

# Orders. To step all envs, one is the size of a reward in bytes.
MESSAGE = 0  # to read the pipe
HALF = 1  # to step the half whose turn it is, with rewards of float32


def halves(span: range) -> tuple[slice, slice]:
    middle = span.start + len(span) // 2
    return slice(span.start, middle), slice(middle, span.stop)


def nameless_file() -> IO[bytes]:
    """With no name, its memory goes with the last process that holds it, however that ends."""
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("pyacrl-workers"), "r+b")
    return tempfile.TemporaryFile()


class Rows:
    def __init__(self, file: int, count: int, observation: Layout, action: Layout) -> None:
        self._file, self._end = file, 0
        self.order = self._map((1,), np.dtype(np.uint8)).data
        self.has_failed = self._map((1,), BOOL).data  # then a pipe tells how
        self.actions = self._map((count, *action.shape), action.dtype)
        self.observations, self.finals = self._map(
            (2, count, *observation.shape), observation.dtype
        )
        self.rewards = {x.itemsize: self._map((count,), x) for x in (FLOAT32, FLOAT64)}
        self.terminated, self.truncated, self.game_ends = self._map((3, count), BOOL)
        # Set at the first env that a worker has stepped, if it has sent any endings' numbers.
        self.has_endings = self._map((count,), BOOL).data
        self.stages = self._map((count,), np.dtype(np.uint8))  # `LocalBatch`'s
        self.scores = self._map((count,), FLOAT64)
        self.masks = self._map((count, action.choices), BOOL)

    def _map(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        pages = math.prod(shape) * dtype.itemsize // mmap.ALLOCATIONGRANULARITY + 1
        start, self._end = self._end, self._end + pages * mmap.ALLOCATIONGRANULARITY
        if os.fstat(self._file).st_size < self._end:
            os.ftruncate(self._file, self._end)
        return np.ndarray(shape, dtype, mmap.mmap(self._file, self._end - start, offset=start))
