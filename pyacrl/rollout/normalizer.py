"""Running moments of observations and of discounted returns, and the scales that follow."""

import threading
from collections.abc import Callable

import numpy as np

from pyacrl.arrays import FLOAT32, FLOAT64, Array, Place, copy_arrays, to_numpy
from pyacrl.networks.encoding import Encoding
from pyacrl.spaces import Layout

Add = Callable[[Array], None]  # merges a rollout into the moments that it is given


class Normalizer:
    """Moments are a count, then means, then variances. What is not normalised has None."""

    def __init__(
        self, layout: Layout, place: Place, threads: int, observations: bool, rewards: bool
    ) -> None:
        self.observation_moments = self.observation_scale = None
        self.return_moments = self.reward_scale = None
        if observations and not layout.is_binary:
            ones = np.ones(layout.size)
            self.observation_moments = place.cast(np.r_[0, 0 * ones, ones], FLOAT64, "moments")
            self.observation_scale = place.cast(ones, FLOAT64, "scale")
        if rewards:
            self.return_moments = place.zeros(3, FLOAT64)
            self.reward_scale = place.cast([1], FLOAT32, "scale")
        self.encoding = Encoding(
            layout, place, threads, self.observation_moments, self.observation_scale
        )
        self.is_frozen = False
        # In a data-parallel job: from this rank's moments to a row of them for each rank.
        self.gather: Callable[[Array], Array] | None = None
        self._place, self._lock = place, threading.Lock()  # A3C's workers take turns

    @property
    def arrays(self) -> dict[str, Array]:
        names = "observation_moments", "observation_scale", "return_moments", "reward_scale"
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def update_observations(self, add: Add) -> None:
        if self.observation_moments is not None and not self.is_frozen:
            with self._lock:
                self._update(self.observation_moments, add)
                rescale = self._place.backend.rescale_observations
                rescale(self.observation_moments, self.observation_scale)

    def update_rewards(self, add: Add) -> None:
        """`add` is called in any case, with None if there is nothing to merge into."""
        if self.return_moments is None or self.is_frozen:
            return add(None)
        with self._lock:
            self._update(self.return_moments, add)
            self._place.backend.rescale_rewards(self.return_moments, self.reward_scale)

    def state_dict(self) -> dict[str, Array]:
        with self._lock:
            return {name: to_numpy(array).copy() for name, array in self.arrays.items()}

    def load_state_dict(self, state: dict[str, Array]) -> None:
        copy_arrays(self.arrays, state)

    def _update(self, moments: Array, add: Add) -> None:
        if self.gather is None:
            return add(moments)
        own = self._place.zeros(len(moments), FLOAT64)
        add(own)
        table = to_numpy(self.gather(own))
        if table[:, 0].any():
            merged = merge(np.vstack([to_numpy(moments), table]))
            moments[:] = self._place.cast(merged, FLOAT64, "moments")


def merge(table: Array) -> Array:
    """The moments of all the data, from a row of moments for each part of it."""
    counts, (means, variances) = table[:, :1], np.hsplit(table[:, 1:], 2)
    shares = counts / counts.sum()
    mean = (shares * means).sum(0)
    return np.r_[counts.sum(), mean, (shares * (variances + (means - mean) ** 2)).sum(0)]
