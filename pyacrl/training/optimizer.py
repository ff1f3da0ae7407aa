"""Adam and RMSprop over flat state that both engines share.

torch.optim cannot serve here: a step inside a CUDA graph must be able to do nothing (after a NaN or
a KL stop) without asking the host. The verdict on each step comes from the native code.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyacrl.arrays import FLOAT32, FLOAT64
from pyacrl.config import Config
from pyacrl.rollout.buffer import RolloutBuffer


class Loss(NamedTuple):
    """What to minimise, and the terms to report."""

    total: Tensor
    policy: Tensor
    value: Tensor
    entropy: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


class Optimizer:
    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        config: Config,
        buffer: RolloutBuffer,
        shared: "Optimizer | None" = None,
    ) -> None:
        """With `shared`, the gradients of `parameters` move its weights, moments and step count."""
        self.parameters = list(parameters)
        self._moved = (shared or self).parameters
        self._buffer, self._eps = buffer, config.optimizer_eps
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self.gradient, self.first_moment, self.second_moment, self._change = (
            self.parameters[0].new_zeros(sum(self._sizes)) for _ in range(4)
        )
        self._gradients = self._per_parameter(self.gradient)
        self._changes = self._per_parameter(self._change)
        self._is_adam = config.optimizer == "adam"
        self.steps = buffer.place.zeros(1, FLOAT64)
        if shared is not None:
            self.first_moment, self.second_moment = shared.first_moment, shared.second_moment
            self.steps = shared.steps
        self.schedule = buffer.place.zeros(2, FLOAT64)  # learning rate, clip range
        self._plan = buffer.place.zeros(6, FLOAT32)
        betas = (0.9, 0.999) if self._is_adam else (0.0, 0.99)
        max_norm = getattr(config, "max_grad_norm", None) or math.inf
        self.native_settings = buffer.place.backend.OptimizerSettings(
            adam=self._is_adam,
            beta1=betas[0],
            beta2=betas[1],
            eps=self._eps,
            max_grad_norm=max_norm,
            steps=self.steps,
            schedule=self.schedule,
        )

    @property
    def clip_range(self) -> float | Tensor:
        """This iteration's. On a GPU it is a tensor, so that a captured graph sees it change."""
        current = self.schedule[1]
        return current.float() if isinstance(current, Tensor) else float(current)

    def native_views(self) -> dict[Tensor, tuple[Tensor, ...]]:
        """Each parameter with its gradient and its two moments."""
        flats = (self.gradient, self.first_moment, self.second_moment)
        weights = (parameter.detach() for parameter in self._moved)
        views = zip(weights, *map(self._per_parameter, flats), strict=True)
        return dict(zip(self.parameters, views, strict=True))

    def step(
        self, loss: Loss, kl_limit: float = math.inf, only: list[nn.Parameter] | None = None
    ) -> bool:
        """One clipped step down `loss.total`. False if it is known that the update has stopped."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.total.backward(inputs=only)
        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            dense = [each.to_dense() if each.is_sparse else each for each in gradients]
            torch._foreach_copy_(self._gradients, dense)
            taken, *plan = self._judge(self._measure(loss), kl_limit)
            if not self._buffer.place.is_gpu and not taken:
                return False
            self._descend(*plan)
        return True

    def _measure(self, loss: Loss) -> Tensor:
        """The terms to report, and the norm of `gradient`."""
        return torch.stack([*loss[1:], torch.linalg.vector_norm(self.gradient)])

    def _judge(self, measured: Tensor, kl_limit: float) -> list[Any]:
        """The native plan for this step: numbers on the host, or scalar tensors on a GPU."""
        place = self._buffer.place
        measured = place.cast(measured, FLOAT32, "the loss")
        place.backend.plan_step(
            self._buffer.core, self.native_settings, kl_limit, measured, self._plan
        )
        return list(self._plan.unbind() if place.is_gpu else self._plan.tolist())

    def _descend(self, scale: Any, gain1: Any, gain2: Any, rate: Any, unbias: Any) -> None:
        gradient = (self.gradient * scale).nan_to_num_(0, 0, 0)  # a refused step may hold NaNs
        direction = self.first_moment.lerp_(gradient, gain1) if self._is_adam else gradient
        # Sized by a private copy: another thread may overwrite the moment with a far smaller one.
        second = self.second_moment.lerp(gradient.square(), gain2)
        self.second_moment.copy_(second)
        size = second.sqrt_().mul_(unbias).add_(self._eps)
        torch.div(direction * rate, size, out=self._change)
        # Frozen and unused parameters stay put, whatever momentum they had.
        moving = [i for i, parameter in enumerate(self.parameters) if parameter.grad is not None]
        torch._foreach_sub_([self._moved[i] for i in moving], [self._changes[i] for i in moving])

    def _per_parameter(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [part.view(parameter.shape) for part, parameter in parts]
