"""Calls any policy module and checks what it returns."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyacrl.networks.distributions import Categorical, Distribution, Gaussian
from pyacrl.spaces import Layout


class Outputs(NamedTuple):
    actions: Tensor  # logits or means, [batch, width]
    log_stds: Tensor | None  # broadcasts to that
    values: Tensor  # [batch]

    def distribution(self) -> Distribution:
        if self.log_stds is None:
            return Categorical(self.actions)
        return Gaussian(self.actions, self.log_stds)


def run_policy(
    policy: Callable[[Tensor], Any],
    features: Tensor,
    actions: Layout,
    precision: str,
    has_critic: bool = True,
) -> Outputs:
    """Without a critic, values are 0, whether or not the policy returns any."""
    # No cache of cast weights: a captured graph would keep using it after the weights moved.
    low_precision = (
        torch.autocast(features.device.type, torch.bfloat16, cache_enabled=False)
        if precision == "bf16"
        else contextlib.nullcontext()
    )
    with low_precision:
        returned = policy(features)

    names: tuple[str, ...] = (
        ("logits", "values") if actions.choices else ("means", "log_std", "values")
    )
    if not has_critic:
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
    count, width = len(features), actions.width
    per_action = [(count, width), (count, *actions.feature_shape)]
    allowed = {
        "logits": per_action,
        "means": per_action,
        "log_std": [(count, width), (width,), (1, width), (1,), ()],
        "values": [(count,), (count, 1)],
    }
    for name, tensor in zip(names, returned, strict=True):
        if tensor.shape not in allowed[name]:
            raise ValueError(
                f"the policy's {name} must have shape {allowed[name][0]}, not {tuple(tensor.shape)}"
            )
    return Outputs(
        returned[0].float().reshape(count, width),
        None if actions.choices else returned[1].float(),
        returned[-1].float().reshape(count) if has_critic else features.new_zeros(count),
    )
