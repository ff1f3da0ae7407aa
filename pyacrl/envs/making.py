"""From a native env's id to the kind of vector env that steps it."""

from collections.abc import Mapping
from typing import Any

from pyacrl.envs.compiled.library import open_library
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.library import LibraryType
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.tables.table import Table


def make_native(
    env_id: str | Table | Mapping[str, Any], num_envs: int = 1, **settings: Any
) -> NativeVectorEnv | CompiledVectorEnv:
    if isinstance(env_id, str) and isinstance(kind := env_type(env_id), LibraryType):
        return open_library(kind, num_envs, **settings)
    return NativeVectorEnv(env_id, num_envs, **settings)


def make_registered(
    max_episode_steps: int | None = -1, **settings: Any
) -> NativeVectorEnv | CompiledVectorEnv:
    """`gymnasium.make_vec` passes a time limit only if the spec has one."""
    return make_native(max_episode_steps=max_episode_steps, **settings)
