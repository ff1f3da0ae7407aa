"""Batches of native environments."""

import sys
from collections.abc import Callable
from typing import Any, Literal, overload

from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.making import make_native
from pyacrl.envs.native import registration, single, vector
from pyacrl.envs.native.catalog import native_envs
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.opening import compile_envs
from pyacrl.envs.tables import death_overs, table
from pyacrl.envs.tables.table import Table

__all__ = ["NativeVectorEnv", "Table", "death_overs", "make_vec", "native_envs"]


@overload
def make_vec(
    env_id: str | Callable[..., Any],
    num_envs: int = 1,
    *,
    vectorization_mode: Literal["jit"],
    **settings: Any,
) -> CompiledVectorEnv: ...
@overload
def make_vec(env_id: str | Table, num_envs: int = 1, **settings: Any) -> NativeVectorEnv: ...
def make_vec(env_id: Any, num_envs: int = 1, **settings: Any) -> Any:
    """Makes a fast Gymnasium vector env, from a native env or by compiling one of your own.

    A seed gives the same episodes as it does in Gymnasium's `SyncVectorEnv`.

    Args:
        env_id: The id of a native env, or a `Table`. With `vectorization_mode="jit"`, it is any id,
            class or function that makes a Python env, which is then compiled.
        num_envs: How many copies step together.
        **settings: The env's own keywords, and any of `autoreset_mode`, `max_episode_steps` and
            `threads`. A native env also takes `device` and `render_mode`.

    Returns:
        A `gymnasium.vector.VectorEnv`.
    """
    if (mode := settings.pop("vectorization_mode", "auto")) == "jit":
        return compile_envs(env_id, num_envs, **settings)
    if mode != "auto" or callable(env_id):
        raise ValueError(
            "make_vec makes a native env from its id, or compiles a Python one with "
            "vectorization_mode='jit'. gymnasium.make_vec has the other modes"
        )
    return make_native(env_id, num_envs, **settings)


registration.register()
for _module in (single, table, vector):  # the names that envs pickled by 0.1.0 have for them
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
