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

MESSAGE = 0  # the order to read the pipe. To step, it is the size of a reward in bytes.


def nameless_file() -> IO[bytes]:
    """With no name, its memory goes with the last process that holds it, however that ends."""
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("pyacrl-workers"), "r+b")
    return tempfile.TemporaryFile()


class Rows:
    def __init__(self, file: int, count: int, observation: Layout, action: Layout) -> None:
        self._file, self._end = file, 0
        self.order = self._map((1,), np.dtype(np.uint8)).data
        self.actions = self._map((count, *action.shape), action.dtype)
        self.observations, self.finals = self._map(
            (2, count, *observation.shape), observation.dtype
        )
        self.rewards = {x.itemsize: self._map((count,), x) for x in (FLOAT32, FLOAT64)}
        self.terminated, self.truncated, self.game_ends = self._map((3, count), BOOL)
        self.has_endings = self._map((count,), BOOL).data  # at a worker's first env: see its pipe
        self.scores = self._map((count,), FLOAT64)
        self.masks = self._map((count, action.choices), BOOL)

    def _map(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        pages = math.prod(shape) * dtype.itemsize // mmap.ALLOCATIONGRANULARITY + 1
        start, self._end = self._end, self._end + pages * mmap.ALLOCATIONGRANULARITY
        if os.fstat(self._file).st_size < self._end:
            os.ftruncate(self._file, self._end)
        return np.ndarray(shape, dtype, mmap.mmap(self._file, self._end - start, offset=start))
