"""What all batches that Python steps have in common."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

from pyacrl.arrays import Array, Place
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.hosted import statistics
from pyacrl.envs.hosted.moves import MoveWatch

NO_MASK = (
    "the agent uses action masks, and the env gave none: "
    "it needs info['action_mask'] at each reset and step, or a method action_masks()"
)
UNEXPECTED_MASK = (
    "the env gave an action mask, but none at the training env's first reset: "
    "give one at each reset and step, or set action_masks=False"
)


class HostedBatch(EnvBatch):
    def __init__(self, envs: Vector, name: str, origin: object) -> None:
        """`origin` holds the envs' state, under any wrappers."""
        super().__init__(envs)
        self.name, self._origin, self._watch = name, origin, MoveWatch(origin)
        self._wanted_place = self.place

    def probe(self, seed: int) -> None:
        self.reset(seed)

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        self._wanted_place, self.reads_masks = place, reads_masks

    def reset(self, seed: int | None) -> None:
        try:
            self._reset(seed)
        except BaseException as error:
            self._fail(error)
            raise

    def step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        try:
            if not self._watch.is_learning:
                return self._step(actions, rewards, terminated, truncated)
            with self._watch.learning_from_step():
                return self._step(actions, rewards, terminated, truncated)
        except BaseException as error:
            self._fail(error)
            raise

    def pause(self) -> None:
        self._watch.mark()

    def was_moved(self) -> bool:
        return self._watch.was_moved()

    @property
    def identity(self) -> set[int]:
        return {id(self._origin)}

    @contextlib.contextmanager
    def evaluating(self, trained_on: EnvBatch) -> Iterator[None]:
        with statistics.frozen(self.envs, trained_on.statistics()), super().evaluating(trained_on):
            yield

    def statistics(self) -> dict[str, Any]:
        return statistics.read(self.envs)

    def load_statistics(self, saved: dict[str, Any]) -> None:
        statistics.write(self.envs, saved)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abc.abstractmethod
    def _step(
        self, actions: Array, rewards: Array, terminated: Array, truncated: Array
    ) -> Array: ...

    def _fail(self, error: BaseException) -> None:
        """Tidies up after an error and says where it arose. It may raise a better one."""
        error.add_note(f"while stepping {self.name}")
