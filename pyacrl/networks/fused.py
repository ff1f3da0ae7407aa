"""Binds the native kernels to a module's own parameters, where they compute what it would."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyacrl.networks import watch
from pyacrl.networks.encoding import Encoding
from pyacrl.networks.mlp import ACTIVATIONS, MlpPolicy
from pyacrl.spaces import Layout

Slot = dict[str, Tensor | None]
Slots = Mapping[Tensor, Slot]

_ACTIVATIONS = {ACTIVATIONS[name]: name for name in ("tanh", "relu")}


class Unfusable(Exception):
    """Its message is the reason."""


class Parts(NamedTuple):
    """A policy's layers, named as in an MlpPolicy."""

    trunk: nn.Module
    actor: nn.Module
    critic: nn.Module | None
    log_std: nn.Parameter | None
    action_offset: Tensor | None = None
    action_scale: Tensor | None = None


def slot(
    value: Tensor,
    gradient: Tensor | None = None,
    first: Tensor | None = None,
    second: Tensor | None = None,
) -> Slot:
    """A parameter's arrays. One that only acts needs no gradient and no moments."""
    moments = {"first_moment": first, "second_moment": second}
    return {"value": value.detach(), "gradient": gradient, **moments}


def require_plain_gradients(policy: nn.Module) -> None:
    for name, parameter in policy.named_parameters():
        if not parameter.requires_grad:
            raise Unfusable(f"{name} is frozen")
    if hooked := watch.hooked_parameter(policy):
        raise Unfusable(f"{hooked} has a gradient hook")


def require_plain_modules(policy: nn.Module) -> None:
    if watch.has_global_hooks():
        raise Unfusable("a global module hook is registered")
    if patched := watch.LAYERS.replaced():
        raise Unfusable(f"{patched[0]} is replaced")
    replaced = (name for name, module in policy.named_modules() if watch.is_patched(module))
    if (name := watch.hooked_module(policy) or next(replaced, None)) is not None:
        raise Unfusable(f"{name or 'the policy'} has a hook or a replaced forward")


def parts_of(policy: nn.Module) -> Parts:
    if type(policy) is not MlpPolicy:
        raise Unfusable(f"the policy is a {type(policy).__name__}, not a plain MlpPolicy")
    if policy.actor_columns is not None:
        raise Unfusable("the actor sees a part of the observation")
    require_plain_modules(policy)
    return Parts(*(getattr(policy, name) for name in Parts._fields))


def fuse(
    policy: Parts,
    slots: Slots,
    encoding: Encoding,
    actions: Layout,
    threads: int,
    tf32: bool = False,
    with_actor: bool = True,
    with_critic: bool = True,
) -> tuple[Any, list[Tensor]]:
    """The native network, and the parameters that it has no place for."""
    activations, unused = set[type[nn.Module]](), dict(slots)

    def take(parameter: Any, *shape: int) -> Slot:
        if type(parameter) is not nn.Parameter or parameter not in unused:
            raise Unfusable("a layer has no bias, or shares or computes its weights")
        if parameter.shape != shape or not parameter.is_contiguous():
            raise Unfusable(f"a parameter of shape {tuple(parameter.shape)} does not fit its place")
        return unused.pop(parameter)

    def layers(stack: nn.Module | None, inputs: int, outputs: int | None) -> tuple[list[Any], int]:
        """Linear layers, each followed by an activation unless it is the head of `outputs`."""
        if type(stack) is not nn.Sequential or len(stack) % 2 != (outputs is not None):
            raise Unfusable("its layers are not Linear and activation in turn")
        found = []
        layer: Any
        for i, layer in enumerate(stack):
            if type(layer) not in (_ACTIVATIONS if i % 2 else (nn.Linear,)):
                raise Unfusable(f"it does not know a {type(layer).__name__} in that position")
            if i % 2:
                activations.add(type(layer))
                continue
            width = outputs if outputs and i == len(stack) - 1 else len(layer.weight)
            weight, inputs = take(layer.weight, width, inputs), width
            found.append({"weight": weight, "bias": take(layer.bias, width)})
        return found, inputs

    trunk, features = layers(policy.trunk, encoding.layout.width, None)
    *actor, policy_head = layers(policy.actor, features, actions.width)[0]
    if with_critic and policy.critic is None:
        raise Unfusable("the policy has no critic")
    *critic, value_head = layers(policy.critic, features, 1)[0] if with_critic else [None]
    log_std = None if actions.choices else take(policy.log_std, actions.width)
    if trunk and (actor or critic):
        raise Unfusable("it has hidden layers both in and after a shared trunk")
    if len(activations) > 1:
        raise Unfusable("it mixes activations")
    if trunk and not with_actor:
        raise Unfusable("it cannot fit the critic and hold a shared trunk still")
    acting = {"hidden": trunk or actor, "policy": policy_head, "value": None, "log_std": log_std}
    valuing = {"hidden": critic, "policy": None, "value": value_head, "log_std": None}
    towers = [acting, valuing] if with_actor else [valuing]
    if with_actor and (trunk or not with_critic):
        towers = [acting | {"value": value_head}]
    activation = _ACTIVATIONS[activations.pop()] if activations else "tanh"
    try:
        core = encoding.place.backend.Network(
            encoding.core,
            towers=towers,
            activation=activation,
            tf32=tf32,
            threads=threads,
            action_offset=policy.action_offset,
            action_scale=policy.action_scale,
        )
    except ValueError as error:
        raise Unfusable(str(error)) from None
    return core, [*unused]
