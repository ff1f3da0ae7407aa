"""Policies with a memory."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import HOST
from pyacrl.networks.cnn import Encoder, vector_space
from pyacrl.networks.mlp import MlpPolicy, actor_columns, orthogonal, require_own_critic, select
from pyacrl.networks.own_encoder import OwnEncoder
from pyacrl.spaces import Space


class MinGRUCell(nn.Module):
    """A GRU whose gate and candidate depend on the input alone (Feng et al., 2024)."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.weight_ih = nn.Parameter(torch.empty(2 * hidden_size, input_size))
        self.bias_ih = nn.Parameter(torch.zeros(2 * hidden_size))
        nn.init.xavier_uniform_(self.weight_ih)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        gate, candidate = nn.functional.linear(inputs, self.weight_ih, self.bias_ih).chunk(2, -1)
        return state + gate.sigmoid() * (candidate - state)


CELLS: dict[str, Any] = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "mingru": MinGRUCell}


class Recurrence(nn.Module):
    """A recurrent layer for a module of your own. It forgets wherever an episode starts.

    Args:
        inputs: The width of its input.
        size: The width of its output.
        kind: `"lstm"`, `"gru"` or `"mingru"`.
        generator: Draws the first weights.

    Attributes:
        state_size (int): The width of its state, which is twice `size` for an LSTM.
    """

    def __init__(
        self, inputs: int, size: int, kind: str = "lstm", generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        make = functools.partial(CELLS[checks.choice("recurrent", kind, CELLS)], inputs, size)
        HOST.require_memory(160 * size * (inputs + size), f"a recurrent layer of {size:,} units")
        self.cell: nn.Module = orthogonal(make, 1.0, generator)
        self.is_lstm = kind == "lstm"
        self.state_size = 2 * size if self.is_lstm else size

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the layer over several steps of a batch of envs.

        Args:
            inputs: `[steps * envs, inputs]`, with all envs' first step first.
            state: `[envs, state_size]`, from before the first step.
            starts: `[steps, envs]` bools, True where the state is zeroed before that step.

        Returns:
            The outputs, `[steps * envs, size]`, and the state after the last step.
        """
        parts, outputs = state.chunk(2 if self.is_lstm else 1, 1), []
        steps = inputs.unflatten(0, starts.shape).unbind()
        for step, goes_on in zip(steps, (~starts).unsqueeze(2).to(state.dtype), strict=True):
            parts = tuple(part * goes_on for part in parts)
            parts = self.cell(step, parts) if self.is_lstm else (self.cell(step, *parts),)
            outputs.append(parts[0])
        return torch.cat(outputs), torch.cat(parts, 1)


class RecurrentPolicy(nn.Module):
    """An `encoder`, then `memories`, then `heads`, an `MlpPolicy` with the other keywords.

    Unless they are `shared`, the actor's memories come first, and then as many of the critic's.
    """

    critic_only: tuple[str, ...] = ()
    actor_columns: Tensor | None
    depth = 1

    def __init__(
        self,
        encoder: Encoder | OwnEncoder,
        action_space: Space,
        recurrent: str = "lstm",
        recurrent_size: int = 64,
        recurrent_layers: int = 1,
        critic_only: Sequence[str] = (),
        **heads: Any,
    ) -> None:
        super().__init__()
        require_own_critic(heads.get("shared", False), critic_only=critic_only or None)
        self.critic_only, self.depth = tuple(critic_only), recurrent_layers
        columns = actor_columns(encoder.feature_space(), critic_only)
        self.register_buffer("actor_columns", columns, persistent=False)
        towers = [encoder.width if columns is None else len(columns), encoder.width]
        memories = [
            Recurrence(width, recurrent_size, recurrent, heads.get("generator"))
            for inputs in towers[: 1 if heads.get("shared") else 2]
            for width in [inputs] + [recurrent_size] * (recurrent_layers - 1)
        ]
        self.encoder, self.memories = encoder, nn.ModuleList(memories)
        self.heads = MlpPolicy(vector_space(recurrent_size), action_space, **heads)
        self.recurrent_state_size = sum(memory.state_size for memory in memories)

    def forward(self, observations: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        inputs, heads = self.encoder(observations), self.heads
        states, features = [*state.chunk(len(self.memories), 1)], []
        for first in range(0, len(self.memories), self.depth):
            outputs = inputs if first else select(inputs, self.actor_columns)
            for i in range(first, first + self.depth):
                outputs, states[i] = self.memories[i](outputs, states[i], starts)
            features.append(heads.trunk(outputs))
        assert heads.critic is not None
        values = heads.critic(features[-1]).squeeze(-1)
        return *heads.act(features[0]), values, torch.cat(states, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault("actor_columns")  # absent from an earlier release's pickle
        super().__setstate__(state)
