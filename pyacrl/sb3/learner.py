"""Takes fused steps in place on SB3's policy, its gradients and its torch optimiser's state."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizer_internals

from pyacrl.networks import fused
from pyacrl.sb3.network import PolicyNetwork
from pyacrl.training import fusion
from pyacrl.training.fusion import Unfusable

# The state that is the first and the second moment, and the options that must be off.
_MOMENTS: dict[type, tuple[str | None, str]] = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.AdamW), ("exp_avg", "exp_avg_sq")),
    torch.optim.RMSprop: (None, "square_avg"),
}
_OPTIONS = ("amsgrad", "momentum", "centered", "maximize", "differentiable")


class Learner:
    def __init__(self, network: PolicyNetwork) -> None:
        policy, self._network, self.storage = network.policy, network, network.storage
        self._optimizer = optimizer = policy.optimizer
        parameters = list(policy.parameters())
        fused.require_plain_gradients(policy)
        _require_plain_optimizer(optimizer, parameters)

        held = [network.pairs.get(parameter, parameter) for parameter in parameters]
        sizes = [each.numel() for each in held]
        self._gradient = torch.zeros(sum(sizes), dtype=torch.float32)
        first, second = _MOMENTS[type(optimizer)]
        self._is_adam, self._gradients, views = first is not None, {}, {}
        self._twins: list[tuple[Tensor, Tensor]] = []  # torch's arrays, and their places in pairs
        self._zeros: list[Any] = []  # the gradients of the first logits of pairs
        for parameter, own, part in zip(parameters, held, self._gradient.split(sizes), strict=True):
            if not (state := optimizer.state[parameter]):  # torch makes it at the first step
                state["step"] = torch.zeros((), dtype=torch.float32)
                state |= {name: torch.zeros_like(parameter) for name in (first, second) if name}
            self._gradients[parameter] = gradient = part.view(own.shape)
            moments = {name: state[name] for name in (first, second) if name}
            if own is not parameter:
                moments = {name: torch.zeros_like(own) for name in moments}
                self._twins += [(state[name], each[1::2]) for name, each in moments.items()]
                self._twins.append((parameter.data, own.data[1::2]))
                self._zeros.append(gradient[::2].numpy())
                self._gradients[parameter] = gradient[1::2]
            views[parameter] = gradient, moments[first or second], moments[second]
        self._counts = [optimizer.state[parameter]["step"].numpy() for parameter in parameters]
        self._steps, self._schedule = np.zeros(1), np.zeros(2)
        self._fused = network.fuse(views)
        self._core = fusion.bind_learner(self._fused, self.storage)

    def begin(self, update: fusion.FusedUpdate, max_grad_norm: float, clip_range: float) -> None:
        """Takes the optimiser's settings as they are now."""
        group, backend = self._optimizer.param_groups[0], self.storage.place.backend
        self._steps[0] = self._counts[0]
        self._schedule[:] = float(group["lr"]), clip_range
        beta1, beta2 = group["betas"] if self._is_adam else (0.0, group["alpha"])
        for own, twin in self._twins:
            twin.copy_(own)
        self._fused.refresh()
        optimizer = backend.OptimizerSettings(
            adam=self._is_adam,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            max_grad_norm=float(max_grad_norm),
            steps=self._steps,
            schedule=self._schedule,
            weight_decay=float(group["weight_decay"]),
            decoupled=group.get(
                "decoupled_weight_decay", isinstance(self._optimizer, torch.optim.AdamW)
            ),
        )
        # Given as one whole epoch, a minibatch is taken as it is.
        self._settings = optimizer, backend.UpdateSettings(**update._replace(epochs=1)._asdict())

    def step(self, rows: np.ndarray[Any, Any]) -> None:
        core, settings = self._core, self._settings
        if not self._zeros:
            return core.update(*settings, rows)  # type: ignore[no-any-return]
        sums, terms = np.zeros((1, 3)), np.zeros(5, np.float32)
        core.begin_epoch(*settings, rows, 0, sums)
        core.differentiate(*settings, 0, sums, terms)
        for gradient in self._zeros:
            gradient[...] = 0
        core.descend(*settings, 0, sums, terms)

    def end(self, max_grad_norm: float) -> None:
        """Leaves what torch would: the step counts, and the last gradient after clipping."""
        for count in self._counts:
            count[...] = self._steps[0]
        for own, twin in self._twins:
            own.copy_(twin)
        gradient = self._gradient.numpy()
        gradient *= min(max_grad_norm / (math.sqrt(np.square(gradient).sum()) + 1e-6), 1.0)
        for parameter, view in self._gradients.items():
            parameter.grad = view


def learner_marks(policy: Any) -> list[Any]:
    """Changes whenever the optimiser is no longer the one that a Learner was bound to."""
    optimizer = policy.optimizer
    marks = [optimizer, _has_hooks(optimizer)]
    for group in optimizer.param_groups:
        marks += (*map(group.get, _OPTIONS), *map(id, group["params"]))
    for state in optimizer.state.values():
        marks += (value.data_ptr() for value in state.values() if isinstance(value, Tensor))
    return marks


def _has_hooks(optimizer: Any) -> bool:
    return bool(
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_internals._global_optimizer_pre_hooks
        or optimizer_internals._global_optimizer_post_hooks
    )


def _require_plain_optimizer(optimizer: Any, parameters: list[nn.Parameter]) -> None:
    if type(optimizer) not in _MOMENTS:
        raise Unfusable(f"the optimiser is a {type(optimizer).__name__}")
    if _has_hooks(optimizer):
        raise Unfusable("the optimiser has a hook or a replaced step")
    group, *others = optimizer.param_groups
    if others or sorted(map(id, group["params"])) != sorted(map(id, parameters)):
        raise Unfusable("the optimiser does not hold all the parameters in one group")
    for option in _OPTIONS:
        if group.get(option):
            raise Unfusable(f"the optimiser uses {option}")
    if len({float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}) > 1:
        raise Unfusable("the parameters have taken different numbers of steps")
