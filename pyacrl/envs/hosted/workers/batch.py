"""Training and evaluation on our workers' shared rows."""

import secrets
import weakref

import numpy as np

from pyacrl.arrays import Array
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted.edits import Edits
from pyacrl.envs.hosted.remote import RemoteBatch
from pyacrl.envs.hosted.workers.vector import WorkerEnvs


class WorkerBatch(RemoteBatch):
    envs: WorkerEnvs

    def __init__(self, envs: WorkerEnvs) -> None:
        super().__init__(envs, envs.description.name, envs, None)
        self._watch.is_learning = False  # the envs count their moves
        self._moves, self.width = envs.moves, envs.num_envs
        if envs.revive() is None:
            envs.revive = weakref.WeakMethod(self._restart_if_stopped)
        self._take_rows()

    def pause(self) -> None:
        super().pause()
        self._moves = self.envs.moves

    def was_moved(self) -> bool:
        return self._moves != self.envs.moves or self._is_stopped

    def edits(self) -> list[Edits]:
        return self.envs.edits

    def follow(self, original: EnvBatch) -> None:
        self.envs.follow(original.edits())

    @property
    def _is_stopped(self) -> bool:
        return self.envs.is_stopped and not self.envs.closed

    def _reset(self, seed: int | None) -> None:
        self.gives_masks = self.envs.restart(seed, self.reads_masks)
        self._take_rows()

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        rows = self.envs.rows
        rows.actions[...] = actions.reshape(rows.actions.shape)
        for env, numbers in self.envs.advance(size := rewards.itemsize):
            self.tally.add(env, numbers)
        rewards[:], terminated[:] = rows.rewards[size], rows.terminated
        truncated[:] = rows.truncated
        return rows.finals if np.count_nonzero(truncated) else None

    def _take_rows(self) -> None:
        """Restarted workers have new ones."""
        rows = self.envs.rows
        self.observations, self.masks = rows.observations, rows.masks if self.reads_masks else None
        if self.envs.description.has_scores:
            self.scores, self.game_ends = rows.scores, rows.game_ends

    def _stop_workers(self, error: BaseException) -> None:
        self.envs.stop()

    def _start_workers(self) -> None:
        self.envs.start(secrets.randbits(30))
