"""Refuses an assignment to an agent that would change nothing."""

import dataclasses
import difflib
import functools
from types import CodeType

from pyacrl.config import CONFIGS

_SETTINGS = {field.name for config in CONFIGS.values() for field in dataclasses.fields(config)}
# What users of other libraries assign.
_FOREIGN = {"lr", "lr_schedule", "env", "n_envs", "rollout_buffer", "policy_kwargs", "use_sde"}
_OWN = {"ranks", "trainer", "device_reason", "env_source"}


def refusal(agent: object, name: str) -> str | None:
    """None for a name that is the user's own, or that the user's subclass reads."""
    if name in _OWN and name in vars(agent):
        return f"{name} cannot be changed"
    kind: type = type(agent)
    return _of_setting(kind, name)


@functools.cache
def _of_setting(kind: type, name: str) -> str | None:
    is_setting = name in _FOREIGN or difflib.get_close_matches(name, _SETTINGS, 1, cutoff=0.9)
    if not is_setting or name in _names_in_subclass(kind):
        return None
    return (
        f"assigning {name} would have no effect: settings are given to the constructor, "
        "or changed by agent.configure(setting=value)"
    )


def _names_in_subclass(kind: type) -> set[str]:
    own = [each for each in kind.__mro__ if not each.__module__.startswith("pyacrl.")]
    members = [getattr(x, "fget", x) for each in own for x in vars(each).values()]
    codes = [x.__code__ for x in members if hasattr(x, "__code__")]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name for code in codes for name in code.co_names}
