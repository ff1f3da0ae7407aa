"""The natural gradient of any policy module, without forming its Fisher matrix."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyacrl import losses
from pyacrl.networks.protocol import run_policy
from pyacrl.rollout.batch import Batch
from pyacrl.spaces import Layout


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], target: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """An x for which a positive semi-definite product(x) is close to target, and product(x)."""
    solution, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = first_error = float(residual @ residual)
    for _ in range(steps):
        if error <= 1e-8 * first_error:
            break
        image = product(direction)
        curvature = float(direction @ image)
        if not curvature > 0:
            break
        solution.add_(direction, alpha=error / curvature)
        residual.sub_(image, alpha=error / curvature)
        error, last_error = float(residual @ residual), error
        direction = residual.add(direction, alpha=error / last_error)
    return solution, target - residual


class LocalPolicy:
    """A policy around its present weights, on one batch. Vectors are flat, over `parameters`."""

    def __init__(
        self, policy: nn.Module, batch: Batch, actions: Layout, is_plain: bool = False
    ) -> None:
        """`is_plain` vouches for an unaltered MlpPolicy, whose critic then need not be run."""
        # As when it acted: dropout would make the KL random, and running statistics would move.
        policy.eval()
        network = functools.partial(policy, with_critic=False) if is_plain else policy
        self._run = functools.partial(
            run_policy, network, batch.observations, actions, "float32", not is_plain
        )
        self._batch, self._actions = batch, actions
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            outputs = self._run()
        here = outputs.distribution(actions, batch.action_masks)
        # Copied, since an output may be a view of a parameter, as a plain log_std is.
        self._old: Any = type(here)(*(each.detach().clone() for each in here.parameters))
        self.entropy = float(self._old.entropy().mean())
        self._loss = self._surrogate(here)
        self.loss = float(self._loss.detach())

        pairs = zip(here.parameters, self._old.fisher(), strict=True)
        learnt = [(output, metric) for output, metric in pairs if output.requires_grad]
        if not learnt:
            raise ValueError("the actor has no parameters to train")
        self._outputs, self._metrics = zip(*learnt, strict=True)
        # J^T u is linear in u, so differentiating it by u gives J v with no further forward pass.
        self._probes = [torch.zeros_like(output, requires_grad=True) for output in self._outputs]
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        pulled = torch.autograd.grad(
            self._outputs, trainable, self._probes, create_graph=True, allow_unused=True
        )
        self._pulled = [each.to_dense() for each in pulled if each is not None]
        self.parameters = [p for p, g in zip(trainable, pulled, strict=True) if g is not None]
        self.other_parameters = [p for p, g in zip(trainable, pulled, strict=True) if g is None]
        if outputs.values.requires_grad and not self.other_parameters:
            raise ValueError(
                "the critic needs a layer of its own: fitting it must not move the actor"
            )
        self._start = _flat(self.parameters).detach()

    def gradient(self) -> Tensor:
        """Of the surrogate objective: the direction that makes good actions likelier."""
        gradient = -_flat(torch.autograd.grad(self._loss, self.parameters, retain_graph=True))
        if not gradient.isfinite().all():
            raise ValueError("the gradient is not finite, so that step was not taken")
        return gradient

    def fisher_product(self, vector: Tensor) -> Tensor:
        """F v = mean of J^T M J v, where J leads from the weights to a distribution's parameters
        and M is that distribution's own Fisher matrix. Call it before `move`."""
        pushed = torch.autograd.grad(
            self._pulled, self._probes, self._shaped(vector), retain_graph=True
        )
        weighed = [metric(each) for metric, each in zip(self._metrics, pushed, strict=True)]
        pulled = torch.autograd.grad(self._outputs, self.parameters, weighed, retain_graph=True)
        return _flat(pulled) / len(self._batch.advantages)

    def natural_step(self, kl: float, damping: float, iterations: int) -> Tensor | None:
        """The step along F^-1 g whose quadratic KL is `kl`, or None if there is no way up."""
        gradient = self.gradient()
        if not (largest := float(gradient.abs().max())):
            return None

        def product(vector: Tensor) -> Tensor:
            return self.fisher_product(vector).add_(vector, alpha=damping)

        # Only the direction matters, and at this scale no square overflows or vanishes.
        gradient /= largest
        direction, image = conjugate_gradient(product, gradient, iterations)
        curvature = float(direction @ image)
        return direction * math.sqrt(2 * kl / curvature) if 0 < curvature < math.inf else None

    @torch.no_grad()
    def move(self, step: Tensor | None) -> None:
        """Sets the weights to where they started plus `step`; with None, exactly back."""
        weights = self._start if step is None else self._start + step
        for parameter, values in zip(self.parameters, self._shaped(weights), strict=True):
            parameter.copy_(values)

    @torch.no_grad()
    def measure(self) -> tuple[float, float]:
        """The surrogate loss as the weights are now, and the mean KL from where they started."""
        new = self._run().distribution(self._actions, self._batch.action_masks)
        return float(self._surrogate(new)), float(new.mean_kl_from(self._old))

    def _surrogate(self, new: Any) -> Tensor:
        batch = self._batch
        log_probs = new.log_prob(batch.actions)
        return losses.clipped_surrogate_loss(log_probs, batch.log_probs, batch.advantages, math.inf)

    def _shaped(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([parameter.numel() for parameter in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.to_dense().reshape(-1) for tensor in tensors])
