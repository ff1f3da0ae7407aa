"""The default actor and critic."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import HOST
from pyacrl.spaces import action_layout, observation_layout

Layer = TypeVar("Layer", bound=nn.Module)

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU}


class MlpPolicy(nn.Module):
    """`trunk`, then `actor` and `critic`. The hidden layers are in the trunk if it is shared.

    Returns (logits, values) for discrete actions and (means, log_std, values) for a Box.
    With `critic=False` there are no values.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        shared: bool = False,
        log_std_init: float = 0.0,
        generator: torch.Generator | None = None,
        critic: bool = True,
    ) -> None:
        super().__init__()
        actions = action_layout(action_space)
        widths = [observation_layout(observation_space).width, *hidden]
        shapes = list(itertools.pairwise(widths))
        weights = 2 * sum(a * b for a, b in shapes) + widths[-1] * (actions.width + 1)
        # Training keeps about ten float32 arrays of the network's size.
        HOST.require_memory(40 * weights, f"a network of {weights:,} weights")
        nonlinearity = ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)]

        def body(wanted: bool) -> list[nn.Module]:
            layers = [linear(*shape, math.sqrt(2), generator) for shape in shapes if wanted]
            return [module for layer in layers for module in (layer, nonlinearity())]

        # A small gain starts the policy close to uniform.
        self.trunk = nn.Sequential(*body(shared))
        self.actor = nn.Sequential(
            *body(not shared), linear(widths[-1], actions.width, 0.01, generator)
        )
        self.critic = (
            nn.Sequential(*body(not shared), linear(widths[-1], 1, 1.0, generator))
            if critic
            else None
        )
        initial = torch.full((actions.width,), float(log_std_init), dtype=torch.float32)
        self.log_std = None if actions.choices else nn.Parameter(initial)

    def forward(self, observations: Tensor, with_critic: bool = True) -> tuple[Tensor, ...]:
        features = self.trunk(flat(observations))
        outputs = self.actor(features)
        critic = self.critic if with_critic else None
        values = () if critic is None else (critic(features).squeeze(-1),)
        return (outputs, *values) if self.log_std is None else (outputs, self.log_std, *values)


def flat(batch: Tensor) -> Tensor:
    """A row for each sample, also if samples are scalars or there are none."""
    return batch if batch.ndim == 2 else batch.unsqueeze(-1).flatten(1)


def linear(inputs: int, outputs: int, gain: float, generator: torch.Generator | None) -> nn.Linear:
    return orthogonal(lambda: nn.Linear(inputs, outputs), gain, generator)


def orthogonal(make: Callable[[], Layer], gain: float, generator: torch.Generator | None) -> Layer:
    """A new layer with orthogonal weights and zero biases."""
    with torch.random.fork_rng(devices=[]):  # its own initialisation would move the global stream
        layer = make().float()  # whatever torch's default dtype is
    with torch.no_grad():
        for parameter in layer.parameters():
            if parameter.ndim == 1:
                parameter.zero_()
                continue
            # In float64, so that rounding hides how many threads LAPACK used.
            weight = torch.empty(parameter.shape, dtype=torch.float64)
            parameter.copy_(nn.init.orthogonal_(weight, gain, generator))
    return layer
