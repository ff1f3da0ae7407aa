"""Native envs as a trainer steps them."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from pyacrl.arrays import FLOAT64, Array, Place
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.native.driven import AUTORESET_MODES, DrivenVectorEnv
from pyacrl.envs.native.vector import NativeVectorEnv

SAME_STEP = AUTORESET_MODES.index(AutoresetMode.SAME_STEP)
NEXT_STEP = AUTORESET_MODES.index(AutoresetMode.NEXT_STEP)
_NOT_OF_THE_TASK = ("num_envs", "device", "threads", "render_mode", "autoreset_mode")


class DrivenBatch(EnvBatch):
    """Envs that the extension steps. They reset in the same step, whatever their own mode."""

    envs: DrivenVectorEnv
    _mode = SAME_STEP

    def __init__(self, envs: DrivenVectorEnv) -> None:
        super().__init__(envs)
        self.name, self.place, self.device = envs.env_id, envs.place, envs.place.name
        self.gives_masks, self.core, self._moves = envs.has_action_masks, envs.core, -1
        self.finals, self.tally = self._new_rows(), envs.tally

    def probe(self, seed: int) -> None:
        pass

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        self.reads_masks = reads_masks
        if reads_masks and not self.gives_masks:
            raise ValueError(f"the agent uses action masks, and {self.name} has none")

    def step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        outcome = rewards, terminated, truncated
        self.core.step(self._mode, True, actions, self.observations, self.finals, *outcome)
        return self.finals if self.place.is_gpu or truncated.any() else None

    def resume(self) -> None:
        super().resume()
        self.core = self.envs.core  # a changed keyword makes a new one

    def pause(self) -> None:
        super().pause()
        self.envs.move_count += 1  # so that another agent on the same envs notices
        self._moves = self.envs.move_count

    def was_moved(self) -> bool:
        return self._moves != self.envs.move_count

    @property
    def time_limit(self) -> int:
        return max(self.envs.max_episode_steps, 0)

    def state_dict(self) -> dict[str, Any]:
        return self.envs.get_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.envs.set_state(state)

    def _new_rows(self) -> Array:
        layout = self.observation_layout
        return self.place.zeros((self.num_envs, *layout.shape), layout.dtype)


class NativeBatch(DrivenBatch):
    envs: NativeVectorEnv
    width = 4096

    def __init__(self, envs: NativeVectorEnv) -> None:
        super().__init__(envs)
        self.make_copy = lambda count, _, threads: copy_of(envs, count, threads)
        self.observations = self._new_rows()
        self._state = envs.state.T
        self._left_at = envs.place.zeros(tuple(self._state.shape), FLOAT64)

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        super().prepare(place, reads_masks)
        if reads_masks and (table := self.envs.table) is not None:
            self.mask_table = table.action_masks, self.envs.state[:, 0]

    @property
    def masks(self) -> Array | None:  # type: ignore[override]
        return None if self.mask_table is None else self.envs.action_masks()

    def masks_at(self, observations: Array) -> Array | None:
        if self.mask_table is None or not self.observation_layout.choices:
            return None
        return self.mask_table[0][observations]  # the observation is the table's state

    def reset(self, seed: int | None) -> None:
        self.observations[:] = self.envs.reset(seed=seed)[0]

    def pause(self) -> None:
        super().pause()
        self._left_at[...] = self._state

    def was_moved(self) -> bool:
        """A state that was only written to is taken up as it is."""
        if super().was_moved():
            return True
        if not self.envs.closed and _differ(self._state, self._left_at):
            self.observations[:] = self.envs.observe()
        return False

    def edits(self) -> list[Any]:
        return [self.envs.keywords, self.envs.max_episode_steps]

    def follow(self, original: EnvBatch) -> None:
        if (edits := original.edits()) and repr(edits) != repr(self.edits()):
            if repr(edits[0]) != repr(self.envs.keywords):
                self.envs.set_keywords(**edits[0])
            self.envs.max_episode_steps = edits[1]

    def task(self) -> dict[str, Any]:
        return task_of(self.envs)


def copy_of(envs: NativeVectorEnv, count: int, threads: int | None, **changes: Any) -> NativeBatch:
    return NativeBatch(envs.sibling(count, threads=threads or envs.threads, **changes)).owned()


def _differ(a: Array, b: Array) -> bool:
    return a.tobytes() != b.tobytes() if isinstance(a, np.ndarray) else not a.equal(b)


def task_of(envs: NativeVectorEnv) -> dict[str, Any]:
    return {key: value for key, value in envs.settings().items() if key not in _NOT_OF_THE_TASK}
