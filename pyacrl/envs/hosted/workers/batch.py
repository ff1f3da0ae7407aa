"""Training and evaluation on our workers' shared rows."""

import operator
import secrets
import weakref

import numpy as np

from pyacrl.arrays import Array
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted.edits import Edits
from pyacrl.envs.hosted.local import stages_of
from pyacrl.envs.hosted.remote import RemoteBatch
from pyacrl.envs.hosted.workers.sharing import SharedState
from pyacrl.envs.hosted.workers.vector import WorkerEnvs


class WorkerBatch(RemoteBatch):
    envs: WorkerEnvs
    may_carry_on = True
    shared: SharedState | None = None  # if the envs were to behave as they would in this process
    _first_seed: int | None = None  # of workers that have yet to start
    _landing: Array | None = None
    _is_staggered = _is_ahead = False

    def __init__(self, envs: WorkerEnvs) -> None:
        super().__init__(envs, envs.description.name, envs, None)
        self._watch.is_learning = False  # the envs count their moves
        self._moves, self.width = envs.moves, envs.num_envs
        if envs.revive() is None:
            envs.revive = weakref.WeakMethod(self._restart_if_stopped)
        self._take_rows()

    def probe(self, seed: int) -> None:
        if self._is_stopped:
            self._first_seed = seed
        else:
            super().probe(seed)

    def resume(self) -> None:
        if self.shared and (name := self.shared.changed()):
            raise ValueError(
                f"{name} has changed, and {self.name} steps in worker processes, which cannot see "
                "that: pass vectorization_mode='sync', or change the envs with envs.set_attr"
            )
        super().resume()

    def pause(self) -> None:
        super().pause()
        self._moves = self.envs.moves

    def was_moved(self) -> bool:
        return self._moves != self.envs.moves or self._is_stopped

    def edits(self) -> list[Edits]:
        return self.envs.edits

    def follow(self, original: EnvBatch) -> None:
        self.envs.follow(original.edits())

    def rest(self, is_done: Array) -> None:
        self.envs.rows.stages[:] = stages_of(is_done)

    def land_in(self, rows: Array) -> None:
        self._landing = rows

    def stagger(self) -> Array | None:
        if any(part.start == part.stop for part in self.envs.halves[0]):
            return None
        self._is_staggered = True
        return np.r_[self.envs.halves[0]]

    @property
    def _is_stopped(self) -> bool:
        return self.envs.is_stopped and not self.envs.closed

    def _reset(self, seed: int | None) -> None:
        self.gives_masks = self.envs.restart(seed, self.reads_masks)
        self._is_ahead = False
        self._take_rows()

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        if self.ahead or self._is_ahead:
            return self._step_halves(actions, rewards, terminated, truncated)
        rows = self.envs.rows
        rows.actions[...] = actions.reshape(rows.actions.shape)
        for env, numbers in self.envs.advance(size := rewards.itemsize):
            self.tally.add(env, numbers)
        rewards[:], terminated[:] = rows.rewards[size], rows.terminated
        truncated[:] = rows.truncated
        for own, shared in self._copies:
            own[...] = shared
        return rows.finals if np.count_nonzero(truncated) else None

    def _step_halves(self, actions: Array, *outcome: Array) -> Array:
        """A half's rows are copied out before it is sent on, and so writes to them again."""
        envs, rows, endings, finals = self.envs, self.envs.rows, [], None
        if not self._is_ahead:
            self._start(0, actions)
        self._start(1, actions)
        shared = rows.rewards[4], rows.terminated, rows.truncated
        copies = [*self._copies, *zip(outcome, shared, strict=True)]
        for half, parts in enumerate(envs.halves):
            endings += envs.finish_half(half)
            for part in parts:
                for own, theirs in copies:
                    own[part] = theirs[part]
                if np.count_nonzero(rows.truncated[part]):
                    finals = self.finals
                    finals[part] = rows.finals[part]
            if half == 0:
                self._is_ahead = self.ahead is not None
                if self.ahead:
                    self._start(0, self.ahead())
        for env, numbers in sorted(endings, key=operator.itemgetter(0)):
            self.tally.add(env, numbers)
        return finals

    def _start(self, half: int, actions: Array) -> None:
        shared = self.envs.rows.actions
        actions = actions.reshape(shared.shape)
        for part in self.envs.halves[half]:
            shared[part] = actions[part]
        self.envs.start_half(half)

    def _take_rows(self) -> None:
        """Restarted workers have new ones."""
        rows = self.envs.rows
        self._copies: list[tuple[Array, Array]] = []
        self.observations = self._view(rows.observations, self._landing)
        self.masks = self._view(rows.masks) if self.reads_masks else None
        if self.envs.description.has_scores:
            self.scores, self.game_ends = self._view(rows.scores), self._view(rows.game_ends)
        if self._is_staggered:
            self.finals = np.zeros_like(rows.finals)

    def _view(self, shared: Array, memory: Array | None = None) -> Array:
        """The row itself, or once staggered, a copy that each step keeps up."""
        if not self._is_staggered:
            return shared
        own = np.empty_like(shared) if memory is None else memory
        own[...] = shared
        self._copies.append((own, shared))
        return own

    def _stop_workers(self, error: BaseException) -> None:
        self.envs.stop()

    def _start_workers(self) -> None:
        seed, self._first_seed = self._first_seed, None
        self.envs.start(secrets.randbits(30) if seed is None else seed)
        if seed is not None:  # an env may count its resets
            self.reset(seed)
