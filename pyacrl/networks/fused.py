"""Binds the native kernels to a module's own parameters, where they compute what it would."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyacrl.networks import watch
from pyacrl.networks.cnn import Encoder
from pyacrl.networks.encoding import Encoding
from pyacrl.networks.mlp import ACTIVATIONS, MlpPolicy
from pyacrl.networks.recurrent import CELLS, Recurrence, RecurrentPolicy
from pyacrl.spaces import Layout

Slot = dict[str, Tensor | None]
Slots = Mapping[Tensor, Slot]

_ACTIVATIONS = {kind: name for name, kind in ACTIVATIONS.items()}
_CELLS = {kind: name for name, kind in CELLS.items()}
_KERNELS_SETTINGS = {"alpha": 1.0, "approximate": "none", "eps": 1e-5}  # torch's defaults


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
    actor_columns: Tensor | None = None
    memories: tuple[Sequence[nn.Module], ...] = ()  # those that are shared, or each tower's

    def kinds(self) -> set[str]:
        """What it has besides linear layers, by the names of their settings."""
        stacks = [each for each in (self.trunk, self.actor, self.critic) if each is not None]
        layers = {type(layer) for stack in stacks for layer in stack.children()}
        others = {"layer_norm": nn.LayerNorm in layers, "recurrent": bool(self.memories)}
        others["critic_only"] = self.actor_columns is not None
        head: Any = [*self.actor.modules()][-1]
        others["mixed actions"] = self.log_std is not None and getattr(
            head, "out_features", 0
        ) > len(self.log_std)
        found = {name for name, kind in ACTIVATIONS.items() if kind in layers}
        return found | {name for name, is_there in others.items() if is_there}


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
    is_recurrent = type(policy) is RecurrentPolicy
    heads = policy.heads if is_recurrent else policy
    if type(heads) is not MlpPolicy:
        raise Unfusable(f"the policy is a {type(heads).__name__}, not a plain MlpPolicy")
    require_plain_modules(policy)
    parts = Parts(*(getattr(heads, name) for name in Parts._fields[:-1]))
    if not isinstance(policy, RecurrentPolicy):
        return parts
    encoder, memories, depth = policy.encoder, [*policy.memories], policy.depth
    if type(encoder) is not Encoder or any(type(x) is not nn.Identity for x in encoder.parts):
        raise Unfusable("it has no kernels for the encoder")
    if parts.actor_columns is not None or len(memories) not in (depth, 2 * depth):
        raise Unfusable("its memories or its heads have been rearranged")
    towers = tuple(memories[first : first + depth] for first in range(0, len(memories), depth))
    return parts._replace(actor_columns=policy.actor_columns, memories=towers)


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
    binder, inputs = _Binder(slots), encoding.layout.width
    columns = [] if policy.actor_columns is None else policy.actor_columns.tolist()
    remembered, for_actor = binder.memories(policy.memories[:1], len(columns) or inputs)
    own_memories, for_critic = binder.memories(policy.memories[1:], inputs)
    trunk, for_actor = binder.layers(policy.trunk, for_actor, None)
    is_shared = bool(trunk) or len(policy.memories) == 1
    if is_shared and (columns or own_memories):
        raise Unfusable("its actor and critic share some layers and not those before them")
    *actor, policy_head = binder.layers(policy.actor, for_actor, actions.width)[0]
    critic, value_head = [], None
    if with_critic:
        if policy.critic is None:
            raise Unfusable("the policy has no critic")
        for_critic = for_actor if is_shared else for_critic
        *critic, value_head = binder.layers(policy.critic, for_critic, 1)[0]
    log_std = binder.take(policy.log_std, actions.continuous) if actions.continuous else None
    if is_shared and (actor or critic):
        raise Unfusable("it has hidden layers both in and after a shared trunk")
    if len(binder.activations) > 1:
        raise Unfusable("it mixes activations")
    if is_shared and not with_actor:
        raise Unfusable("it cannot fit the critic and hold a shared trunk still")
    acting = {"hidden": trunk or actor, "policy": policy_head, "value": None, "log_std": log_std}
    acting |= {"columns": columns, "memories": remembered}
    valuing = {"hidden": critic, "policy": None, "value": value_head, "log_std": None}
    valuing["memories"] = own_memories
    towers = [acting, valuing] if with_actor else [valuing]
    if with_actor and (is_shared or not with_critic):
        towers = [acting | {"value": value_head}]
    activation = next(iter(binder.activations), "tanh")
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
    return core, [*binder.unused]


class _Binder:
    """Describes layers to the kernels. Each method also gives the width of their outputs."""

    def __init__(self, slots: Slots) -> None:
        self.unused, self.activations = dict(slots), set[str]()

    def take(self, parameter: Any, *shape: int) -> Slot:
        if type(parameter) is not nn.Parameter or parameter not in self.unused:
            raise Unfusable("a layer has no bias, or shares or computes its weights")
        if parameter.shape != shape or not parameter.is_contiguous():
            raise Unfusable(f"a parameter of shape {tuple(parameter.shape)} does not fit its place")
        return self.unused.pop(parameter)

    def layers(self, stack: Any, inputs: int, outputs: int | None) -> tuple[list[Any], int]:
        """Linear layers with any layer norm and an activation, then any head of `outputs`."""
        if type(stack) is not nn.Sequential:
            raise Unfusable("its layers are not Linear and activation in turn")
        found, is_open = list[Any](), False  # the last linear layer still lacks its activation
        layer: Any
        for i, layer in enumerate(stack):
            kind = type(layer)
            if kind is nn.Linear and not is_open:
                width = outputs if outputs and i == len(stack) - 1 else len(layer.weight)
                found.append(self._linear(layer.weight, layer.bias, width, inputs))
                inputs, is_open = width, True
            elif kind is nn.LayerNorm and type(stack[i - 1]) is nn.Linear and is_open:
                found[-1]["gain"] = self.take(layer.weight, inputs)
                found[-1]["shift"] = self.take(layer.bias, inputs)
            elif kind in _ACTIVATIONS and is_open:
                self.activations.add(_ACTIVATIONS[kind])
                is_open = False
            else:
                raise Unfusable(f"it does not know a {kind.__name__} in that position")
            for name, value in _KERNELS_SETTINGS.items():
                if getattr(layer, name, value) != value:
                    raise Unfusable(f"its {kind.__name__} kernel has {name}={value!r}")
        if is_open != (outputs is not None) or (is_open and "gain" in found[-1]):
            raise Unfusable("its layers are not Linear and activation in turn")
        return found, inputs

    def memories(self, towers: Sequence[Sequence[Any]], inputs: int) -> tuple[list[Any], int]:
        """Of one tower, or of none."""
        found = []
        for memory in (each for tower in towers for each in tower):
            name = _CELLS.get(type(memory.cell)) if type(memory) is Recurrence else None
            if name is None or memory.is_lstm != (name == "lstm"):
                raise Unfusable("it does not know that kind of memory")
            cell, size, recurrent = memory.cell, memory.cell.hidden_size, None
            rows = len(cell.weight_ih)
            own = self._linear(cell.weight_ih, cell.bias_ih, rows, inputs)
            if name != "mingru":
                recurrent = self._linear(cell.weight_hh, cell.bias_hh, rows, size)
            found.append({"cell": name, "input": own, "recurrent": recurrent})
            inputs = size
        return found, inputs

    def _linear(self, weight: Any, bias: Any, outputs: int, inputs: int) -> dict[str, Slot]:
        return {"weight": self.take(weight, outputs, inputs), "bias": self.take(bias, outputs)}
