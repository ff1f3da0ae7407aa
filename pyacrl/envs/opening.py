"""Turns what users pass as an env into an `EnvBatch`."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from pyacrl import checks, extras
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.compiled.batch import CompiledBatch
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.hosted import logs, pools, scores
from pyacrl.envs.hosted.async_vector import AsyncBatch
from pyacrl.envs.hosted.batch import HostedBatch
from pyacrl.envs.hosted.local import Env, LocalBatch, held_envs
from pyacrl.envs.hosted.tensors import TensorEnv, TensorVectorEnv
from pyacrl.envs.hosted.vec_env import VecEnvBatch, VecEnvView, is_vec_env
from pyacrl.envs.hosted.vector import VectorBatch
from pyacrl.envs.hosted.workers import choice
from pyacrl.envs.hosted.workers.batch import WorkerBatch
from pyacrl.envs.hosted.workers.vector import WorkerEnvs
from pyacrl.envs.making import make_native
from pyacrl.envs.native.batch import NativeBatch, copy_of
from pyacrl.envs.native.stock import native_settings
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.players import game
from pyacrl.envs.players.batch import PlayerBatch
from pyacrl.envs.players.supersuit import SuperSuitView, is_supersuit

EnvLike = str | Env | Callable[[], Env] | Vector | TensorEnv
Keywords = Mapping[str, Any]

OF_COMPILED_BATCHES = {"autoreset_mode", "max_episode_steps", "threads"}  # keywords
_NONE: Keywords = MappingProxyType({})
# More than these take minutes to make. Native envs have no limit but memory.
_MOST_ENVS, _MOST_WORKERS, _MOST_EMULATORS = 100_000, choice.MOST_ENVS, 4096


class _MadeABatch(TypeError):
    """An env function gave a batch, which `args[1]` holds, where one env was expected."""

    def __str__(self) -> str:
        return str(self.args[0])


def open_batch(
    env: EnvLike,
    mode: str,
    count: int,
    seed: int,
    threads: int | None,
    keywords: Keywords = _NONE,
    steps: int = 0,
    critic_only: Collection[str] = (),
) -> EnvBatch:
    """A ready batch as it is; otherwise `count` new envs. `mode` is `vectorization_mode`.

    `steps` is the length of a run that may take workers unasked. Where `critic_only` names "state",
    a game's players are shown its `state()`.
    """
    with_state = game.STATE in critic_only
    if game.is_game(env):
        env = game.seat(env, with_state)
    batch = _open(env, mode, count, seed, threads, keywords, steps, with_state)
    return PlayerBatch(batch) if isinstance(batch.observation_space, game.Table) else batch


def _open(
    env: EnvLike,
    mode: str,
    count: int,
    seed: int,
    threads: int | None,
    keywords: Keywords,
    steps: int = 0,
    with_state: bool = False,
) -> EnvBatch:
    envs = ready(env)
    if keywords and (envs is not None or isinstance(env, gymnasium.Env)):
        raise ValueError("env_kwargs are for an id or a function, and this env is made already")
    if envs is not None:
        return _batch_of(envs)
    if isinstance(env, gymnasium.Env):
        if count > 1 or mode not in ("auto", "sync"):
            raise ValueError(
                f"an env that exists once cannot serve num_envs={count}, workers or jit: "
                "pass a function that makes a new one, such as lambda: gymnasium.make(...)"
            )
        return LocalBatch(lambda: env, 1).owned()
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(
            "env must be an id, a gymnasium.Env, a function that makes one, a vector env or a "
            f"tensor env, not {env!r}"
        )
    require_makeable(env, mode, count, keywords)
    if isinstance(env, str) and pools.is_atari(env):
        if mode != "auto":
            raise ValueError(f"{env} runs in ale-py's vector env, not vectorization_mode={mode!r}")
        extras.require("ale_py", "atari")
        if env.removeprefix("ale_py:") not in gymnasium.registry:
            raise _unknown(env)
        return pools.open_atari(env, count, threads, **keywords)
    if mode == "jit":
        return _batch_of(compile_envs(env, count, threads=threads, **keywords)).owned()
    if mode == "envpool":
        return _batch_of(pools.open_pool(env, count, threads, seed, **keywords)).owned()
    if (settings := _native_settings(env, mode, keywords)) is not None:
        return _batch_of(make_native(str(env), count, threads=threads, **settings)).owned()
    sized = {"num_envs": count} if takes_num_envs(env) else {}
    make = functools.partial(make_one, env, with_state, **sized, **keywords)
    batch: EnvBatch
    held, other_logs = held_envs(make), logs.open_logs()
    try:
        if mode == "async":
            return choice.in_workers(make, None, count, seed, threads)
        is_id, steps = isinstance(named(env), str), steps if mode == "auto" else 0
        batch = choice.where_it_pays(make, is_id, count, seed, threads, steps)
    except _MadeABatch as made:
        if mode != "auto":
            made.args[1].close()
            raise ValueError(f"{made}, so vectorization_mode={mode!r} has no say") from None
        batch = _batch_of(made.args[1])
        if isinstance(batch, HostedBatch):
            batch.keep_logs(logs.open_logs() - other_logs)
        if batch.identity & held:
            return batch
    again = functools.partial(_open, env, mode, keywords=keywords, with_state=with_state)
    batch.make_copy = batch.make_copy or again
    return batch.owned()


def compile_envs(env: str | Callable[..., Env], count: int, **keywords: Any) -> CompiledVectorEnv:
    """Keywords that are not the vector env's own go to the env."""
    from pyacrl.envs.compiled.jit.program import JitProgram  # Numba is optional, and slow to load

    if not (isinstance(env, str) or callable(env)):
        raise TypeError(f"only an id or a function that makes an env can be compiled, not {env!r}")
    if takes_num_envs(env):
        raise ValueError("jit compiles a function that makes one env, and this one takes num_envs")
    require_makeable(env, "jit", count := checks.integer("num_envs", count))
    own = {name: keywords.pop(name) for name in keywords.keys() & OF_COMPILED_BATCHES}
    return CompiledVectorEnv(JitProgram(functools.partial(make_one, env, **keywords), count), **own)


