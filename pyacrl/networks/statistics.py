"""Remembers the observation statistics that a module was trained under, for its next agent."""

import weakref
from typing import Any

from torch import nn

from pyacrl.networks.mlp import MlpPolicy

# An MlpPolicy holds its own, which then go with its copies. Users' modules are left untouched.
_OF_MODULES = weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]()


def remember(policy: nn.Module, statistics: dict[str, Any]) -> None:
    """With an empty dict, it is as if the module had never been trained."""
    if _OF_MODULES.get(policy) is statistics:
        return
    _OF_MODULES[policy] = statistics
    for module in policy.modules():
        if isinstance(module, MlpPolicy):
            module.trained_under = statistics


def recall(policy: nn.Module) -> dict[str, Any]:
    """Those of the module, or of the first trained one inside it."""
    found = (vars(each).get("trained_under") or _OF_MODULES.get(each) for each in policy.modules())
    return next(filter(None, found), {})
