"""Running moments of observations and of discounted returns, and the scales that follow."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from pyacrl.arrays import FLOAT32, FLOAT64, Array, Place, copy_arrays, to_numpy
from pyacrl.networks.encoding import Encoding
from pyacrl.spaces import Layout

Add = Callable[[Array], None]  # merges a rollout into the moments that it is given


class Normalizer:
    """An agent's running statistics of observations and rewards: `agent.normalizer`.

    Training updates them by itself. Use these methods to set them from data of your own, or to
    hold them still.
    """

    def __init__(
        self, layout: Layout, place: Place, threads: int, observations: bool, rewards: bool
    ) -> None:
        # Moments are a count, then means, then variances. What is not normalised has None.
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
        self.frozen = {"observations": False, "rewards": False}
        # Gives the function to tell of the user's changes, for as long as its owner lives.
        self.on_edit: Callable[[], Callable[[], None] | None] = lambda: None
        # In a data-parallel job: from this rank's moments to a row of them for each rank.
        self.gather: Callable[[Array], Array] | None = None
        self._place, self._lock = place, threading.Lock()  # A3C's workers take turns

    @property
    def arrays(self) -> dict[str, Array]:
        names = "observation_moments", "observation_scale", "return_moments", "reward_scale"
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    @property
    def is_fitted(self) -> bool:
        """Whether it has seen any observations."""
        return self.observation_moments is not None and bool(self.observation_moments[0])

    def __call__(self, observations: Any) -> Array:
        """Turns a batch of observations, as the env gives them, into what the network reads."""
        return self.encoding(self._stored(observations))

    def fit(self, observations: Any) -> Self:
        """Replaces the statistics of observations with those of this batch, and returns itself.

        A feature that never varies in the batch is shifted, but not scaled.
        """
        moments = self._require("observations", self.observation_moments)
        if not len(stored := self._stored(observations)):
            raise ValueError("there are no observations to fit")
        rows = stored.reshape(len(stored), -1)
        if len(bad := np.argwhere(~np.isfinite(rows))):
            raise ValueError(f"observation {bad[0, 0]} is not finite")
        mean, variance = rows.mean(0, FLOAT64), rows.var(0, FLOAT64)
        variance[(rows == rows[0]).all(0)] = 1  # or its first change would hit the clip
        with self._lock:
            moments[:] = self._place.cast(np.r_[len(rows), mean, variance], FLOAT64, "moments")
            self._place.backend.rescale_observations(moments, self.observation_scale)
        return self._edited()

    def freeze(self, rewards: bool = False) -> Self:
        """Stops training from updating the statistics of observations, and returns itself.

        Args:
            rewards: Hold the scale of rewards still too.
        """
        if rewards:
            self._require("rewards", self.return_moments)
        else:
            self._require("observations", self.observation_moments)
        self.frozen.update(observations=True, rewards=bool(rewards))
        return self._edited()

    def unfreeze(self) -> Self:
        """Lets training update all the statistics again, and returns itself."""
        self.frozen.update(observations=False, rewards=False)
        return self._edited()

    def copy_from(self, other: "Normalizer") -> Self:
        """Takes the statistics of another agent's or policy's normaliser, and returns itself.

        Those of rewards are taken only if both normalise rewards.
        """
        if not isinstance(other, Normalizer):
            raise TypeError(f"copy_from takes a normaliser such as agent.normalizer, not {other!r}")
        theirs, shapes = other.state_dict(), [x.encoding.layout.shape for x in (other, self)]
        if "observation_moments" in theirs:
            self._require("observations", self.observation_moments)
            if shapes[0] != shapes[1]:
                raise ValueError("those statistics are for the shape {}, not {}".format(*shapes))
        elif self.observation_moments is not None or not theirs.keys() & self.arrays:
            raise ValueError("that normaliser lacks the statistics that this one keeps")
        self.take(theirs)
        return self._edited()

    def take(self, state: dict[str, Array]) -> None:
        """Those of its arrays that `state` has."""
        own = {name: array for name, array in self.arrays.items() if name in state}
        with self._lock:
            copy_arrays(own, {name: state[name] for name in own})

    def update_observations(self, add: Add) -> None:
        if self.observation_moments is not None and not self.frozen["observations"]:
            with self._lock:
                self._update(self.observation_moments, add)
                rescale = self._place.backend.rescale_observations
                rescale(self.observation_moments, self.observation_scale)

    def update_rewards(self, add: Add) -> None:
        """`add` is called in any case, with None if there is nothing to merge into."""
        if self.return_moments is None or self.frozen["rewards"]:
            return add(None)
        with self._lock:
            self._update(self.return_moments, add)
            self._place.backend.rescale_rewards(self.return_moments, self.reward_scale)

    def state_dict(self) -> dict[str, Array]:
        with self._lock:
            return {name: to_numpy(array).copy() for name, array in self.arrays.items()}

    def load_state_dict(self, state: dict[str, Array]) -> None:
        copy_arrays(self.arrays, state)

    def _stored(self, observations: Any) -> Array:
        layout = self.encoding.layout
        first = layout.parts[0].find(observations) if layout.parts else observations
        return layout.stored(observations, to_numpy(first, "observations").shape[:1] or (1,))

    def _require(self, what: str, moments: Array) -> Array:
        if moments is None:
            if what == "observations" and self.encoding.layout.is_binary:
                raise ValueError("discrete observations are one-hot encoded, and not normalised")
            raise ValueError(f"{what} are not normalised: pass the agent normalize_{what}=True")
        return moments

    def _edited(self) -> Self:
        if tell := self.on_edit():
            tell()
        return self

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
