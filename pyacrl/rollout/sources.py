"""Steps envs with the actions in a buffer's row, and writes the outcome beside them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from pyacrl.arrays import BOOL, HOST, Array, to_numpy
from pyacrl.envs.opening import Vector, autoreset_mode
from pyacrl.envs.vector import AUTORESET_MODES, NativeVectorEnv
from pyacrl.rollout.buffer import RolloutBuffer

_SAME_STEP = AUTORESET_MODES.index(AutoresetMode.SAME_STEP)


def to_env_actions(actions: np.ndarray[Any, Any], space: spaces.Space[Any]) -> Array:
    """A batch of a policy's actions as the env takes them: clipped to a Box, or from `start`."""
    if isinstance(space, spaces.Box):
        shaped = actions.reshape(len(actions), *space.shape)
        return np.minimum(np.maximum(shaped, space.low), space.high).astype(space.dtype, copy=False)
    assert isinstance(space, spaces.Discrete)
    return (actions + space.start).astype(space.dtype, copy=False)


class NativeSource:
    """Native envs on the buffer's own device. They reset in the same step, whatever their mode."""

    has_gaps = False

    def __init__(self, envs: NativeVectorEnv, buffer: RolloutBuffer) -> None:
        self.envs, self._buffer = envs, buffer
        layout = buffer.observation_layout
        self.observations = envs.place.zeros((envs.num_envs, *layout.shape), layout.dtype)
        self.final_observations = envs.place.zeros(self.observations.shape, layout.dtype)

    def reset(self, seed: int | None) -> None:
        self.observations[:] = self.envs.reset(seed=seed)[0]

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

    def __init__(self, envs: Vector, buffer: RolloutBuffer) -> None:
        self.envs, self._buffer = envs, buffer
        self._mode = autoreset_mode(envs)
        self.has_gaps = self._mode is AutoresetMode.NEXT_STEP
        self._ended = np.zeros(envs.num_envs, bool)
        self.observations: Array = None

    def reset(self, seed: int | None) -> None:
        self.observations = self._buffer.as_row("observations", self.envs.reset(seed=seed)[0])
        self._ended[:] = False

    def step(self, t: int) -> Array | None:
        buffer, envs = self._buffer, self.envs
        if t == 0:  # or the audit would find the last rollout's faults in rows not yet stepped
            buffer.rewards[...], buffer.truncated[...] = 0, False
        buffer.core.audit(t, False)  # no env is sent the answer to a NaN
        buffer.check()
        actions = to_env_actions(to_numpy(buffer.actions[t]), envs.single_action_space)
        observations, rewards, terminated, truncated, info = envs.step(actions)

        terminated = HOST.convert(terminated, BOOL, (envs.num_envs,), "terminated").reshape(-1)
        truncated = HOST.convert(truncated, BOOL, (envs.num_envs,), "truncated").reshape(-1)
        outcome = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        buffer.core.write(t, None, None, *(buffer.as_row(*item) for item in outcome.items()))
        if self.has_gaps and self._ended.any():
            buffer.valid[t] = buffer.as_row("valid", ~self._ended)  # those only reset
            buffer.has_gaps = True
        self._ended = terminated | truncated

        final = self._final(observations, truncated, info) if truncated.any() else None
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            observations = envs.reset(options={"reset_mask": self._ended.copy()})[0]
        self.observations = buffer.as_row("observations", observations)
        return final

    def _final(self, observations: Any, truncated: Array, info: dict[str, Any]) -> Array:
        final = to_numpy(observations, "observations").copy()  # the env may reuse its array
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise ValueError("an episode was truncated, but info has no 'final_obs'")
            for env in np.flatnonzero(truncated):
                final[env] = to_numpy(info["final_obs"][env], "final_obs")
        return self._buffer.as_row("observations", final)


Source = NativeSource | VectorSource


def source_for(envs: Vector, buffer: RolloutBuffer) -> Source:
    # A subclass or a renderer may rely on `step` being called.
    if (
        type(envs) is NativeVectorEnv
        and envs.place.name == buffer.place.name
        and not envs.render_mode
    ):
        return NativeSource(envs, buffer)
    return VectorSource(envs, buffer)
