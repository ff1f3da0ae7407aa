"""Batches of native environments."""

import sys
from typing import Any

from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.making import make_native
from pyacrl.envs.native import registration, single, vector
from pyacrl.envs.native.catalog import native_envs
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.tables import death_overs, table
from pyacrl.envs.tables.table import Table

__all__ = ["NativeVectorEnv", "Table", "death_overs", "make_vec", "native_envs"]


def make_vec(
    env_id: str | Table, num_envs: int = 1, **settings: Any
) -> NativeVectorEnv | CompiledVectorEnv:
    """`num_envs` copies of a native env or of a `Table`, as a `gymnasium.vector.VectorEnv`.

    Takes `autoreset_mode`, `max_episode_steps`, `device`, `threads`, `render_mode` and the env's
    own keywords. A seed gives the episodes that Gymnasium's `SyncVectorEnv` would.
    """
    return make_native(env_id, num_envs, **settings)


registration.register()
for _module in (single, table, vector):  # the names that envs pickled by 0.1.0 have for them
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
