"""The default actor and critic."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import HOST
from pyacrl.spaces import action_layout, observation_layout, observation_parts

Layer = TypeVar("Layer", bound=nn.Module)

_RANGE = ("action_offset", "action_scale")
_UNBOUNDED = 1e30  # the largest float stands for no bound
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


class MlpPolicy(nn.Module):
    """The default network, an actor and a critic of fully connected layers.

    An agent builds one from its settings. Build your own to pretrain it, and pass it as `policy=`.
    Its parts are `trunk`, `actor` and `critic`. The hidden layers are in the trunk if it is shared.

    Where a Box of actions lies far from [-1, 1], the actor's outputs are stretched over it by the
    buffers `action_offset` and `action_scale`.

    Args:
        observation_space: One env's.
        action_space: One env's.
        hidden: The widths of the hidden layers.
        activation: `"tanh"`, `"relu"`, `"elu"`, `"silu"` or `"gelu"`.
        shared: Actor and critic use the same hidden layers.
        log_std_init: The log of the first standard deviation, for a Box of actions.
        generator: Draws the first weights, which are orthogonal.
        critic: False leaves the critic out, and so the values.
        layer_norm: Put a `LayerNorm` before each activation.
        critic_hidden: The widths of the critic's hidden layers, if they are not the actor's.
        critic_only: Keys of a Dict observation that the actor never sees.
    """

    critic_only: tuple[str, ...] = ()
    actor_columns: Tensor | None
    action_offset: Tensor | None
    action_scale: Tensor | None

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
        layer_norm: bool = False,
        critic_hidden: Sequence[int] | None = None,
        critic_only: Sequence[str] = (),
    ) -> None:
        super().__init__()
        require_own_critic(shared, critic_only=critic_only or None, critic_hidden=critic_hidden)
        actions, inputs = action_layout(action_space), observation_layout(observation_space).width
        self.critic_only = tuple(critic_only)
        columns = actor_columns(observation_space, critic_only)
        self.register_buffer("actor_columns", columns, persistent=False)
        of_actor = [inputs if columns is None else len(columns), *hidden]
        of_critic = [inputs, *(hidden if critic_hidden is None else critic_hidden)]
        towers = [*of_actor, actions.width], [*of_critic, 1]
        weights = sum(a * b for tower in towers for a, b in itertools.pairwise(tower))
        # Training keeps about ten float32 arrays of the network's size.
        HOST.require_memory(40 * weights, f"a network of {weights:,} weights")
        nonlinearity = ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)]

        def body(widths: list[int]) -> Iterator[nn.Module]:
            for before, width in itertools.pairwise(widths):
                yield linear(before, width, math.sqrt(2), generator)
                if layer_norm:
                    yield nn.LayerNorm(width, dtype=torch.float32)
                yield nonlinearity()

        def tower(widths: list[int], outputs: int, gain: float) -> nn.Sequential:
            layers = [*body([] if shared else widths)]
            return nn.Sequential(*layers, linear(widths[-1], outputs, gain, generator))

        self.trunk = nn.Sequential(*body(of_actor if shared else []))
        self.actor = tower(of_actor, actions.width, 0.01)  # so that it starts close to uniform
        self.critic = tower(of_critic, 1, 1.0) if critic else None
        initial = torch.full((actions.continuous,), float(log_std_init), dtype=torch.float32)
        self.log_std = nn.Parameter(initial) if actions.continuous else None
        for name, values in zip(_RANGE, action_range(action_space), strict=True):
            self.register_buffer(name, values)
        self.trained_under: dict[str, Any] = {}

    def forward(self, observations: Tensor, with_critic: bool = True) -> tuple[Tensor, ...]:
        """Runs the network on a float32 batch of observations, with indices one-hot encoded.

        Returns:
            `(logits, values)` for discrete actions, `(means, log_std, values)` for a Box, and
                `(logits, means, log_std, values)` for both together. With `with_critic=False`
                there are no values.
        """
        features = self.trunk(flat(observations))
        actions, critic = self.act(features), self.critic if with_critic else None
        return actions if critic is None else (*actions, critic(features).squeeze(-1))

    def act(self, features: Tensor) -> tuple[Tensor, ...]:
        """From the trunk's outputs to any logits, and any means and log_std in the env's units."""
        outputs = self.actor(select(features, self.actor_columns))
        if self.log_std is None:
            return (outputs,)
        logits: tuple[Tensor, ...] = ()
        if choices := outputs.shape[-1] - self.log_std.shape[-1]:
            logits, outputs = (outputs[:, :choices],), outputs[:, choices:]
        if self.action_scale is None or self.action_offset is None:
            return *logits, outputs, self.log_std
        means = self.action_offset + self.action_scale * outputs.float()
        return *logits, means, self.log_std + self.action_scale.log()

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Weights bring the range that they were trained for, or the lack of one."""
        if self.log_std is not None and f"{prefix}log_std" in state:
            for name in _RANGE:
                if (saved := state.get(prefix + name)) is None or getattr(self, name) is None:
                    setattr(self, name, saved if saved is None else torch.empty_like(self.log_std))
        super()._load_from_state_dict(state, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        absent = dict.fromkeys((*_RANGE, "actor_columns"))  # from a pickle of an earlier release
        state["_buffers"] = absent | state["_buffers"]
        super().__setstate__(state)


def action_range(space: spaces.Space[Any]) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The offset and the scale that take [-1, 1] to each action's bounds.

    Bounds that a unit Gaussian explores as they are need neither.
    """
    leaves = [part.space for part in action_layout(space).parts] or [space]
    if not (boxes := [each for each in leaves if isinstance(each, spaces.Box)]):
        return None, None
    low, high = np.hstack([np.array([x.low.ravel(), x.high.ravel()], np.float64) for x in boxes])
    is_bounded = np.maximum(-low, high) < _UNBOUNDED
    nearest = np.clip(0, low, high)
    low, high = np.where(is_bounded, low, nearest - 1), np.where(is_bounded, high, nearest + 1)
    fits = (low >= -3) & (low <= 0) & (high >= 0) & (high <= 3) & (high - low >= 0.5)
    offset = np.where(is_bounded, (low + high) / 2 * ~fits, nearest)
    scale = np.where(fits | (low == high) | ~is_bounded, 1, (high - low) / 2)
    if not offset.any() and (scale == 1).all():
        return None, None
    return torch.tensor(offset, dtype=torch.float32), torch.tensor(scale, dtype=torch.float32)


def require_own_critic(is_shared: bool, **settings: object) -> None:
    for name, value in settings.items():
        if is_shared and value is not None:
            raise ValueError(f"{name} needs a critic with layers of its own, so not shared=True")


def actor_columns(space: spaces.Space[Any], critic_only: Sequence[str]) -> Tensor | None:
    """The features that belong to the other keys, or None for all."""
    if not critic_only:
        return None
    if not isinstance(space, spaces.Dict):
        raise ValueError("critic_only names keys of a Dict observation, and this one is no Dict")
    checks.known_names("observation key", critic_only, [*map(str, space.keys())])
    parts = [part for part in observation_parts(space) if part.path[0] not in critic_only]
    if not parts:
        raise ValueError("critic_only leaves the actor nothing to see")
    return torch.cat([torch.arange(part.begin, part.end, dtype=torch.int32) for part in parts])


def select(features: Tensor, columns: Tensor | None) -> Tensor:
    return features if columns is None else features.index_select(1, columns)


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
