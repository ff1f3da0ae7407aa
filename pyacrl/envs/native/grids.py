"""Gymnasium's grid worlds, read out of its own transition tables."""

import functools
from collections.abc import Callable

from pyacrl.envs.native.counterparts import shipped_keywords
from pyacrl.envs.native.kinds import TabularType
from pyacrl.envs.tables.table import Table

_TIME_LIMITS = {"FrozenLake-v1": 100, "FrozenLake8x8-v1": 200, "CliffWalking-v1": 0, "Taxi-v4": 200}


def grids() -> dict[str, Callable[[], TabularType]]:
    return {env_id: functools.partial(_grid, env_id) for env_id in _TIME_LIMITS}


def _grid(env_id: str) -> TabularType:
    return TabularType(
        id=env_id,
        max_episode_steps=_TIME_LIMITS[env_id],
        has_counterpart=True,
        keywords=shipped_keywords(env_id),
        build=_read_table,
    )


def _read_table(grid: TabularType) -> Table:
    keywords, advice = grid.keywords, f"use Gymnasium's own {grid.id}"
    if keywords.get("fickle_passenger"):
        raise ValueError(f"fickle_passenger has no native version, as no table holds it: {advice}")
    if keywords.get("map_name", "") is None and keywords["desc"] is None:
        raise ValueError(f"map_name=None draws a map for each env: give one as desc, or {advice}")
    try:
        env = grid.make_counterpart()
        masks = list(map(env.action_mask, sorted(env.P))) if hasattr(env, "action_mask") else None
        start = env.initial_state_distrib
        return Table.from_transitions(env.P, start=start, action_masks=masks, name=grid.id)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{grid.id} cannot be made with {keywords}: {error!r}") from error
