"""The one check for a module that has changed. torch lists hooks under private names alone."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from pyacrl.networks import cnn, mlp, protocol, recurrent
from pyacrl.stock import Definitions

# What the fused engine's forward pass stands in for.
LAYERS = Definitions(
    *((kind, "forward") for kind in (nn.Sequential, nn.Linear, nn.LayerNorm, nn.Identity)),
    *((kind, "forward") for kind in (*mlp.ACTIVATIONS.values(), *recurrent.CELLS.values())),
    *((kind, "forward") for kind in (recurrent.Recurrence, recurrent.RecurrentPolicy, cnn.Encoder)),
    *((mlp.MlpPolicy, "forward", "act"), (mlp, "flat", "select"), (protocol, "run_policy")),
    (nn.functional, "linear", "relu", "elu", "silu", "gelu", "layer_norm"),
    (torch, "tanh", "relu"),
)
_SETTINGS = {nn.ELU: "alpha", nn.GELU: "approximate", nn.LayerNorm: "eps"}
_WITH_BUFFERS = (mlp.MlpPolicy, recurrent.RecurrentPolicy)

_OF_MODULE = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_OF_PARAMETER = operator.attrgetter(
    "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)


class ModuleWatch:
    """Cheap enough to ask after every callback and in every `predict`."""

    def __init__(self, policy: nn.Module) -> None:
        self._modules, self._parameters = [*policy.modules()], [*policy.parameters()]
        self._members: list[Any] = [
            d.values() for m in self._modules for d in (m._modules, m._parameters)
        ]
        self._members += [m._buffers.values() for m in self._modules if type(m) in _WITH_BUFFERS]
        self._settings = [(m, _SETTINGS[type(m)]) for m in self._modules if type(m) in _SETTINGS]
        self._hooks = [table for module in self._modules for table in _OF_MODULE(module)]
        self._hooks += [x for p in self._parameters for x in _OF_PARAMETER(p)[1:] if x is not None]
        self._attributes = [*map(vars, self._modules)]
        self._marks = self._measure()

    def has_changed(self) -> bool:
        """In its layers, hooks or parameters. The weights' values do not count."""
        return self._measure() != self._marks

    def _measure(self) -> list[Any]:
        return [
            has_global_hooks(),
            LAYERS.now(),
            *map(id, itertools.chain.from_iterable(self._members)),
            *itertools.chain.from_iterable(self._hooks),
            *map(len, self._attributes),  # a replaced method is a new one
            *itertools.starmap(getattr, self._settings),
            *map(Tensor.data_ptr, self._parameters),
            *map(_OF_PARAMETER, self._parameters),
        ]


def plain_state(owner: object) -> list[Any]:
    """Its numbers, strings and tensor addresses, which a captured graph would freeze."""
    state: list[Any] = []
    for name, value in [*vars(owner).items(), *getattr(owner, "_buffers", {}).items()]:
        if isinstance(value, Tensor):
            state.append(value.data_ptr())
        elif isinstance(value, list):
            state.append(len(value))
        elif isinstance(value, int | float | str) and name != "training":
            state.append(repr(value))
    return state


def signature(policy: nn.Module) -> list[Any]:
    """Stays the same for as long as its settings could build the module again."""
    plain = [
        {
            k: v
            for k, v in vars(each).items()
            if isinstance(v, int | float | str) and k != "training"
        }
        for each in policy.modules()
    ]
    altered = has_hooks(policy), any(map(is_patched, policy.modules())), LAYERS.replaced()
    return [repr(policy), [name for name, _ in policy.named_parameters()], plain, altered]


def is_patched(module: nn.Module) -> bool:
    return not vars(module).keys().isdisjoint(("forward", "act"))


def has_global_hooks() -> bool:
    return bool(torch_modules._has_any_global_hook())


def has_hooks(policy: nn.Module) -> bool:
    return bool(hooked_module(policy) or hooked_parameter(policy))


def hooked_module(policy: nn.Module) -> str | None:
    """The name of the first with a hook."""
    found = (name for name, module in policy.named_modules() if any(_OF_MODULE(module)))
    return next((name or "the policy" for name in found), None)


def hooked_parameter(policy: nn.Module) -> str | None:
    return next((name for name, p in policy.named_parameters() if any(_OF_PARAMETER(p)[1:])), None)


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)
