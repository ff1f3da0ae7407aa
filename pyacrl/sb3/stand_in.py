"""Lets native envs take steps for Gymnasium's own, where they are provably the same.

The model keeps the envs that it was given. A native batch holds their state while nothing can
look at them, and returns it before anything does.
"""

import copy
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from pyacrl.envs.native import counterparts
from pyacrl.envs.native.counterparts import ENTRY_POINTS, first_difference, is_same
from pyacrl.envs.native.seeding import move_generator
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.sb3.stock import is_stock, require_stock
from pyacrl.sb3.vec_env import VecEnv
from pyacrl.training.fusion import Unfusable

Recipe = tuple[str, int, dict[str, Any]]  # id, time limit, keywords

_WRAPPERS = (Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker)  # outermost first
# Attributes that are handed over, or that have no bearing on a step.
_MOVING = frozenset(
    {"state", "s", "_np_random", "_np_random_seed", "spec", "render_mode", "last_u", "lastaction"}
    | {"screen", "clock", "surf", "isopen", "taxi_orientation"}
)


class StandIn:
    """A native batch for the envs of `original`. Raises Unfusable if there is none."""

    def __init__(self, original: DummyVecEnv, threads: int) -> None:
        self.original, self.has_state = original, False
        self._threads = threads
        self._build(self._unwrap())

    def _build(self, recipe: Recipe) -> None:
        env_id, limit, keywords = recipe
        _require_unpatched(env_id)
        keywords = {**counterparts.class_defaults(env_id), **keywords}  # whatever the spec now says
        settings = {"max_episode_steps": limit, "threads": self._threads, "render_mode": None}
        try:
            count = self.original.num_envs
            self.envs = VecEnv(env_id, count, seed=0, monitor=False, env_kwargs=settings | keywords)
        except (TypeError, ValueError) as error:
            raise Unfusable(f"the native {env_id} differs: {error}") from None
        self.envs.reset()
        self._native = cast(NativeVectorEnv, self.envs.vector_env)
        self._state_name = "state" if self._native.table is None else "s"
        self._reference, self._recipe = counterparts.counterpart_class(env_id)(**keywords), recipe

    def take_state(self) -> None:
        """Takes the envs' state, or raises Unfusable if they have been changed in any other way."""
        if not is_same(recipe := self._unwrap(), self._recipe):
            self._build(recipe)
        _require_unpatched(recipe[0])
        kind: object = load_env_creator(ENTRY_POINTS[recipe[0]])
        for base in self._bases:
            if type(base) is not kind:
                raise Unfusable(f"it is a {type(base).__name__}")
            if (name := first_difference(vars(base), vars(self._reference), _MOVING)) is not None:
                raise Unfusable(f"its {name} was changed")
        generators = [base.np_random for base in self._bases]
        bits = {id(g.bit_generator) for g in generators if type(g) is np.random.Generator}
        if len(bits) < len(generators):
            raise Unfusable("its random generator is shared or was replaced")
        states = [getattr(base, self._state_name, None) for base in self._bases]
        if any(state is None for state in states) or any(m.needs_reset for m in self._monitors):
            raise Unfusable("it needs a reset")

        native = self._native
        try:
            native.set_attr(self._state_name, states)
            native.set_attr("np_random", generators)
        except (TypeError, ValueError) as error:
            raise Unfusable(str(error)) from None
        snapshot = native.get_state()
        snapshot["elapsed"][:] = [limit._elapsed_steps for limit in self._limits] or 0
        native.set_state(snapshot)
        self.envs.monitors, self.envs.reset_infos = self._monitors, self.original.reset_infos
        self.has_state = True

    def return_state(self) -> None:
        if not self.has_state:
            return
        self.has_state = False
        native = self._native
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
            if env.spec is None or env.spec.id not in ENTRY_POINTS:
                name = env.spec.id if env.spec else type(env).__name__
                raise Unfusable(f"{name} is not one of Gymnasium's envs that pyacrl has natively")
            if env.render_mode == "human":
                raise Unfusable("it draws every step")
            keywords = {key: v for key, v in env.spec.kwargs.items() if key != "render_mode"}
            recipes.append((env.spec.id, limit, keywords))
            self._bases.append(env)
        is_uniform = all(is_same(recipe, recipes[0]) for recipe in recipes[1:])
        if not is_uniform or len(self._monitors) not in (0, len(recipes)):
            raise Unfusable("the envs differ from each other")
        return recipes[0]


def _require_unpatched(env_id: str) -> None:
    if (name := counterparts.patched_name(env_id)) is not None:
        raise Unfusable(f"{name} was changed in {ENTRY_POINTS[env_id]}")
