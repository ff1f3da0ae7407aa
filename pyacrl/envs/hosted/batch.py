"""What all batches that Python steps have in common."""

import abc
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyacrl.arrays import Array, Place
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.hosted import logs, statistics
from pyacrl.envs.hosted.moves import MoveWatch
from pyacrl.envs.hosted.scores import Scorer
from pyacrl.envs.tally import HostedTally

NO_MASK = (
    "the agent uses action masks, and the env gave none: "
    "it needs info['action_mask'] at each reset and step, or a method action_masks()"
)
UNEXPECTED_MASK = (
    "the env gave an action mask, but none at the training env's first reset: "
    "give one at each reset and step, or set action_masks=False"
)

_COPIES = itertools.count(1)


class HostedBatch(EnvBatch):
    tally: HostedTally
    _is_remote = False  # asking the envs anything takes their pipes

    def __init__(self, envs: Vector, name: str, origin: object, scorer: Scorer | None) -> None:
        """`origin` holds the envs' state, under any wrappers."""
        super().__init__(envs)
        self.name, self._origin, self._watch = name, origin, MoveWatch(origin)
        self._scorer, self.tally = scorer, HostedTally(self.num_envs)
        self._statistics: statistics.Statistics = {}  # as last seen: workers may die with theirs
        self._logs: set[Path] = set()
        if scorer is not None:
            self.scores, self.game_ends = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)

    def probe(self, seed: int) -> None:
        self.reset(seed)
        self.has_statistics = bool(self.statistics())

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        self.reads_masks = reads_masks

    def reset(self, seed: int | None) -> None:
        try:
            if self._scorer is not None:
                self._scorer.restart()
            self._reset(seed)
        except BaseException as error:
            self._fail(error)
            raise

    def step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        try:
            if not self._watch.is_learning:
                finals = self._step(actions, rewards, terminated, truncated)
            else:
                with self._watch.learning_from_step():
                    finals = self._step(actions, rewards, terminated, truncated)
        except BaseException as error:
            self._fail(error)
            raise
        if self.tally.counts_down:
            self.tally.advance(terminated | truncated, self.place)
        return finals

    def end_rollout(self) -> None:
        if self._is_remote and self._statistics:
            self._statistics |= statistics.read(self.envs)

    def resume(self) -> None:
        super().resume()
        if self._scorer is not None:
            self._scorer.attach()

    def pause(self) -> None:
        if self._scorer is not None:
            self._scorer.detach()
        self._watch.mark()
        super().pause()

    def was_moved(self) -> bool:
        return self._watch.was_moved()

    @property
    def identity(self) -> set[int]:
        return {id(self._origin)}

    @property
    def time_limit(self) -> int:
        return max(statistics.find(self.envs, "_max_episode_steps"), default=0) or 0

    def copy(self, count: int, seed: int, threads: int | None = None) -> EnvBatch | None:
        if (batch := super().copy(count, seed, threads)) is not None:
            statistics.name_videos_apart(batch.envs, f"copy-{next(_COPIES)}")
        return batch

    def keep_logs(self, found: set[Path]) -> None:
        self._logs |= found

    @contextlib.contextmanager
    def guarding_files(self) -> Iterator[bool]:
        with logs.hidden(self._logs):
            yield bool(self._logs)

    @contextlib.contextmanager
    def evaluating(self, learnt: dict[str, Any]) -> Iterator[None]:
        with statistics.frozen(self.envs, learnt), super().evaluating(learnt):
            yield

    def statistics(self) -> dict[str, Any]:
        if self.is_paused or not self._is_remote:
            self._statistics |= statistics.read(self.envs)
        return dict(self._statistics)

    def load_statistics(self, saved: dict[str, Any]) -> None:
        super().load_statistics(saved)
        statistics.write(self.envs, saved)
        self._statistics |= saved  # those that no wrapper takes are saved again all the same

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abc.abstractmethod
    def _step(
        self, actions: Array, rewards: Array, terminated: Array, truncated: Array
    ) -> Array: ...

    def _fail(self, error: BaseException) -> None:
        """Tidies up after an error and says where it arose. It may raise a better one."""
        error.add_note(f"while stepping {self.name}")
