"""Decides whether the fused engine computes what a module would, and binds it to that module."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as module_internals

from pyacrl.checks import MAX_COUNT
from pyacrl.networks.mlp import MlpPolicy
from pyacrl.rollout.actors import FusedActor
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.training.optimizer import Optimizer


class Unfusable(Exception):
    """Its message is the reason."""


class FusedUpdate(NamedTuple):
    """An algorithm's update, as settings of the fused engine's one loss."""

    epochs: int
    batch_size: int = MAX_COUNT  # everything
    kl_limit: float = math.inf
    use_ratio: bool = False
    normalize_advantage: bool = False
    clip_range_vf: float = math.inf
    ent_coef: float = 0.0
    vf_coef: float = 0.5


class Parts(NamedTuple):
    """A policy's layers, named as in an MlpPolicy."""

    trunk: nn.Module
    actor: nn.Module
    critic: nn.Module | None
    log_std: nn.Parameter | None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(module_internals._has_any_global_hook())


def fingerprint(policy: nn.Module) -> list[Any]:
    """Changes whenever a fused binding or a captured graph of `policy` may have gone stale."""
    marks: list[Any] = [has_global_hooks()]
    pending: list[Any] = [policy]
    while pending:  # by hand: modules() and parameters() would cost more than a small predict()
        module = pending.pop()
        if module is None:
            continue
        pending += module._modules.values()
        marks += (module, has_hooks(module), "forward" in module.__dict__)
        for p in module._parameters.values():
            if p is not None:
                hooked = bool(p._backward_hooks or p._post_accumulate_grad_hooks)
                marks += (id(p), p.data_ptr(), p.requires_grad, hooked)
    return marks


def require_plain_gradients(policy: nn.Module) -> None:
    for name, parameter in policy.named_parameters():
        if not parameter.requires_grad:
            raise Unfusable(f"{name} is frozen")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Unfusable(f"{name} has a gradient hook")


def require_plain_modules(policy: nn.Module) -> None:
    if has_global_hooks():
        raise Unfusable("a global module hook is registered")
    for name, module in policy.named_modules():
        if has_hooks(module) or "forward" in vars(module):
            raise Unfusable(f"{name or 'the policy'} has a hook or a replaced forward")


def fuse(
    policy: nn.Module,
    optimizer: Optimizer,
    buffer: RolloutBuffer,
    tf32: bool,
    with_actor: bool = True,
    with_critic: bool = True,
) -> FusedActor:
    if type(policy) is not MlpPolicy:
        raise Unfusable(f"the policy is a {type(policy).__name__}, not a plain MlpPolicy")
    require_plain_modules(policy)
    if str(optimizer.gradient.device) != buffer.place.name:
        raise Unfusable(f"it has no kernels for {optimizer.gradient.device}")
    parts = Parts(policy.trunk, policy.actor, policy.critic, policy.log_std)
    return fuse_parts(parts, optimizer.native_views(), buffer, tf32, with_actor, with_critic)


def fuse_parts(
    policy: Parts,
    views: dict[torch.Tensor, Any],
    buffer: RolloutBuffer,
    tf32: bool = False,
    with_actor: bool = True,
    with_critic: bool = True,
) -> FusedActor:
    """`views` has each parameter's weights, gradient and two moments. Those bound are removed."""
    activations = set[type]()

    def take(parameter: Any, *shape: int) -> dict[str, Any]:
        if type(parameter) is not nn.Parameter or parameter not in views:
            raise Unfusable("a layer has no bias, or shares or computes its weights")
        if parameter.shape != shape or not parameter.is_contiguous():
            raise Unfusable(f"a parameter of shape {tuple(parameter.shape)} does not fit its place")
        names = "value", "gradient", "first_moment", "second_moment"
        return dict(zip(names, views.pop(parameter), strict=True))

    def layers(stack: nn.Module | None, inputs: int, outputs: int | None) -> tuple[list[Any], int]:
        """Linear layers, each followed by an activation unless it is the head of `outputs`."""
        if type(stack) is not nn.Sequential or len(stack) % 2 != (outputs is not None):
            raise Unfusable("its layers are not Linear and activation in turn")
        found = []
        layer: Any
        for i, layer in enumerate(stack):
            if type(layer) not in ((nn.Tanh, nn.ReLU) if i % 2 else (nn.Linear,)):
                raise Unfusable(f"it does not know a {type(layer).__name__} in that position")
            if i % 2:
                activations.add(type(layer))
                continue
            width = outputs if outputs and i == len(stack) - 1 else len(layer.weight)
            found.append(
                {"weight": take(layer.weight, width, inputs), "bias": take(layer.bias, width)}
            )
            inputs = width
        return found, inputs

    actions = buffer.action_layout
    trunk, features = layers(policy.trunk, buffer.observation_layout.width, None)
    *actor, policy_head = layers(policy.actor, features, actions.width)[0]
    if with_critic and policy.critic is None:
        raise Unfusable("the policy has no critic")
    *critic, value_head = layers(policy.critic, features, 1)[0] if with_critic else [None]
    log_std = None if actions.choices else take(policy.log_std, actions.width)
    if trunk and (actor or critic):
        raise Unfusable("it has hidden layers both in and after a shared trunk")
    if len(activations) > 1:
        raise Unfusable("it mixes activations")
    towers: list[tuple[Any, ...]]
    if not with_actor:
        if trunk:
            raise Unfusable("it cannot fit the critic and hold a shared trunk still")
        towers = [(critic, None, value_head, None)]
    elif trunk or not with_critic:
        towers = [(trunk or actor, policy_head, value_head, log_std)]
    else:
        towers = [(actor, policy_head, None, log_std), (critic, None, value_head, None)]
    try:
        network = buffer.place.backend.Network(
            buffer.encoding,
            towers=[
                dict(zip(("hidden", "policy", "value", "log_std"), t, strict=True)) for t in towers
            ],
            activation="relu" if nn.ReLU in activations else "tanh",
            tf32=tf32,
            threads=buffer._threads,
        )
    except ValueError as error:
        raise Unfusable(str(error)) from None
    return FusedActor(network, policy.log_std, buffer)


def bind_learner(actor: FusedActor, buffer: RolloutBuffer) -> Any:
    try:
        return buffer.place.backend.Learner(actor.network, buffer.core)
    except ValueError as error:
        raise Unfusable(str(error)) from None
