"""Action distributions. Unlike torch's they validate nothing, which would wait for a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from pyacrl import losses

Metric = Callable[[Tensor], Tensor]

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self.parameters: tuple[Tensor, ...] = (logits,)
        self.log_probs = torch.log_softmax(logits, dim=-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.log_probs.clamp(min=-1e4)  # a logit of -inf adds 0, not NaN
        return -(finite.exp() * finite).sum(-1)

    def mean_kl_from(self, old: Self) -> Tensor:
        return losses.categorical_kl(self.log_probs, old.log_probs)

    def fisher(self) -> list[Metric]:
        """For each of `parameters`, the product with each sample's Fisher matrix."""
        probabilities = self.log_probs.detach().exp()
        return [lambda v: probabilities * (v - (probabilities * v).sum(-1, keepdim=True))]


class Categoricals(Categorical):
    """Independent choices. Logits are [batch, components, choices], padded with -inf."""

    @classmethod
    def of(cls, logits: Tensor, sizes: tuple[int, ...]) -> Self:
        return cls(cls.stacked(logits, sizes))

    @staticmethod
    def stacked(logits: Tensor, sizes: tuple[int, ...]) -> Tensor:
        if len(set(sizes)) == 1:
            return torch.unflatten(logits, -1, (len(sizes), -1))
        pad = functools.partial(torch.nn.functional.pad, value=-math.inf)
        parts = [pad(part, (0, max(sizes) - part.shape[-1])) for part in logits.split(sizes, -1)]
        return torch.stack(parts, -2)

    def log_prob(self, actions: Tensor) -> Tensor:
        return super().log_prob(actions.reshape(self.log_probs.shape[:-1])).sum(-1)

    def entropy(self) -> Tensor:
        return super().entropy().sum(-1)

    def mean_kl_from(self, old: Self) -> Tensor:
        return super().mean_kl_from(old) * self.log_probs.shape[-2]


class Gaussian:
    """Independent normal distributions over a flat action."""

    def __init__(self, means: Tensor, log_stds: Tensor) -> None:
        self.means = means
        self.log_stds = log_stds

    def log_prob(self, actions: Tensor) -> Tensor:
        deviations = (actions.reshape(self.means.shape) - self.means) / self.log_stds.exp()
        return (-0.5 * deviations.square() - (self.log_stds + _HALF_LOG_TWO_PI)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_stds + (0.5 + _HALF_LOG_TWO_PI)).expand_as(self.means).sum(-1)

    @functools.cached_property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.means, self.log_stds.expand_as(self.means)

    def mean_kl_from(self, old: Self) -> Tensor:
        return losses.gaussian_kl(self.means, self.log_stds, old.means, old.log_stds)

    def fisher(self) -> list[Metric]:
        precisions = (-2 * self.log_stds.detach()).exp()
        return [lambda v: precisions * v, lambda v: 2 * v]


class Mixed:
    """Independent choices and normal distributions. An action is the choices, then the numbers."""

    def __init__(self, logits: Tensor, means: Tensor, log_stds: Tensor) -> None:
        """`logits` as `Categoricals` holds them."""
        self.discrete, self.continuous = Categoricals(logits), Gaussian(means, log_stds)

    @functools.cached_property
    def parameters(self) -> tuple[Tensor, ...]:
        return *self.discrete.parameters, *self.continuous.parameters

    def log_prob(self, actions: Tensor) -> Tensor:
        count = self.discrete.log_probs.shape[-2]
        choices, numbers = actions[..., :count].long(), actions[..., count:]
        return self.discrete.log_prob(choices) + self.continuous.log_prob(numbers)

    def entropy(self) -> Tensor:
        return self.discrete.entropy() + self.continuous.entropy()

    def mean_kl_from(self, old: Self) -> Tensor:
        of_choices = self.discrete.mean_kl_from(old.discrete)
        return of_choices + self.continuous.mean_kl_from(old.continuous)

    def fisher(self) -> list[Metric]:
        return self.discrete.fisher() + self.continuous.fisher()


Distribution = Categorical | Gaussian | Mixed
