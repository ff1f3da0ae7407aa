"""Makes the Python envs that a compiled batch starts from, and sees that they can share code."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from pyacrl.envs.compiled.jit.kinds import arrays_in
from pyacrl.envs.compiled.jit.refusal import line_of, refusal
from pyacrl.envs.compiled.jit.sameness import is_same
from pyacrl.envs.compiled.jit.unit import Unit

Make = Callable[[], gymnasium.Env[Any, Any]]

_HARMLESS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_SPACES = ("observation_space", "action_space")
_WRAPPED = (*_SPACES, "reset", "step", "action_masks")


def make_copies(make: Make, count: int) -> tuple[list[Any], int]:
    """Without their wrappers, and the time limit that those set: 0 for none."""
    envs, limits = list[Any](), set[int]()
    for _ in range(count):
        env, limit = _unwrapped(make())
        if envs and env is envs[0]:
            raise ValueError(f"num_envs={count} needs a function that makes a new env on each call")
        envs.append(env)
        limits.add(limit)
    if len(limits) > 1:
        raise refusal(
            f"its copies must have one time limit, not {sorted(limits)}", line_of(type(envs[0]))
        )
    return envs, limits.pop()


def _unwrapped(env: Any) -> tuple[Any, int]:
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        is_changed = any(name in vars(env) for name in _WRAPPED) or any(
            getattr(env, name) != getattr(env.env, name) for name in _SPACES
        )
        if is_changed or type(env) not in (wrappers.TimeLimit, *_HARMLESS):
            raise refusal(
                f"the wrapper {type(env).__name__} does not compile; only TimeLimit and "
                "gymnasium.make's own do. Move its work into a subclass of the env, or wrap the "
                "result of pyacrl.make_vec in its like from gymnasium.wrappers.vector",
                line_of(type(env)),
            )
        if type(env) is wrappers.TimeLimit:
            limits.append(int(env.get_wrapper_attr("_max_episode_steps")))
        env = env.env
    stream = env.np_random
    if not isinstance(getattr(stream, "bit_generator", None), np.random.PCG64):
        raise refusal(
            f"np_random must be Gymnasium's own kind of Generator, not {stream!r}",
            line_of(type(env)),
        )
    return env, min(limits, default=0)


def require_alike(unit: Unit, first: Any, envs: list[Any]) -> None:
    """In all that the code was compiled for."""
    for env in envs:
        if type(env) is not type(first):
            names = f"{type(first).__name__} and {type(env).__name__}"
            raise refusal(f"its copies must be of one class, not {names}")
        differing = [name for name in _SPACES if getattr(env, name) != getattr(first, name)]
        differing += [
            name
            for name, value in unit.frozen.items()
            if not is_same(value, getattr(env, name, unit))
        ]
        if differing:
            raise refusal(
                f"self.{differing[0]} differs between its copies: only attributes that are "
                "numbers, tuples or arrays can",
                unit.frozen_at.get(differing[0]),
            )


def require_apart(unit: Unit, envs: list[Any], written: frozenset[str]) -> None:
    """An array or a list that is written to must be each env's own."""
    first = envs[0]
    for name in sorted(written):
        own, *others = (getattr(each, name, None) for each in (first, type(first), *envs[1:]))
        is_one_list = type(own) is list and any(own is each for each in others)
        pairs = itertools.product(arrays_in(own), arrays_in(others))
        if is_one_list or any(itertools.starmap(np.shares_memory, pairs)):
            raise refusal(
                f"self.{name} is written to, and is one {'list' if is_one_list else 'array'} for "
                "all copies of the env: give each its own in __init__, with .copy()",
                unit.fields[name],
            )
