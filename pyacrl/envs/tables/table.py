"""A finite MDP as arrays. `make_vec` runs it, and `pyacrl.envs.planning` solves it."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, HOST

NumpyArray = np.ndarray[Any, Any]

_INT32 = np.dtype(np.int32)


class Table:
    """A finite Markov decision process, given as arrays.

    `pyacrl.make_vec` runs it natively, and `pyacrl.envs.planning` solves it exactly.

    Args:
        probabilities: `[states, actions, outcomes]`. Action a in state s has outcome k with
            `probabilities[s, a, k]`.
        start: `[states]`, the probability that an episode begins in each.
        rewards: What each outcome pays. It is one number, or has the same three axes as
            `probabilities`, of which any may have length 1.
        terminated: Whether each outcome ends the episode, in the same form.
        next_states: Where each outcome leads, in the same form. By default, outcome k leads to
            state k.
        features: `[states, size]`, each state's observation. By default that is its index.
        action_masks: `[states, actions]`, True for the actions that are allowed.
        name: What to call the env in messages.
    """

    def __init__(
        self,
        probabilities: ArrayLike,
        *,
        start: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike = False,
        next_states: ArrayLike | None = None,
        features: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        name: str = "Table",
    ) -> None:
        self.name = str(name)
        shape = HOST.cast(probabilities, FLOAT64, "probabilities").shape
        if len(shape) != 3 or 0 in shape:
            raise ValueError(f"probabilities must be [states, actions, outcomes], not {shape}")
        self.states, self.actions, self.outcomes = shape
        self.probabilities = distributions("probabilities", probabilities, shape)
        self.start = distributions("start", start, shape[:1])
        self.rewards = _per_outcome("rewards", rewards, FLOAT64, shape)
        self.terminated = _per_outcome("terminated", terminated, BOOL, shape)

        if next_states is None:
            if self.outcomes != self.states:
                raise ValueError("without next_states, probabilities needs an outcome per state")
            next_states = np.arange(self.states).reshape(1, 1, -1)
        self.next_states = _per_outcome("next_states", next_states, _INT32, shape)
        is_outside = (self.next_states < 0) | (self.next_states >= self.states)
        _refuse_any(is_outside, "next_states", f"is outside 0 to {self.states - 1}")

        self.features = self.action_masks = None
        if features is not None:
            size = HOST.cast(features, FLOAT32, "features").shape
            if len(size) != 2 or size[1] == 0:
                raise ValueError(f"features must be [states, size], not {size}")
            self.features = _frozen("features", features, FLOAT32, (self.states, size[1]))
        if action_masks is not None:
            self.action_masks = _frozen("action_masks", action_masks, BOOL, shape[:2])
            _refuse_any(~self.action_masks.any(1), "action_masks", "allows no action")

    @classmethod
    def from_transitions(cls, transitions: Any, **others: Any) -> Self:
        """Makes a table from nested lists, in the form of the `P` of Gymnasium's toy text envs.

        Args:
            transitions: `transitions[s][a]` lists the outcomes of action a in state s, each as
                `(probability, next state, reward, terminated)`.
            **others: The constructor's other keywords, of which `start` is required.
        """
        try:
            rows = [transitions[s] for s in range(len(transitions))]
            lists = [[list(row[a]) for a in range(len(row))] for row in rows]
            width = max(len(each) for row in lists for each in row)
            padded = [
                [each + [(0, 0, 0, 0)] * (width - len(each)) for each in row] for row in lists
            ]
            probabilities, next_states, rewards, terminated = np.array(padded).transpose(3, 0, 1, 2)
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                "transitions[s][a] must list (probability, next state, reward, terminated), "
                "for each state and action from 0 up"
            ) from None
        return cls(
            probabilities, next_states=next_states, rewards=rewards, terminated=terminated, **others
        )

    def settings(self) -> dict[str, Any]:
        """Gives the constructor's arguments, as data for JSON."""
        names = "probabilities start rewards terminated next_states features action_masks name"
        return {name: np.asarray(getattr(self, name)).tolist() for name in names.split()}

    def __repr__(self) -> str:
        return f"Table({self.name}, states={self.states}, actions={self.actions})"


def distributions(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NumpyArray:
    """Checks that the last axis holds probabilities."""
    array = _frozen(name, values, FLOAT64, shape)
    _refuse_any(array < 0, name, "is negative")
    _refuse_any(abs(array.sum(-1) - 1) > 1e-6, name, "does not sum to 1")
    return array


def thresholds(probabilities: NumpyArray) -> NumpyArray:
    """Running sums. The last possible outcome takes whatever rounding leaves over."""
    sums = np.cumsum(probabilities, -1)
    return np.where(sums == sums[..., -1:], np.inf, sums)


def _per_outcome(
    name: str, values: ArrayLike, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NumpyArray:
    array = HOST.cast(values, dtype, name)
    # NumPy would line [states, actions] up with the last two axes.
    if array.ndim in (0, 3) and all(n in (1, m) for n, m in zip(array.shape, shape, strict=False)):
        array = np.broadcast_to(array, shape)
    return _frozen(name, array, dtype, shape)


def _frozen(
    name: str, values: ArrayLike, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NumpyArray:
    array: NumpyArray = HOST.cast(values, dtype, name).copy()
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    _refuse_any(~(abs(array) <= np.finfo(np.float32).max), name, "is not a finite float32")
    array.flags.writeable = False
    return array


def _refuse_any(is_bad: NumpyArray | np.bool_, name: str, problem: str) -> None:
    if is_bad.any():
        raise ValueError(f"{name}{np.argwhere(is_bad)[0].tolist() or ''} {problem}")
