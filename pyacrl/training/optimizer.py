"""Adam and RMSprop over flat state that both engines share.

torch.optim cannot serve here: a step inside a CUDA graph must be able to do nothing (after a NaN or
a KL stop) without asking the host. The verdict on each step comes from the native code.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyacrl.arrays import FLOAT32, FLOAT64, Array
from pyacrl.config import Config
from pyacrl.networks import fused
from pyacrl.rollout.buffer import RolloutBuffer


class Loss(NamedTuple):
    """What an algorithm's `loss` returns. Each field is a tensor of one number."""

    total: Tensor
    """What the optimiser minimises. The other fields are only reported."""
    policy: Tensor
    """Reported as `policy_loss`."""
    value: Tensor
    """Reported as `value_loss`."""
    entropy: Tensor
    """Reported as `entropy`."""
    approx_kl: Tensor
    """Reported as `approx_kl`. It is also what `target_kl` is compared with."""
    clip_fraction: Tensor
    """Reported as `clip_fraction`."""


class Optimizer:
    # So that assigning `lr`, or another `step`, raises and is not ignored.
    """An agent's Adam or RMSprop: `agent.optimizer`. Change it through `Agent.configure`."""

    __slots__ = (
        *("parameters", "moved", "gradient", "first_moment", "second_moment", "steps", "join"),
        *("native_settings", "_names", "_buffer", "_eps", "_sizes", "_change", "_gradients"),
        *("_changes", "_is_adam", "_schedule", "_plan", "_moments", "_steering", "_ent_coef"),
    )

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: Config,
        buffer: RolloutBuffer,
        shared: "Optimizer | None" = None,
    ) -> None:
        """With `shared`, the gradients of `parameters` move its weights, moments and step count."""
        self._names, self.parameters = [*parameters], [*parameters.values()]
        self.moved: list[nn.Parameter] = (shared or self).parameters
        self._buffer = buffer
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
        self._moments = [*map(self._per_parameter, (self.first_moment, self.second_moment))]
        self._schedule = buffer.place.zeros(2, FLOAT64)  # learning rate, clip range
        self._steering = buffer.place.zeros(4, FLOAT64)  # as `set_steering` lists them
        self._plan = buffer.place.zeros(6, FLOAT32)
        # In a data-parallel job: makes `gradient` and the loss those of all ranks.
        self.join: Callable[[list[nn.Parameter], Tensor, Loss], Loss] | None = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._eps: float = config.optimizer_eps
        self._ent_coef: float = getattr(config, "ent_coef", 0.0)
        self.set_steering(1.0, 0.0, *config.rate_bounds())
        self.native_settings = self._buffer.place.backend.OptimizerSettings(
            adam=self._is_adam,
            beta1=0.9 if self._is_adam else 0.0,
            beta2=0.999 if self._is_adam else 0.99,
            eps=self._eps,
            max_grad_norm=getattr(config, "max_grad_norm", None) or math.inf,
            steps=self.steps,
            schedule=self._schedule,
            steering=self._steering,
        )

    def set_schedule(self, learning_rate: float, clip_range: float) -> None:
        if self._buffer.place.is_gpu:  # assigning a number would copy it over and wait
            self._schedule[0].fill_(learning_rate)
            self._schedule[1].fill_(clip_range)
        else:
            self._schedule[0], self._schedule[1] = learning_rate, clip_range

    def set_steering(self, entropy_scale: float, target_kl: float, *rate_bounds: float) -> None:
        """With a `target_kl` above 0, each step first adapts the learning rate to it."""
        for i, value in enumerate((entropy_scale, target_kl, *rate_bounds)):
            if self._buffer.place.is_gpu:
                self._steering[i].fill_(value)
            else:
                self._steering[i] = value

    @property
    def current_rate(self) -> Array:
        """That of the latest step, as an array of one number where the steps are taken."""
        return self._schedule[:1]

    @property
    def ent_coef(self) -> float | Tensor:
        """The scheduled weight of the entropy bonus. On a GPU it is a tensor, like `clip_range`."""
        return self._ent_coef * _current(self._steering, 0)

    @property
    def clip_range(self) -> float | Tensor:
        """The scheduled clip range. On a GPU it is a tensor, so that a graph sees it change."""
        return _current(self._schedule, 1)

    def slots(self) -> fused.Slots:
        """The arrays that the fused engine steps in place."""
        slots = map(fused.slot, self.moved, self._gradients, *self._moments)
        return dict(zip(self.parameters, slots, strict=True))

    def state_dict(self) -> dict[str, Any]:
        """The arrays themselves."""
        arrays = {"steps": self.steps}
        for name, first, second in zip(self._names, *self._moments, strict=True):
            arrays |= {f"first_moment/{name}": first, f"second_moment/{name}": second}
        return arrays

    def step(
        self, loss: Loss, kl_limit: float = math.inf, only: list[nn.Parameter] | None = None
    ) -> bool:
        """Takes one step down the gradient of `loss.total`, clipped to `max_grad_norm`.

        Args:
            loss: Of one minibatch.
            kl_limit: Once `loss.approx_kl` passes this, the rest of the update takes no step.
            only: The parameters to move. By default, all of them.

        Returns:
            False if the update is known to have stopped, so that its loop can end.
        """
        for parameter in self.parameters:
            parameter.grad = None
        loss.total.backward(inputs=only)
        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            dense = [each.to_dense() if each.is_sparse else each for each in gradients]
            torch._foreach_copy_(self._gradients, dense)
            if self.join is not None:
                loss = self.join(self.parameters, self.gradient, loss)
            measured = torch.stack([*loss[1:], torch.linalg.vector_norm(self.gradient)])
            taken, *plan = self._judge(measured, kl_limit)
            if not self._buffer.place.is_gpu and not taken:
                return False
            self._descend(*plan)
        return True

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
        torch._foreach_sub_([self.moved[i] for i in moving], [self._changes[i] for i in moving])

    def _per_parameter(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [part.view(parameter.shape) for part, parameter in parts]


def _current(array: Any, index: int) -> float | Tensor:
    """Compiled code, like a graph, must read it from memory to see it change."""
    if isinstance(array, Tensor) or torch.compiler.is_compiling():
        return torch.as_tensor(array)[index].float()
    return float(array[index])
