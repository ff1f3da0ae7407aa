"""A program's envs as a trainer steps them."""

import itertools
from typing import Any

import numpy as np

from pyacrl.arrays import FLOAT64, Array, Place
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.masks import allow_nothing
from pyacrl.envs.native.batch import NEXT_STEP, SAME_STEP, DrivenBatch


class CompiledBatch(DrivenBatch):
    """It stays on the host."""

    envs: CompiledVectorEnv
    width = widest = 256
    may_carry_on = True

    def __init__(self, envs: CompiledVectorEnv) -> None:
        super().__init__(envs)
        self.observations = envs.rows
        self.make_copy = lambda count, _, threads: CompiledBatch(
            envs.sibling(count, threads=threads or envs.threads)
        ).owned()

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        super().prepare(place, reads_masks)
        rows = self.envs.mask_rows, np.arange(self.num_envs, dtype=FLOAT64)  # each env has its own
        self.mask_table = rows if reads_masks else None

    @property
    def masks(self) -> Array | None:  # type: ignore[override]
        if self.mask_table is None:
            return None
        if (stuck := allow_nothing(self.mask_table[0], self.action_layout)).any():
            raise ValueError(f"the action mask of env {stuck.argmax()} allows no action")
        return self.mask_table[0]

    def reset(self, seed: int | None) -> None:
        self._mode = SAME_STEP
        self.envs.restart(seed)

    def rest(self, is_done: Array) -> None:
        if self.num_envs == 1:  # it will be reset before it takes another step
            self._mode = NEXT_STEP

    def resume(self) -> None:
        self.envs.program.require_current()
        super().resume()

    def edits(self) -> list[Any]:
        """By identity, since the text of a large array does not show a change."""
        return [{name: id(each) for name, each in self.envs.edits.items()}, self.time_limit]

    def follow(self, original: EnvBatch) -> None:
        if not isinstance(original, CompiledBatch):
            return
        for name, values in original.envs.edits.items():
            if self.envs.edits.get(name) is not values:
                self.envs.set_attr(
                    name, [*itertools.islice(itertools.cycle(values), self.num_envs)]
                )
                self.envs.edits[name] = values
        if self.time_limit != original.time_limit:
            self.envs.max_episode_steps = original.envs.max_episode_steps

    def task(self) -> dict[str, Any]:
        """Never None, or the episodes of one program could be loaded into another."""
        return {
            "env_id": self.name,
            "program": self.envs.program.task(),
            "max_episode_steps": self.envs.max_episode_steps,
        }
