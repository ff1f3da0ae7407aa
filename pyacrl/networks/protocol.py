"""Calls any policy module and checks what it returns."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyacrl.networks.distributions import Categorical, Categoricals, Distribution, Gaussian, Mixed
from pyacrl.networks.mlp import flat
from pyacrl.spaces import Layout


class Outputs(NamedTuple):
    actions: Tensor  # any logits and then any means, [batch, width]
    log_stds: Tensor | None  # broadcasts to the means
    values: Tensor  # [batch]
    state: Tensor | None = None  # a recurrent policy's, after the last step

    def distribution(self, layout: Layout, masks: Tensor | None) -> Distribution:
        logits, log_stds = self.actions, self.log_stds
        if log_stds is not None:
            if not layout.choices:
                return Gaussian(self.actions, log_stds)
            logits, means = self.actions.split([layout.choices, layout.continuous], 1)
        logits = logits if masks is None else logits.where(masks, -math.inf)
        if log_stds is not None:
            return Mixed(Categoricals.stacked(logits, layout.components), means, log_stds)
        if layout.components:
            return Categoricals.of(logits, layout.components)
        return Categorical(logits)

    def select(self, rows: Tensor) -> "Outputs":
        if (log_stds := self.log_stds) is not None and log_stds.ndim == 2:
            log_stds = log_stds.expand(len(self.actions), -1)[rows]
        return Outputs(self.actions[rows], log_stds, self.values[rows])


def run_policy(
    policy: Callable[..., Any],
    features: Tensor,
    actions: Layout,
    precision: str,
    has_critic: bool = True,
    memory: tuple[Tensor, Tensor] | None = None,
) -> Outputs:
    """Without a critic, values are 0, whether or not the policy returns any.

    `memory` is a recurrent policy's state and episode starts.
    """
    # No cache of cast weights: a captured graph would keep using it after the weights moved.
    low_precision = (
        torch.autocast(features.device.type, torch.bfloat16, cache_enabled=False)
        if precision == "bf16"
        else contextlib.nullcontext()
    )
    with low_precision:
        returned = policy(features, *(memory or ()))

    names: tuple[str, ...] = ("logits",) if actions.choices else ()
    names += ("means", "log_std", "values") if actions.continuous else ("values",)
    if memory is not None:
        names = (*names, "state")
    elif not has_critic:
        names = names[:-1]
        if isinstance(returned, Tensor):
            returned = (returned,)
        elif isinstance(returned, tuple | list) and len(returned) == len(names) + 1:
            returned = returned[:-1]
    is_sequence = isinstance(returned, tuple | list) and len(returned) == len(names)
    if not is_sequence or not all(isinstance(each, Tensor) for each in returned):
        raise TypeError(
            f"for this action space the policy must return tensors ({', '.join(names)})"
        )
    count, choices, width = features.shape[0], actions.choices, actions.continuous
    allowed: dict[str, list[tuple[int, ...]]] = {
        "logits": [(count, choices), *([(count, actions.size)] if actions.is_binary else [])],
        "means": [(count, width), *([] if choices else [(count, *actions.shape)])],
        "log_std": [(count, width), (width,), (1, width), (1,), ()],
        "values": [(count,), (count, 1)],
        "state": [tuple(each.shape) for each in (memory or ())[:1]],
    }
    for name, tensor in zip(names, returned, strict=True):
        if tensor.shape not in allowed[name]:
            raise ValueError(
                f"the policy's {name} must have shape {allowed[name][0]}, not {tuple(tensor.shape)}"
            )
    outputs = flat(returned[0].float())
    if choices and width:
        outputs = torch.cat([outputs, returned[1].float()], 1)
    elif outputs.shape[1] != actions.width:  # the log-odds of each bit
        outputs = torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(1)
    values = returned[names.index("values")].float() if has_critic else features.new_zeros(count)
    return Outputs(
        outputs,
        returned[names.index("log_std")].float() if width else None,
        values if values.ndim == 1 else values.reshape(count),
        None if memory is None else returned[-1].float(),
    )
