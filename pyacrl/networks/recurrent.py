"""Policies with a memory."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import HOST
from pyacrl.networks.cnn import Encoder, vector_space
from pyacrl.networks.mlp import MlpPolicy, orthogonal
from pyacrl.spaces import Space

_CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


class Recurrence(nn.Module):
    """An LSTM or a GRU whose state is zeroed wherever an episode starts."""

    def __init__(
        self, inputs: int, size: int, kind: str = "lstm", generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        make = functools.partial(_CELLS[checks.choice("recurrent", kind, _CELLS)], inputs, size)
        HOST.require_memory(160 * size * (inputs + size), f"a recurrent layer of {size:,} units")
        self.cell: nn.Module = orthogonal(make, 1.0, generator)
        self.is_lstm = kind == "lstm"
        self.state_size = 2 * size if self.is_lstm else size

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """From [steps * batch, inputs], time-major, [batch, state_size] and [steps, batch] bools
        to [steps * batch, size] and the state after the last step."""
        parts, outputs = state.chunk(2 if self.is_lstm else 1, 1), []
        steps = inputs.unflatten(0, starts.shape).unbind()
        for step, goes_on in zip(steps, (~starts).unsqueeze(2).to(state.dtype), strict=True):
            parts = tuple(part * goes_on for part in parts)
            parts = self.cell(step, parts) if self.is_lstm else (self.cell(step, *parts),)
            outputs.append(parts[0])
        return torch.cat(outputs), torch.cat(parts, 1)


class RecurrentPolicy(nn.Module):
    """An `encoder`, then `memories`, then `heads`, an `MlpPolicy` with the other keywords.

    Actor and critic each have a memory of their own unless they are `shared`.
    """

    def __init__(
        self,
        encoder: Encoder,
        action_space: Space,
        recurrent: str = "lstm",
        recurrent_size: int = 64,
        **heads: Any,
    ) -> None:
        super().__init__()
        memories = [
            Recurrence(encoder.width, recurrent_size, recurrent, heads.get("generator"))
            for _ in range(1 if heads.get("shared") else 2)
        ]
        self.encoder, self.memories = encoder, nn.ModuleList(memories)
        self.heads = MlpPolicy(vector_space(recurrent_size), action_space, **heads)
        self.recurrent_state_size = sum(memory.state_size for memory in memories)

    def forward(self, observations: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        inputs, heads = self.encoder(observations), self.heads
        pairs = zip(self.memories, state.chunk(len(self.memories), 1), strict=True)
        outputs, states = zip(*(memory(inputs, own, starts) for memory, own in pairs), strict=True)
        features = [heads.trunk(each) for each in outputs]
        assert heads.critic is not None
        values = heads.critic(features[-1]).squeeze(-1)
        return *heads.act(features[0]), values, torch.cat(states, 1)
