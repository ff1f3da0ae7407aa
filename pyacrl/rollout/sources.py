"""Steps envs with the actions in a buffer's row, and writes the outcome beside them."""

import math

from gymnasium.vector import AutoresetMode

from pyacrl.arrays import Array
from pyacrl.envs.native.vector import AUTORESET_MODES, NativeVectorEnv
from pyacrl.envs.opening import Vector
from pyacrl.envs.stepping import LocalStepper, stepper_for
from pyacrl.rollout.buffer import RolloutBuffer

_SAME_STEP = AUTORESET_MODES.index(AutoresetMode.SAME_STEP)


class NativeSource:
    """Native envs on the buffer's own device. They reset in the same step, whatever their mode."""

    has_gaps = False

    def __init__(self, envs: NativeVectorEnv, buffer: RolloutBuffer) -> None:
        self.envs, self._buffer = envs, buffer
        layout = buffer.observation_layout
        self.observations = envs.place.zeros((envs.num_envs, *layout.shape), layout.dtype)
        self.final_observations = envs.place.zeros(self.observations.shape, layout.dtype)
        if buffer.is_masked and envs.table is not None:
            buffer.look_up_masks(envs.table.action_masks, envs.state[:, 0])

    def reset(self, seed: int | None) -> None:
        self.observations[:] = self.envs.reset(seed=seed)[0]

    def observe(self, t: int) -> None:
        """Writes what the policy needs in order to act into row t."""
        self._buffer.core.write(t, self.observations)

    def step(self, t: int) -> Array | None:
        """Returns the last observations of truncated episodes, or None if there surely are none."""
        buffer = self._buffer
        truncated = buffer.truncated[t]
        self.envs.core.step(
            *(_SAME_STEP, True, buffer.actions[t], self.observations, self.final_observations),
            *(buffer.rewards[t], buffer.terminated[t], truncated),
        )
        return self.final_observations if buffer.place.is_gpu or truncated.any() else None


class VectorSource:
    """Any Gymnasium vector env, in any autoreset mode."""

    def __init__(self, envs: Vector, buffer: RolloutBuffer, ignores_masks: bool) -> None:
        self.envs, self._buffer = envs, buffer
        is_masked = buffer.is_masked or (False if ignores_masks else None)
        self._stepper = stepper_for(envs, is_masked, buffer.place)
        self.has_gaps = self._stepper.mode is AutoresetMode.NEXT_STEP
        self._needs_moving = buffer.place.is_gpu and isinstance(self._stepper, LocalStepper)

    @property
    def observations(self) -> Array:
        return self._placed(self._stepper.observations)

    def reset(self, seed: int | None) -> None:
        self._stepper.reset(seed)

    def observe(self, t: int) -> None:
        buffer, masks = self._buffer, self._stepper.masks
        buffer.core.write(t, self.observations)
        if masks is not None:
            buffer.action_masks[t] = buffer.as_row("action_masks", masks)

    def step(self, t: int) -> Array | None:
        buffer, stepper = self._buffer, self._stepper
        if t == 0:  # or the audit would find the last rollout's faults in rows not yet stepped
            buffer.rewards[...], buffer.truncated[...] = 0, False
        if not stepper.stays_on_device:
            buffer.core.audit(t, False)  # no env is sent the answer to a NaN
            buffer.check()
        stepper.step(buffer.actions[t])

        outcome: tuple[Array, ...] = stepper.rewards, stepper.terminated, stepper.truncated
        if buffer.place.is_gpu:
            outcome = tuple(map(buffer.as_row, ("rewards", "terminated", "truncated"), outcome))
        buffer.core.write(t, None, None, *outcome)
        if stepper.fillers is not None:
            buffer.valid[t] = buffer.as_row("valid", ~stepper.fillers)
            buffer.has_gaps = True
        if stepper.final is not None:
            return self._placed(stepper.final)
        if stepper.stays_on_device:
            buffer.final_values[t].fill_(math.nan)  # so that a truncation is flagged
        return None

    def _placed(self, observations: Array) -> Array:
        if self._needs_moving:
            return self._buffer.as_row("observations", observations)
        return observations


Source = NativeSource | VectorSource


def source_for(envs: Vector, buffer: RolloutBuffer, ignores_masks: bool) -> Source:
    # A subclass or a renderer may rely on `step` being called.
    if (
        type(envs) is NativeVectorEnv
        and envs.place.name == buffer.place.name
        and not envs.render_mode
    ):
        return NativeSource(envs, buffer)
    return VectorSource(envs, buffer, ignores_masks)
