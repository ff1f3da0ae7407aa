"""Every native env by id."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pyacrl import checks, native
from pyacrl.envs.native.grids import grids
from pyacrl.envs.native.kinds import CompiledType, EnvType, TabularType
from pyacrl.envs.native.plugins import plugins
from pyacrl.envs.tables import death_overs
from pyacrl.envs.tables.table import Table

NAMESPACE = "pyacrl"  # in Gymnasium's registry


class _Catalog(Mapping[str, EnvType]):
    """Loads on use, so that a broken plugin fails alone. Also knows ids with their namespace."""

    def __init__(self, loaders: Mapping[str, Callable[[], EnvType]]) -> None:
        self._loaders = {env_id: functools.cache(load) for env_id, load in loaders.items()}

    def __getitem__(self, env_id: str) -> EnvType:
        return self._loaders[_bare(env_id)]()

    def __contains__(self, env_id: object) -> bool:
        return _bare(env_id) in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


@functools.cache
def native_envs() -> Mapping[str, EnvType]:
    """Gives a mapping whose keys are the ids of the native envs, your own C++ envs included."""
    compiled = {id: functools.partial(_built_in, id) for id in native.cpu().EnvType.built_in_ids()}
    own = {"DeathOvers-v0": lambda: _tabular("DeathOvers-v0", death_overs.table)}
    built_in: dict[str, Callable[[], EnvType]] = {**compiled, **grids(), **own}
    return _Catalog(built_in | {id: load for id, load in plugins().items() if id not in built_in})


def env_type(env: str | Table | Mapping[str, Any]) -> EnvType:
    """Takes an id, a table, or a table's settings."""
    given = Table(**env) if isinstance(env, Mapping) else env
    if isinstance(given, Table):
        return _tabular(given.name, lambda: given)
    return native_envs()[checks.choice("native env", given, native_envs())]


def _bare(env_id: object) -> str:
    return str(env_id).removeprefix(f"{NAMESPACE}:").removeprefix(f"{NAMESPACE}/")


def _built_in(env_id: str) -> CompiledType:
    def load(backend: native.Backend) -> Any:
        return backend.EnvType.from_id(env_id)

    return CompiledType(load=load, has_counterpart=True, **load(native.cpu()).describe())


def _tabular(env_id: str, table: Callable[[], Table]) -> TabularType:
    return TabularType(
        id=env_id, max_episode_steps=0, has_counterpart=False, build=lambda _: table()
    )
