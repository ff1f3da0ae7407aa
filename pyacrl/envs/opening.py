"""Turns what users pass as an env into a vector env."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from pyacrl import checks, machine
from pyacrl.envs import NativeVectorEnv, make_vec, native_envs
from pyacrl.envs.hosted.tensors import TensorEnv, TensorVectorEnv
from pyacrl.envs.hosted.workers import Env, WorkerEnvs

Vector = VectorEnv[Any, Any, Any]
EnvLike = str | Callable[[], Env] | Vector | TensorEnv


class LocalEnvs(SyncVectorEnv):
    """Envs that were made here and that nothing wraps, so they may be stepped one by one."""

    def __init__(self, make: Callable[[], Env], count: int) -> None:
        made = [make() for _ in range(count)]
        if len({id(one.unwrapped) for one in made}) < count:
            raise ValueError("the env function must make a new env on each call")
        envs = iter(made)
        super().__init__([lambda: next(envs)] * count, autoreset_mode=AutoresetMode.DISABLED)


def open_envs(
    env: EnvLike,
    num_envs: int,
    threads: int | None,
    mode: str = "auto",
    seed: int = 0,
    for_training: bool = True,
) -> Vector:
    """A batch as it is; otherwise `num_envs` new copies. `mode` is `vectorization_mode`."""
    env = adapted(env)
    if isinstance(env, VectorEnv):
        return env
    if isinstance(env, gymnasium.Env) or not (isinstance(env, str) or callable(env)):
        raise TypeError(
            "env must be an id, a function that makes a gymnasium.Env (such as "
            f"lambda: gymnasium.make(...)), a vector env or a tensor env, not {env!r}"
        )
    if isinstance(env, str) and is_atari(env):
        if mode != "auto":
            raise ValueError(f"{env} runs in ale-py's vector env, not vectorization_mode={mode!r}")
        return _open_atari(env, num_envs, threads, for_training)
    if mode == "envpool":
        return _open_pool(env, num_envs, threads, seed)
    if mode == "auto" and isinstance(env, str) and env in native_envs():
        return make_vec(env, num_envs, threads=threads)
    make = functools.partial(make_one, env)
    return WorkerEnvs(make, num_envs) if mode == "async" else LocalEnvs(make, num_envs)


def adapted(env: Any) -> EnvLike:
    """A tensor env as a vector env, and anything else as it is."""
    is_single = isinstance(env, gymnasium.Env) and not hasattr(env, "single_action_space")
    if isinstance(env, VectorEnv | type) or is_single or not hasattr(env, "step"):
        return env  # type: ignore[no-any-return]
    return TensorVectorEnv(env)


def origin(envs: Vector) -> Any:
    """The object that holds the envs' state, under any wrappers."""
    base = envs.unwrapped
    return base.inner if isinstance(base, TensorVectorEnv) else base


def is_atari(env: EnvLike) -> bool:
    return isinstance(env, str) and env.removeprefix("ale_py:").startswith("ALE/")


def is_pool(envs: Vector) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(envs.unwrapped).__mro__)


def env_name(envs: Vector) -> str:
    base = origin(envs)
    if isinstance(base, NativeVectorEnv):
        return base.env_id
    if isinstance(base, WorkerEnvs):
        return base.env_name
    first = base.envs[0].unwrapped if isinstance(base, SyncVectorEnv) else base
    return str(getattr(getattr(first, "spec", None), "id", type(first).__name__))


def autoreset_mode(envs: Vector) -> AutoresetMode:
    # Gymnasium's vector envs share one metadata dict per env class, so the attribute comes first.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{env_name(envs)} must declare metadata['autoreset_mode']")
    return AutoresetMode(mode)


def make_one(env: str | Callable[..., Env], **keywords: Any) -> Env:
    """In `module:name`, the name is the module's env class or function, or an id it registers."""
    if isinstance(env, str) and ":" in env:
        module, _, name = env.partition(":")
        found = getattr(importlib.import_module(module), name, None)
        env = found if callable(found) else env
    if not isinstance(env, str):
        if not isinstance(one := env(**keywords), gymnasium.Env):
            raise TypeError(f"the env function must return a gymnasium.Env, not {one!r}")
        return one
    try:
        return gymnasium.make(env, **keywords)
    except gymnasium.error.UnregisteredEnv:
        raise _unknown(env) from None


def _open_atari(env_id: str, num_envs: int, threads: int | None, clips_rewards: bool) -> Vector:
    """ale-py's defaults are the standard ones: no-ops, 4 frames a step, 4 grey 84x84 stacked."""
    _require("ale_py", "atari")
    if env_id.removeprefix("ale_py:") not in gymnasium.registry:
        raise _unknown(env_id)
    return gymnasium.make_vec(
        env_id,
        num_envs,
        num_threads=min(machine.thread_count(threads), num_envs),
        autoreset_mode=AutoresetMode.SAME_STEP,
        reward_clipping=clips_rewards,
    )


def _open_pool(env_id: object, num_envs: int, threads: int | None, seed: int) -> Vector:
    if not isinstance(env_id, str):
        raise TypeError("vectorization_mode='envpool' needs an id, not a function")
    envpool = _require("envpool", "envpool")
    checks.choice("EnvPool env", env_id, envpool.list_all_envs())
    threads = min(machine.thread_count(threads), num_envs)
    pool: Vector = envpool.make_gymnasium(
        env_id, num_envs=num_envs, num_threads=threads, seed=seed % 2**30
    )
    return pool


def _require(module: str, extra: str) -> Any:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"this env needs {module}: pip install 'pyacrl[{extra}]'")
    return importlib.import_module(module)


def _unknown(env_id: str) -> ValueError:
    hint = checks.suggestion(env_id, gymnasium.registry)
    if not hint.endswith("?"):
        hint = (
            "`pyacrl envs` lists the native ones, and module:name is a module's env class, "
            "function or registered id"
        )
    return ValueError(f"unknown env {env_id!r}; {hint}")