def require_makeable(env: EnvLike, mode: str, count: int, keywords: Keywords = _NONE) -> None:
    kind, most = "in this process", _MOST_ENVS
    if mode == "async" or pools.is_atari(env):
        kind, most = ("in workers", _MOST_WORKERS) if mode == "async" else ("", _MOST_EMULATORS)
    if count > most and ready(env) is None and not is_native(env, mode, keywords):
        raise ValueError(f"num_envs must be at most {most:,} for this env {kind}".rstrip())


def is_native(env: object, mode: str, keywords: Keywords = _NONE) -> bool:
    return _native_settings(env, mode, keywords) is not None


def _native_settings(env: object, mode: str, keywords: Keywords) -> dict[str, Any] | None:
    return native_settings(env, keywords) if mode == "auto" and isinstance(env, str) else None


def takes_num_envs(env: str | Callable[..., Any]) -> bool:
    function = named(env)
    with contextlib.suppress(TypeError, ValueError):  # an id, or a function with no signature
        return "num_envs" in inspect.signature(function).parameters  # type: ignore[arg-type]
    return False


def named(env: str | Callable[..., Env]) -> str | Callable[..., Env]:
    """In `module:name`, the name is the module's env class or function, or an id it registers."""
    if isinstance(env, str) and ":" in env:
        module, _, name = env.partition(":")
        found = getattr(importlib.import_module(module), name, None)
        return found if callable(found) else env
    return env


def ready(env: Any) -> Vector | None:
    """A vector env as it is, a tensor env or a VecEnv as one, and None for what is no batch."""
    if isinstance(env, VectorEnv):
        return SuperSuitView(env) if is_supersuit(env) else env
    if game.is_game(env):
        return None
    if is_vec_env(env) and not isinstance(env, type):
        return VecEnvView(env)
    is_single = isinstance(env, gymnasium.Env) and not hasattr(env, "single_action_space")
    is_batch = hasattr(env, "step") and not (is_single or isinstance(env, type))
    return TensorVectorEnv(env) if is_batch else None


def make_one(env: str | Callable[..., Env], with_state: bool = False, /, **keywords: Any) -> Env:
    if not isinstance(env := named(env), str):
        if (envs := ready(one := env(**keywords))) is not None:
            raise _MadeABatch("the env function returns a whole batch", envs)
        if game.is_game(one):
            return game.seat(one, with_state)
        if not isinstance(one, gymnasium.Env):
            raise TypeError(f"the env function must return a gymnasium.Env, not {one!r}")
        return one
    try:
        return gymnasium.make(env, **keywords)
    except gymnasium.error.UnregisteredEnv:
        raise _unknown(env) from None


def _batch_of(envs: Vector) -> EnvBatch:
    if type(envs) is NativeVectorEnv:  # a subclass may rely on `step` being called
        if not envs.render_mode:
            return NativeBatch(envs)
        drawn = VectorBatch(envs)
        drawn.task = NativeBatch(envs).task  # type: ignore[method-assign]
        drawn.make_copy = lambda count, _, threads: copy_of(envs, count, threads)
        return drawn
    if isinstance(envs, VecEnvView):
        return VecEnvBatch(envs)
    if type(envs) is CompiledVectorEnv and envs.render_mode != "human":
        return CompiledBatch(envs)
    if isinstance(envs.unwrapped, AsyncVectorEnv):
        return AsyncBatch(envs)
    if isinstance(envs, WorkerEnvs):
        return WorkerBatch(envs)
    if isinstance(envs.unwrapped, WorkerEnvs):
        return VectorBatch(envs, scores.in_users_workers(envs.unwrapped))
    if type(envs.unwrapped).__name__ == "AtariVectorEnv":
        return pools.AtariBatch(envs)
    return pools.PoolBatch(envs) if pools.is_pool(envs) else VectorBatch(envs)


def _unknown(env_id: str) -> ValueError:
    hint = checks.suggestion(env_id, gymnasium.registry)
    if not hint.endswith("?"):
        hint = (
            "`pyacrl envs` lists the native ones, and module:name is a module's env class, "
            "function or registered id"
        )
    return ValueError(f"unknown env {env_id!r}; {hint}")
