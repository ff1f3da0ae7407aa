"""Runs a policy without gradients, by either engine. Observations are as a buffer stores them."""

from typing import Any

import torch
from torch import nn

from pyacrl.arrays import FLOAT32, Array
from pyacrl.networks.protocol import Outputs, run_policy
from pyacrl.rollout.buffer import RolloutBuffer

Memory = tuple[Array, Array]  # each env's recurrent state, and whether its episode starts now


def travels_raw(buffer: RolloutBuffer, device: torch.device) -> bool:
    """Whether observations are bytes that should reach another device before they become floats."""
    is_elsewhere = not buffer.place.is_gpu and device.type != "cpu"
    is_bytes = buffer.observation_layout.dtype.itemsize == 1
    return is_elsewhere and is_bytes and not buffer.normalizes_observations


class TorchActor:
    def __init__(
        self,
        policy: nn.Module,
        buffer: RolloutBuffer,
        device: torch.device,
        precision: str,
        has_critic: bool = True,
    ) -> None:
        self._policy, self._buffer = policy, buffer
        self._device, self._precision = device, precision
        self._has_critic = has_critic

    def prepare(self) -> None:
        """Call before acting, whenever the module may have been touched."""
        self._policy.eval()

    def act(self, t: int) -> None:
        """Fills row t of actions, log_probs and values from that row's observations."""
        self._record(t, self._run(self._buffer.observations[t]))

    def outputs(
        self, observations: Array, memory: Memory | None = None
    ) -> tuple[Array, Array | None, torch.Tensor | None]:
        """Logits and None, or means and log standard deviations. Then any recurrent state."""
        outputs, log_stds, _, state = self._run(observations, memory)
        return self._stored(outputs), None if log_stds is None else self._stored(log_stds), state

    def values(
        self,
        observations: Array,
        out: Array,
        needed: Array | None = None,
        memory: Memory | None = None,
    ) -> None:
        out[:] = self._stored(self._run(observations, memory).values)

    def value_last(self, observations: Array) -> None:
        """Fills last_values from the observations that follow the rollout."""
        self.values(observations, self._buffer.last_values)

    def _record(self, t: int, outputs: Outputs) -> None:
        buffer, log_stds = self._buffer, outputs.log_stds
        if log_stds is not None:
            log_stds = self._stored(log_stds.expand_as(outputs.actions))
        buffer.core.sample(t, self._stored(outputs.actions), log_stds)
        buffer.values[t] = self._stored(outputs.values)

    def _run(self, observations: Array, memory: Memory | None = None) -> Outputs:
        buffer, device = self._buffer, self._device
        if not travels_raw(buffer, device):
            observations = buffer.encode(observations)
        features = torch.as_tensor(observations, device=device).float()
        if memory is not None:
            state, starts = (torch.as_tensor(each, device=device) for each in memory)
            memory = state, starts.unsqueeze(0)
        with torch.no_grad():
            return run_policy(
                self._policy,
                features,
                buffer.action_layout,
                self._precision,
                self._has_critic,
                memory,
            )

    def _stored(self, tensor: torch.Tensor) -> Array:
        return self._buffer.place.cast(tensor, FLOAT32, "the policy's output")


class RecurrentActor(TorchActor):
    """Carries each env's state in the buffer, and notes it there where each sequence begins."""

    def act(self, t: int) -> None:
        buffer, state = self._buffer, self._buffer.arrays["recurrent_state"]
        if t:
            self._follow(t - 1)
        starts = buffer.episode_starts[t] = ~buffer.arrays["is_mid_episode"]
        if t % buffer.sequence_length == 0:
            buffer.sequence_states[t // buffer.sequence_length] = state
        outputs = self._run(buffer.observations[t], (state, starts))
        self._record(t, outputs)
        assert outputs.state is not None
        state[...] = self._stored(outputs.state)
        buffer.arrays["is_mid_episode"][...] = True  # so a final observation is valued with it

    def values(
        self,
        observations: Array,
        out: Array,
        needed: Array | None = None,
        memory: Memory | None = None,
    ) -> None:
        arrays = self._buffer.arrays
        memory = memory or (arrays["recurrent_state"], ~arrays["is_mid_episode"])
        super().values(observations, out, needed, memory)

    def value_last(self, observations: Array) -> None:
        self._follow(self._buffer.n_steps - 1)
        super().value_last(observations)

    def _follow(self, t: int) -> None:
        buffer = self._buffer
        ended = buffer.terminated[t] | buffer.truncated[t]
        buffer.arrays["is_mid_episode"][...] = buffer.valid[t] & ~ended


class FusedActor:
    def __init__(self, network: Any, log_std: torch.Tensor | None, buffer: RolloutBuffer) -> None:
        self.network, self._log_std, self._buffer = network, log_std, buffer

    def prepare(self) -> None:
        self.network.refresh()

    def act(self, t: int) -> None:
        self._buffer.core.act(self.network, t)

    def outputs(
        self, observations: Array, memory: Memory | None = None
    ) -> tuple[Array, Array | None, None]:
        shape = (len(observations), self._buffer.action_layout.width)
        outputs = self._buffer.place.empty(shape, FLOAT32)
        self.network.forward(observations, outputs, None, None)
        return outputs, self._log_std, None

    def values(
        self,
        observations: Array,
        out: Array,
        needed: Array | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.network.forward(observations, None, out, needed)

    def value_last(self, observations: Array) -> None:
        self.values(observations, self._buffer.last_values)


Actor = TorchActor | FusedActor
