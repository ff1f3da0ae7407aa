"""Lets native envs take steps for Gymnasium's own, where they are provably the same.

The model keeps the envs that it was given. Their state is lent to a native batch while nothing can
look at them, and comes back before anything does.
"""

import copy
import functools
import importlib.util
import sys
from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from pyacrl.envs import native_envs
from pyacrl.envs.native.seeding import move_generator
from pyacrl.sb3.stock import is_stock, require_stock
from pyacrl.sb3.vec_env import VecEnv
from pyacrl.training.fusion import Unfusable

Recipe = tuple[str, int, dict[str, Any]]  # id, time limit, keywords

_WRAPPERS = (Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker)  # outermost first
# Attributes that are lent, or that have no bearing on a step.
_MOVING = frozenset(
    {"state", "s", "_np_random", "_np_random_seed", "spec", "render_mode", "last_u", "lastaction"}
    | {"screen", "clock", "surf", "isopen", "taxi_orientation"}
)


class Twin:
    """A native batch for the envs of `original`. Raises Unfusable if there is none."""

    def __init__(self, original: DummyVecEnv, threads: int) -> None:
        self.original, self.is_lent = original, False
        self._threads = threads
        self._build(self._unwrap())

    def _build(self, recipe: Recipe) -> None:
        env_id, limit, keywords = recipe
        self._pristine = _pristine_module(str(gymnasium.spec(env_id).entry_point))
        settings = {"max_episode_steps": limit, "threads": self._threads, "render_mode": None}
        try:
            count = self.original.num_envs
            self.envs = VecEnv(env_id, count, seed=0, monitor=False, env_kwargs=settings | keywords)
        except (TypeError, ValueError) as error:
            raise Unfusable(f"the native {env_id} differs: {error}") from None
        self.envs.reset()
        self._state_name = "state" if self.envs.vector_env.table is None else "s"
        self._reference, self._recipe = self._pristine[1](**keywords), recipe

    def borrow(self) -> None:
        """Takes the envs' state, or raises Unfusable if they have been changed in any other way."""
        if not _is_same(recipe := self._unwrap(), self._recipe):
            self._build(recipe)
        kind = self._require_pristine_class()
        for base in self._bases:
            if type(base) is not kind:
                raise Unfusable(f"it is a {type(base).__name__}")
            if (name := _difference(vars(base), vars(self._reference), _MOVING)) is not None:
                raise Unfusable(f"its {name} was changed")
        generators = [base.np_random for base in self._bases]
        bits = {id(g.bit_generator) for g in generators if type(g) is np.random.Generator}
        if len(bits) < len(generators):
            raise Unfusable("its random generator is shared or was replaced")
        states = [getattr(base, self._state_name, None) for base in self._bases]
        if any(state is None for state in states) or any(m.needs_reset for m in self._monitors):
            raise Unfusable("it needs a reset")

        native = self.envs.vector_env
        try:
            native.set_attr(self._state_name, states)
            native.set_attr("np_random", generators)
        except (TypeError, ValueError) as error:
            raise Unfusable(str(error)) from None
        snapshot = native.get_state()
        snapshot["elapsed"][:] = [limit._elapsed_steps for limit in self._limits] or 0
        native.set_state(snapshot)
        self.envs.monitors, self.envs.reset_infos = self._monitors, self.original.reset_infos
        self.is_lent = True

    def give_back(self) -> None:
        if not self.is_lent:
            return
        self.is_lent = False
        native = self.envs.vector_env
        states = native.get_attr(self._state_name)
        for base, state, stream in zip(self._bases, states, native.streams, strict=True):
            setattr(base, self._state_name, copy.copy(state))
            move_generator(base.np_random, stream)
        for limit, elapsed in zip(
            self._limits, native.get_state()["elapsed"].tolist(), strict=False
        ):
            limit._elapsed_steps = elapsed

    def _unwrap(self) -> Recipe:
        """Finds each env's parts. Returns the recipe that they all share."""
        require_stock("the vector env", self.original, DummyVecEnv)
        self._bases: list[Any] = []
        self._monitors: list[Any] = []
        self._limits: list[Any] = []
        recipes = []
        env: Any
        for env in self.original.envs:
            limit = -1
            for wrapper in _WRAPPERS:
                if not is_stock(env, [wrapper]):
                    continue
                if wrapper is Monitor:
                    if env.info_keywords or env.reset_keywords:
                        raise Unfusable("its Monitor has keywords")
                    self._monitors.append(env)
                elif wrapper is TimeLimit:
                    limit = env._max_episode_steps
                    self._limits.append(env)
                env = env.env
            if isinstance(env, gymnasium.Wrapper):
                raise Unfusable(f"it has a {type(env).__name__} wrapper")
            if env.spec is None or env.spec.id not in native_envs():
                raise Unfusable(f"{env.spec.id if env.spec else type(env).__name__} is not native")
            if env.render_mode == "human":
                raise Unfusable("it draws every step")
            keywords = {key: v for key, v in env.spec.kwargs.items() if key != "render_mode"}
            recipes.append((env.spec.id, limit, keywords))
            self._bases.append(env)
        is_uniform = all(_is_same(recipe, recipes[0]) for recipe in recipes[1:])
        if not is_uniform or len(self._monitors) not in (0, len(recipes)):
            raise Unfusable("the envs differ from each other")
        return recipes[0]

    def _require_pristine_class(self) -> type:
        module, pristine = self._pristine
        live = sys.modules[module.__name__]
        kind: type = getattr(live, pristine.__name__)
        name = _difference(vars(kind), vars(pristine), {"metadata"}) or _difference(
            vars(live), vars(module), {pristine.__name__}
        )
        if name is not None:
            raise Unfusable(f"{name} was changed in {module.__name__}")
        return kind


@functools.cache
def _pristine_module(entry_point: str) -> tuple[ModuleType, type]:
    """A second copy of the env's module and class, which no user's code can have touched."""
    if not entry_point.startswith("gymnasium.envs."):
        raise Unfusable("its id does not name one of Gymnasium's own envs")
    module_name, _, class_name = entry_point.partition(":")
    home = getattr(importlib.import_module(module_name), class_name).__module__
    spec = importlib.util.find_spec(home)
    if not home.startswith("gymnasium.envs.") or spec is None or spec.loader is None:
        raise Unfusable("its class was replaced")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, getattr(module, class_name)


def _difference(
    found: Mapping[str, Any], wanted: Mapping[str, Any], ignored: Set[str]
) -> str | None:
    """The first name whose value differs."""
    for name in (found.keys() | wanted.keys()) - ignored:
        if not name.startswith("__") and not _is_same(found.get(name), wanted.get(name)):
            return name
    return None


def _is_same(found: Any, wanted: Any) -> bool:
    if found is wanted:
        return True
    if type(found) is not type(wanted):
        return False
    if isinstance(wanted, staticmethod | classmethod):
        return _is_same(found.__func__, wanted.__func__)
    if isinstance(wanted, FunctionType):
        return bool(found.__code__ == wanted.__code__)
    if isinstance(wanted, type):  # a neighbour in the module, such as its vector env
        return bool(found.__module__ == wanted.__module__)
    if isinstance(wanted, np.ndarray):
        return bool(found.shape == wanted.shape and found.tobytes() == wanted.tobytes())
    if isinstance(wanted, gymnasium.spaces.Box):  # its own == allows a tolerance, and is slow
        return _is_same(found.low, wanted.low) and _is_same(found.high, wanted.high)
    try:
        return bool(found == wanted)
    except ValueError:  # arrays inside a container
        return False
