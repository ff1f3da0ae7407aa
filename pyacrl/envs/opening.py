"""Turns what users pass as an env into a vector env."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from pyacrl import checks
from pyacrl.envs import NativeVectorEnv, make_vec, native_envs

Vector = VectorEnv[Any, Any, Any]
EnvLike = str | Callable[[], gymnasium.Env[Any, Any]] | Vector


def open_envs(env: EnvLike, num_envs: int, threads: int | None, device: str = "cpu") -> Vector:
    """A vector env as it is; otherwise `num_envs` new copies, native if the id has a native env."""
    if isinstance(env, VectorEnv):
        return env
    if isinstance(env, str) and env in native_envs():
        return make_vec(env, num_envs, device=device, threads=threads)
    if isinstance(env, gymnasium.Env) or not (isinstance(env, str) or callable(env)):
        raise TypeError(
            "env must be an id, a function that makes a gymnasium.Env (such as "
            f"lambda: gymnasium.make(...)) or a vector env, not {env!r}"
        )

    def make() -> gymnasium.Env[Any, Any]:
        one = _make_by_id(env) if isinstance(env, str) else env()
        if not isinstance(one, gymnasium.Env):
            raise TypeError(f"the env function must return a gymnasium.Env, not {one!r}")
        return one

    made = [make() for _ in range(num_envs)]
    if len({id(one.unwrapped) for one in made}) < num_envs:
        raise ValueError("the env function must make a new env on each call")
    envs = iter(made)
    return SyncVectorEnv([lambda: next(envs)] * num_envs, autoreset_mode=AutoresetMode.DISABLED)


def env_name(envs: Vector) -> str:
    base = envs.unwrapped
    if isinstance(base, NativeVectorEnv):
        return base.env_id
    first = base.envs[0].unwrapped if isinstance(base, SyncVectorEnv) else base
    return str(first.spec.id) if first.spec else type(first).__name__


def autoreset_mode(envs: Vector) -> AutoresetMode:
    # Gymnasium's vector envs share one metadata dict per env class, so the attribute comes first.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{env_name(envs)} must declare metadata['autoreset_mode']")
    return AutoresetMode(mode)


def _make_by_id(env_id: str) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(env_id)
    except gymnasium.error.UnregisteredEnv:
        hint = checks.suggestion(env_id, gymnasium.registry)
        hint = hint if hint.endswith("?") else "`pyacrl envs` lists the native ones"
        raise ValueError(f"unknown env {env_id!r}; {hint}") from None
