"""Action distributions. Unlike torch's they validate nothing, which would wait for a GPU."""

import math

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self.log_probs = torch.log_softmax(logits, dim=-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.log_probs.clamp(min=-1e4)  # a logit of -inf adds 0, not NaN
        return -(finite.exp() * finite).sum(-1)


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


Distribution = Categorical | Gaussian
