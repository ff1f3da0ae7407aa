"""Puts each native env in Gymnasium's registry, as `pyacrl/<id>`."""

import contextlib
from typing import Any

import gymnasium

from pyacrl.envs.native.catalog import NAMESPACE, native_envs
from pyacrl.envs.native.vector import NativeVectorEnv

SINGLE_ENV = "pyacrl.envs.native.single:NativeEnv"
# A broken build or plugin must not stop the import. Its error comes when the env is asked for.
_DEFERRED = (ImportError, ValueError, gymnasium.error.Error)


def register() -> None:
    with contextlib.suppress(*_DEFERRED):
        for env_id in native_envs():
            with contextlib.suppress(*_DEFERRED):
                _register(env_id)


def make_batch(max_episode_steps: int | None = -1, **settings: Any) -> NativeVectorEnv:
    """`gymnasium.make_vec` passes a time limit only if the spec has one."""
    return NativeVectorEnv(max_episode_steps=max_episode_steps, **settings)


def _register(env_id: str) -> None:
    limit = threshold = None
    with contextlib.suppress(*_DEFERRED):
        env = native_envs()[env_id]
        limit = env.max_episode_steps or None
        threshold = gymnasium.spec(env_id).reward_threshold if env.has_counterpart else None
    gymnasium.register(
        f"{NAMESPACE}/{env_id}",
        entry_point=SINGLE_ENV,
        vector_entry_point=f"{__name__}:make_batch",
        max_episode_steps=limit,
        reward_threshold=threshold,
        kwargs={"env_id": env_id},
    )
