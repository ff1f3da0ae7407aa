"""Puts each native env in Gymnasium's registry, as `pyacrl/<id>`."""

import contextlib

import gymnasium

from pyacrl.envs.native.catalog import NAMESPACE, native_envs
from pyacrl.envs.native.kinds import SINGLE_ENV

# A broken build or plugin must not stop the import. Its error comes when the env is asked for.
_DEFERRED = (ImportError, ValueError, gymnasium.error.Error)


def register() -> None:
    with contextlib.suppress(*_DEFERRED):
        for env_id in native_envs():
            with contextlib.suppress(*_DEFERRED):
                _register(env_id)


def _register(env_id: str) -> None:
    limit, threshold, entry_point = None, None, SINGLE_ENV
    with contextlib.suppress(*_DEFERRED):
        env = native_envs()[env_id]
        limit, entry_point = env.max_episode_steps or None, env.single_entry_point
        threshold = gymnasium.spec(env_id).reward_threshold if env.has_counterpart else None
    gymnasium.register(
        f"{NAMESPACE}/{env_id}",
        entry_point=entry_point,
        vector_entry_point="pyacrl.envs.making:make_registered",
        max_episode_steps=limit,
        reward_threshold=threshold,
        kwargs={"env_id": env_id},
    )
