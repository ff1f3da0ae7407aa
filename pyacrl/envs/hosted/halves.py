"""Two sets of ale-py's emulators that pass for one, of which the first may run a step ahead."""

from typing import Any

import numpy as np

from pyacrl.arrays import Array
from pyacrl.envs.batch import EnvBatch


class Halves:
    def __init__(self, early: Any, late: Any, middle: int, batch: EnvBatch, landing: Array) -> None:
        """The frames that `batch` steps for are put together in `landing`."""
        self._early, self._late, self._middle = early, late, middle
        self._batch, self._landing = batch, landing
        self._under_way: list[Any] = []

    def reset(self, indices: Array, seeds: Array) -> Any:
        self._drain()
        middle, is_early = self._middle, indices < self._middle
        early = self._early.reset(indices[is_early], seeds[is_early])
        late = self._late.reset(indices[~is_early] - middle, seeds[~is_early])
        self._landing[:middle], self._landing[middle:] = early[0], late[0]
        return self._frames(), self._info(early[1], late[1])

    def send(self, actions: Array, strengths: Array) -> None:
        if self._batch.is_paused:  # it is the user's step, perhaps after a rollout that failed
            self._drain()
        middle, self._strengths = self._middle, strengths
        if not self._under_way:
            self._start(self._early, actions[:middle], strengths[:middle])
        self._start(self._late, actions[middle:], strengths[middle:])

    def recv(self) -> Any:
        middle, ahead = self._middle, self._batch.ahead
        self._landing[:middle], *early = self._under_way.pop(0).recv()
        if ahead:
            self._start(self._early, ahead()[:middle], self._strengths[:middle])
        self._landing[middle:], *late = self._under_way.pop(0).recv()
        columns = map(np.concatenate, zip(early[:3], late[:3], strict=True))
        return self._frames(), *columns, self._info(early[3], late[3])

    def _start(self, half: Any, actions: Array, strengths: Array) -> None:
        half.send(actions, strengths)
        self._under_way.append(half)

    def _drain(self) -> None:
        while self._under_way:
            self._under_way.pop(0).recv()

    def _frames(self) -> Array:
        return self._landing.copy() if self._batch.is_paused else self._landing

    def _info(self, early: dict[str, Array], late: dict[str, Array]) -> dict[str, Array]:
        """Only a half in which a game has ended has "final_obs"."""
        count, middle = len(self._landing), self._middle
        info = {k: np.zeros((count, *x.shape[1:]), x.dtype) for k, x in (early | late).items()}
        for key, column in info.items():
            column[:middle], column[middle:] = early.get(key, 0), late.get(key, 0)
        info["env_id"][middle:] += middle
        return info
