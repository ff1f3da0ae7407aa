"""Our optimiser, taking its settings and its state from the one that SB3's policy holds."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import optimizer as internals

from pyacrl.networks.fused import Slots
from pyacrl.sb3.network import UNSTORED
from pyacrl.training.optimizer import Loss, Optimizer

# The state that is the first and the second moment, and the options that must be off.
_MOMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.AdamW), ("exp_avg", "exp_avg_sq")),
    torch.optim.RMSprop: ("square_avg",),
}
_OPTIONS = ("amsgrad", "momentum", "centered", "maximize", "differentiable")


class PolicyOptimizer(Optimizer):
    def __init__(self, parameters: Any, config: Any, buffer: Any, shared: None) -> None:
        # Flat arrays are for the fused engine, and would be large for a pretrained encoder.
        self._is_flat = buffer.observation_layout is not UNSTORED
        flat = parameters if self._is_flat else {"": nn.Parameter(torch.zeros(1))}
        super().__init__(flat, config, buffer)
        self.parameters = [*parameters.values()]
        self._counts = np.zeros(len(self.parameters), np.float32)  # torch has one for each
        self._names_held: tuple[str, ...] = ()
        self._held: list[Tensor] = []  # our arrays that are its state

    def slots(self) -> Slots:
        return super().slots() if self._is_flat else {}

    def take(self, theirs: Any) -> str | None:
        """Returns why the fused engine cannot take its steps, if it cannot."""
        self._theirs, self._is_plain = theirs, False
        if type(theirs) not in _MOMENTS:
            return f"the optimiser is a {type(theirs).__name__}"
        hooks = theirs._optimizer_step_pre_hooks or theirs._optimizer_step_post_hooks
        hooks = hooks or internals._global_optimizer_pre_hooks
        if hooks or internals._global_optimizer_post_hooks or "step" in vars(theirs):
            return "the optimiser has a hook or a replaced step"
        group, *others = theirs.param_groups
        if others or sorted(map(id, group["params"])) != sorted(map(id, self.parameters)):
            return "the optimiser does not hold all the parameters in one group"
        if option := next(filter(group.get, _OPTIONS), None):
            return f"the optimiser uses {option}"
        self._is_plain = True
        return None

    def hold_state(self) -> str | None:
        """Moves its state into our arrays, once. Each then sees the other's steps."""
        if not self._held:
            self._names_held = names = *_MOMENTS[type(self._theirs)], "step"
            arrays = *self._moments, torch.from_numpy(self._counts).unbind()
            for name, views in zip(names, arrays[-len(names) :], strict=True):
                for parameter, view in zip(self.parameters, views, strict=True):
                    state = self._theirs.state[parameter]  # torch fills it at the first step
                    state[name] = view.copy_(torch.as_tensor(state.get(name, 0)))
                self._held += views
        is_even = len(set(self._counts.tolist())) == 1
        return None if is_even else "the parameters have taken different numbers of steps"

    def has_lost_state(self, theirs: Any) -> bool:
        """As after a load. The old state may still be someone's, so these arrays are left to it."""
        states = [theirs.state.get(each, {}) for each in self.parameters] if self._held else []
        found = [state.get(name) for name in self._names_held for state in states]
        return not all(map(operator.is_, self._held, found))

    @contextlib.contextmanager
    def fused(self, max_grad_norm: float, clip_range: float) -> Iterator[None]:
        """Meanwhile the fused engine steps. Then all is left as torch's steps would leave it."""
        theirs, self.steps[0] = self._theirs, self._counts[0]
        group = theirs.param_groups[0]
        self.set_schedule(float(group["lr"]), clip_range)
        beta1, beta2 = map(float, group.get("betas") or (0, group["alpha"]))
        settings = {"adam": "betas" in group, "beta1": beta1, "beta2": beta2}
        settings |= {name: float(group[name]) for name in ("eps", "weight_decay")}
        is_decoupled = group.get("decoupled_weight_decay", type(theirs) is torch.optim.AdamW)
        self._set(max_grad_norm, **settings, decoupled=is_decoupled)
        try:
            yield
        finally:
            self._counts[:] = self.steps[0]
            gradient = self.gradient.numpy()
            gradient *= min(max_grad_norm / (math.sqrt(np.square(gradient).sum()) + 1e-6), 1.0)
            for parameter, view in zip(self.parameters, self._gradients, strict=True):
                parameter.grad = view

    @contextlib.contextmanager
    def by_torch(self, max_grad_norm: float, clip_range: float, ent_coef: float) -> Iterator[None]:
        """Meanwhile `step` calls its step, in the quickest of torch's forms of that."""
        self._set(max_grad_norm, adam=False, beta1=0.0, beta2=0.0, eps=0.0)  # only to judge steps
        self.set_schedule(0.0, clip_range)
        self._ent_coef, group = ent_coef, self._theirs.param_groups[0]
        form = "fused" if "fused" in group else "foreach"
        states = (x for state in self._theirs.state.values() for x in state.values())
        is_open = self._is_plain and group.get("fused") is None and group["foreach"] is None
        # torch's fused step reads each array in the order of its memory.
        if is_open := is_open and all(each.is_contiguous() for each in (*self.parameters, *states)):
            group[form] = True
        try:
            yield
        finally:
            if is_open:
                group[form] = None

    def step(
        self, loss: Loss, kl_limit: float = math.inf, only: list[nn.Parameter] | None = None
    ) -> bool:
        self._theirs.zero_grad()
        loss.total.backward(inputs=only)
        with torch.no_grad():
            gradients = [each.grad for each in self.parameters if each.grad is not None]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            taken, scale, *_ = self._judge(torch.stack([*loss[1:], norm]), kl_limit)
            if taken and scale < 1:
                torch._foreach_mul_(gradients, scale)
        if taken:
            self._theirs.step()
        return bool(taken)

    def _set(self, max_grad_norm: float, **settings: Any) -> None:
        self.native_settings = self._buffer.place.backend.OptimizerSettings(
            max_grad_norm=float(max_grad_norm),
            steps=self.steps,
            schedule=self._schedule,
            **settings,
        )
