"""Runs a policy without gradients, by either engine. Observations are as a buffer stores them."""

from typing import Any

import torch
from torch import nn

from pyacrl.arrays import FLOAT32, Array
from pyacrl.networks.protocol import Outputs, run_policy
from pyacrl.rollout.buffer import RolloutBuffer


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
        buffer = self._buffer
        outputs, log_stds, values = self._run(buffer.observations[t])
        if log_stds is not None:
            log_stds = self._stored(log_stds.expand_as(outputs))
        buffer.core.sample(t, self._stored(outputs), log_stds)
        buffer.values[t] = self._stored(values)

    def outputs(self, observations: Array) -> tuple[Array, Array | None]:
        """Logits and None, or means and log standard deviations."""
        outputs, log_stds, _ = self._run(observations)
        return self._stored(outputs), None if log_stds is None else self._stored(log_stds)

    def values(self, observations: Array, out: Array, needed: Array | None = None) -> None:
        out[:] = self._stored(self._run(observations).values)

    def _run(self, observations: Array) -> Outputs:
        features = torch.as_tensor(self._buffer.encode(observations), device=self._device)
        with torch.no_grad():
            return run_policy(
                self._policy,
                features,
                self._buffer.action_layout,
                self._precision,
                self._has_critic,
            )

    def _stored(self, tensor: torch.Tensor) -> Array:
        return self._buffer.place.cast(tensor, FLOAT32, "the policy's output")


class FusedActor:
    def __init__(self, mlp: Any, log_std: torch.Tensor | None, buffer: RolloutBuffer) -> None:
        self.mlp, self._log_std, self._buffer = mlp, log_std, buffer

    def prepare(self) -> None:
        self.mlp.refresh()

    def act(self, t: int) -> None:
        self.mlp.act(t)

    def outputs(self, observations: Array) -> tuple[Array, Array | None]:
        shape = (len(observations), self._buffer.action_layout.width)
        outputs = self._buffer.place.empty(shape, FLOAT32)
        self.mlp.forward(observations, outputs, None, None)
        return outputs, self._log_std

    def values(self, observations: Array, out: Array, needed: Array | None = None) -> None:
        self.mlp.forward(observations, None, out, needed)


Actor = TorchActor | FusedActor
