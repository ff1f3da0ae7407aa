"""Carries steps between envs in one memory and a buffer in another, as a rule a host and a GPU."""

import math
from typing import Any

import numpy as np
import torch

from pyacrl.arrays import Array, Place, to_tensor
from pyacrl.rollout.buffer import RolloutBuffer

_OUTCOMES = ("rewards", "terminated", "truncated", "valid", "scores", "game_ends")


class Relay:
    """A step waits for the card once, for its actions. Outcomes cross once, when the rollout ends.

    Until then they are written to the attributes here, which are named as the buffer's are.
    """

    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    scores: Array
    game_ends: Array

    def __init__(self, place: Place, buffer: RolloutBuffer) -> None:
        """`place` is the envs'."""
        self._buffer, self._pinned = buffer, dict[str, torch.Tensor]()
        shapes = {name: getattr(buffer, name) for name in _OUTCOMES}
        rows = {name: getattr(buffer, name) for name in ("observations", "actions", "action_masks")}
        shapes |= {name: x if x is None else x[0] for name, x in rows.items()}
        for name, like in (shapes | {"fault": buffer.report[:1]}).items():
            if like is not None:
                settings: Any = {
                    "dtype": to_tensor(like).dtype,
                    "pin_memory": buffer.place.is_gpu,
                }
                self._pinned[name] = torch.zeros(like.shape, device=place.name, **settings)
        self._views: dict[str, Array] = {
            k: x if place.is_gpu else x.numpy() for k, x in self._pinned.items()
        }
        vars(self).update({name: self._views.get(name) for name in _OUTCOMES})

    @property
    def landing(self) -> Array:
        """Observations that are kept here cross with no other copy."""
        return self._views["observations"]

    def begin(self) -> None:
        self.valid[...] = True

    def send(self, name: str, t: int, row: Array) -> None:
        """One step's observations or action masks."""
        if isinstance(row, np.ndarray):
            if row is not self._views[name]:
                self._views[name][...] = row
            row = self._pinned[name]
        self._copy(getattr(self._buffer, name)[t], row)

    def fetch_actions(self, t: int) -> Array:
        """Raises for any fault that kernels have flagged."""
        buffer = self._buffer
        self._copy(self._pinned["actions"], buffer.actions[t])
        self._pinned["fault"].copy_(to_tensor(buffer.report[:1]))  # it waits
        if self._views["fault"][0] != math.inf:
            buffer.check()
        return self._views["actions"]

    def end(self) -> None:
        for name in self._pinned.keys() & _OUTCOMES:
            self._copy(getattr(self._buffer, name), self._pinned[name])

    def _copy(self, target: Array, source: Array) -> None:
        is_queued = self._buffer.place.is_gpu  # a buffer on the host is read at once
        to_tensor(target).copy_(to_tensor(source), non_blocking=is_queued)
