"""Our optimiser, taking its settings and its state from the one that SB3's policy holds."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import optimizer as internals

from pyacrl.training.optimizer import Loss, Optimizer

# The state that is the first and the second moment, and the options that must be off.
_MOMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.AdamW), ("exp_avg", "exp_avg_sq")),
    torch.optim.RMSprop: ("square_avg",),
}
_OPTIONS = ("amsgrad", "momentum", "centered", "maximize", "differentiable")


class PolicyOptimizer(Optimizer):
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
        if len({float(theirs.state.get(p, {}).get("step", 0)) for p in self.parameters}) > 1:
            return "the parameters have taken different numbers of steps"
        return None

    @contextlib.contextmanager
    def fused(self, max_grad_norm: float, clip_range: float) -> Iterator[None]:
        """Meanwhile our arrays hold its state. Then all is left as torch's steps would leave it."""
        theirs, names = self._theirs, _MOMENTS[type(self._theirs)]
        states, group = [theirs.state[each] for each in self.parameters], theirs.param_groups[0]
        for state, parameter in zip(states, self.parameters, strict=True):
            if not state:  # torch makes it at the first step
                state["step"] = torch.zeros((), dtype=torch.float32)
                state |= {name: torch.zeros_like(parameter) for name in names}
        held = [state[name] for name in (*names, "step") for state in states]
        ours = [each for moment in self._moments[-len(names) :] for each in moment]
        ours += [torch.from_numpy(self.steps.reshape(()))] * len(states)
        torch._foreach_copy_(ours, held)
        self.set_schedule(float(group["lr"]), clip_range)
        beta1, beta2 = map(float, group.get("betas") or (0, group["alpha"]))
        settings = {"adam": "betas" in group, "beta1": beta1, "beta2": beta2}
        settings |= {name: float(group[name]) for name in ("eps", "weight_decay")}
        is_decoupled = group.get("decoupled_weight_decay", type(theirs) is torch.optim.AdamW)
        self._set(max_grad_norm, **settings, decoupled=is_decoupled)
        try:
            yield
        finally:
            torch._foreach_copy_(held, ours)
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
        states = [x for state in self._theirs.state.values() for x in state.values()]
        is_open = self._is_plain and group.get("fused") is None and group["foreach"] is None
        # torch's fused step reads each array in the order of its memory.
        if is_open := is_open and all(x.is_contiguous() for x in (*self.parameters, *states)):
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
