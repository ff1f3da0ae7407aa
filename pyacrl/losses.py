"""The terms of the policy-gradient losses, as functions of torch tensors.

Each takes tensors with an entry for each sample, and an optional `mask` of the same shape that is
True for the samples to keep. A loss is the mean over those samples. The others reach neither the
result nor the gradient, even if they hold NaN.

Shapes must agree, since nothing is ever broadcast, but a last axis of length 1 may be there or not.
No gradient flows into advantages, returns or an argument whose name begins with `old`.
"""

import math

import torch
from torch import Tensor


def policy_gradient_loss(
    log_probs: Tensor, advantages: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Gives the mean of `-log_probs * advantages`, the loss of REINFORCE, VPG and A2C."""
    (log_probs, advantages), mask = _aligned(mask, log_probs, advantages.detach())
    return -_mean(log_probs * advantages, mask)


def clipped_surrogate_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip_range: float | Tensor = 0.2,
    mask: Tensor | None = None,
) -> Tensor:
    """Gives PPO's loss, the mean of `-min(r * A, clip(r, 1 - clip_range, 1 + clip_range) * A)`.

    Args:
        log_probs: Of the actions that were taken, under the policy as it is now.
        old_log_probs: Of the same actions, when they were taken. `r` is the ratio of the new
            probability to the old.
        advantages: `A`, the advantage of each action.
        clip_range: How far from 1 a ratio may go and still lower the loss.
        mask: The samples to keep.
    """
    (new, old, advantages), mask = _aligned(
        mask, log_probs, old_log_probs.detach(), advantages.detach()
    )
    ratios = (new - old).exp()
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    return -_mean(torch.minimum(ratios * advantages, clipped * advantages), mask)


def value_loss(
    values: Tensor,
    returns: Tensor,
    old_values: Tensor | None = None,
    clip_range: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Gives the critic's loss, the mean squared difference between `values` and `returns`.

    Args:
        values: The critic's estimates as they are now.
        returns: Their targets.
        old_values: The estimates at the time of the rollout. Only `clip_range` needs them.
        clip_range: If given, a value counts as at most this far from its old value.
        mask: The samples to keep.
    """
    if clip_range is not None:
        if old_values is None:
            raise ValueError("clip_range needs old_values")
        (values, old), mask = _aligned(mask, values, old_values.detach())
        values = old + (values - old).clamp(-clip_range, clip_range)
    (values, returns), mask = _aligned(mask, values, returns.detach())
    return _mean((values - returns).square(), mask)


def entropy_loss(entropies: Tensor, mask: Tensor | None = None) -> Tensor:
    """Gives minus the mean entropy, so that minimising it keeps a policy exploring."""
    (entropies,), mask = _aligned(mask, entropies)
    return -_mean(entropies, mask)


def approx_kl(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor | None = None) -> Tensor:
    """Estimates KL(old || new) from the log-probabilities of actions that the old policy drew.

    It is the mean of `r - 1 - log r`, where `r` is the ratio of the new probability to the old.
    That estimate is unbiased, and never negative.
    """
    (new, old), mask = _aligned(mask, log_probs, old_log_probs.detach())
    log_ratios = new - old
    return _mean(log_ratios.expm1() - log_ratios, mask)


def categorical_kl(logits: Tensor, old_logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Gives the exact mean KL(old || new) of discrete actions, from `[..., actions]` logits."""
    (new, old), mask = _aligned_rows(mask, logits, old_logits.detach())
    new, old = new.log_softmax(-1), old.log_softmax(-1)
    gaps = torch.where(old == -math.inf, 0, old - new)  # an impossible action adds 0, not NaN
    return _mean((old.exp() * gaps).sum(-1), mask)


def gaussian_kl(
    means: Tensor,
    log_stds: Tensor,
    old_means: Tensor,
    old_log_stds: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Gives the exact mean KL(old || new) of Gaussian actions, from `[..., size]` means.

    The logs of the standard deviations have the same shape, or are one row for all samples.
    """
    spreads = log_stds.expand_as(means), old_log_stds.detach().expand_as(old_means)
    (new, old, log_stds, old_log_stds), mask = _aligned_rows(
        mask, means, old_means.detach(), *spreads
    )
    log_ratios = 2 * (old_log_stds - log_stds)  # of the variances
    terms = log_ratios.expm1() - log_ratios + ((new - old) / log_stds.exp()).square()
    return _mean(0.5 * terms.sum(-1), mask)


def clip_fraction(
    log_probs: Tensor, old_log_probs: Tensor, clip_range: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """Gives the share of samples whose probability ratio is more than `clip_range` from 1."""
    (new, old), mask = _aligned(mask, log_probs.detach(), old_log_probs.detach())
    return _mean(((new - old).expm1().abs() > clip_range).to(new.dtype), mask)


def standardize(advantages: Tensor, mask: Tensor | None = None) -> Tensor:
    """Shifts and scales advantages to mean 0 and standard deviation 1, keeping their shape.

    A lone sample is left as it is.
    """
    (advantages,), mask = _aligned(mask, advantages)
    if mask is None:
        if advantages.numel() < 2:
            return advantages
        deviation, mean = torch.std_mean(advantages)
        return (advantages - mean) / (deviation + 1e-8)
    count = mask.sum()
    centred = torch.where(mask, advantages - _mean(advantages, mask), 0)
    deviation = (centred.square().sum() / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), advantages)


def _aligned(mask: Tensor | None, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    every = [*tensors] if mask is None else [*tensors, mask]
    shapes = [tensor.shape for tensor in every]
    if shapes.count(shapes[0]) < len(shapes):
        shape = min(shapes, key=len)
        if any(each not in (shape, (*shape, 1)) for each in shapes):
            raise ValueError(f"shapes differ: {', '.join(str(tuple(each)) for each in shapes)}")
        every = [tensor if tensor.shape == shape else tensor.squeeze(-1) for tensor in every]
    if mask is None:
        return every, None
    keep = every.pop().bool()
    # Inputs are masked, not only the result: a NaN in the padding would still reach the gradient.
    return [torch.where(keep, tensor, 0) for tensor in every], keep


def _aligned_rows(mask: Tensor | None, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """`_aligned` for tensors that hold a row for each sample."""
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"shapes differ: {', '.join(str(tuple(each.shape)) for each in tensors)}")
    if mask is None:
        return [*tensors], None
    samples = tensors[0].shape[:-1]
    if mask.shape not in (samples, (*samples, 1)):
        raise ValueError(f"mask must have shape {tuple(samples)}, not {tuple(mask.shape)}")
    keep = mask.reshape(samples).bool()
    return [torch.where(keep.unsqueeze(-1), tensor, 0) for tensor in tensors], keep


def _mean(terms: Tensor, mask: Tensor | None) -> Tensor:
    return terms.mean() if mask is None else terms.sum() / mask.sum().clamp(min=1)
