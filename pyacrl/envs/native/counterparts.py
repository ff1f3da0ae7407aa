"""Gymnasium's own env for each native id, as it was shipped, and what a user has changed in it."""

import functools
import importlib.util
import inspect
from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

_CONTROL, _TEXT = "gymnasium.envs.classic_control", "gymnasium.envs.toy_text"
# Not read from the registry, which users may have edited.
ENTRY_POINTS = {
    "CartPole-v1": f"{_CONTROL}.cartpole:CartPoleEnv",
    "Pendulum-v1": f"{_CONTROL}.pendulum:PendulumEnv",
    "Acrobot-v1": f"{_CONTROL}.acrobot:AcrobotEnv",
    "MountainCar-v0": f"{_CONTROL}.mountain_car:MountainCarEnv",
    "MountainCarContinuous-v0": f"{_CONTROL}.continuous_mountain_car:Continuous_MountainCarEnv",
    "FrozenLake-v1": f"{_TEXT}.frozen_lake:FrozenLakeEnv",
    "FrozenLake8x8-v1": f"{_TEXT}.frozen_lake:FrozenLakeEnv",
    "CliffWalking-v1": f"{_TEXT}.cliffwalking:CliffWalkingEnv",
    "Taxi-v4": f"{_TEXT}.taxi:TaxiEnv",
}
_REGISTERED_KEYWORDS = {"FrozenLake8x8-v1": {"map_name": "8x8"}}


def counterpart_class(env_id: str) -> Any:
    return _pristine(ENTRY_POINTS[env_id])[1]


@functools.cache
def class_defaults(env_id: str) -> Mapping[str, Any]:
    parameters = inspect.signature(counterpart_class(env_id)).parameters
    return {name: each.default for name, each in parameters.items() if name != "render_mode"}


def shipped_keywords(env_id: str) -> dict[str, Any]:
    return {**class_defaults(env_id), **_REGISTERED_KEYWORDS.get(env_id, {})}


def patched_member(entry_point: str) -> str | None:
    """The first name in the class that is not as its source has it."""
    live, pristine = load_env_creator(entry_point), _pristine(entry_point)[1]
    return first_difference(vars(live), vars(pristine), {"metadata"})


def patched_name(env_id: str) -> str | None:
    """The same for the counterpart's class, and for the module around it."""
    module, pristine = _pristine(ENTRY_POINTS[env_id])
    live = importlib.import_module(module.__name__)
    return patched_member(ENTRY_POINTS[env_id]) or first_difference(
        vars(live), vars(module), {pristine.__name__}
    )


def first_difference(
    found: Mapping[str, Any], wanted: Mapping[str, Any], ignored: Set[str] = frozenset()
) -> str | None:
    """A name whose value differs. Python's own bookkeeping does not count, but `__init__` does."""
    for name in (found.keys() | wanted.keys()) - ignored:
        here, there = found.get(name), wanted.get(name)
        if (not name.startswith("__") or callable(here)) and not is_same(here, there):
            return name
    return None


def is_same(found: Any, wanted: Any) -> bool:
    if found is wanted:
        return True
    if type(found) is not type(wanted):
        return False
    if isinstance(wanted, staticmethod | classmethod):
        return is_same(found.__func__, wanted.__func__)
    if isinstance(wanted, property):
        return is_same(found.fget, wanted.fget)
    if isinstance(wanted, FunctionType):
        return found.__code__ == wanted.__code__ and is_same(
            found.__defaults__, wanted.__defaults__
        )
    if isinstance(wanted, type):  # a neighbour in the module, such as its vector env
        return bool(found.__module__ == wanted.__module__)
    if isinstance(wanted, np.ndarray):
        return bool(found.shape == wanted.shape and found.tobytes() == wanted.tobytes())
    if isinstance(wanted, gymnasium.spaces.Box):  # its own == allows a tolerance, and is slow
        return is_same(found.low, wanted.low) and is_same(found.high, wanted.high)
    try:
        return bool(found == wanted)
    except ValueError:  # arrays inside a container
        return False


@functools.cache
def _pristine(entry_point: str) -> tuple[ModuleType, Any]:
    """A second copy of a module and of its class, which no user's code can have touched."""
    module_name, _, class_name = entry_point.partition(":")
    spec = importlib.util.find_spec(module_name)
    if spec is None or spec.loader is None:
        raise ImportError(f"there is no module {module_name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, getattr(module, class_name)
