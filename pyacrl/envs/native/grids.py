"""Gymnasium's grid worlds, read out of its own transition tables."""

import functools
import inspect
from collections.abc import Callable

import gymnasium
from gymnasium.envs.registration import load_env_creator

from pyacrl.envs.native.kinds import TabularType
from pyacrl.envs.tables.table import Table

_IDS = ("FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4")


def grids() -> dict[str, Callable[[], TabularType]]:
    """Those that the installed Gymnasium has."""
    return {id: functools.partial(_grid, id) for id in _IDS if id in gymnasium.registry}


def _grid(env_id: str) -> TabularType:
    spec = gymnasium.spec(env_id)
    parameters = inspect.signature(load_env_creator(str(spec.entry_point))).parameters
    defaults = {name: each.default for name, each in parameters.items() if name != "render_mode"}
    return TabularType(
        id=env_id,
        max_episode_steps=spec.max_episode_steps or 0,
        has_twin=True,
        keywords=defaults | spec.kwargs,
        build=_read_table,
    )


def _read_table(grid: TabularType) -> Table:
    keywords, advice = grid.keywords, f"use Gymnasium's own {grid.id}"
    if keywords.get("fickle_passenger"):
        raise ValueError(f"fickle_passenger has no native version, as no table holds it: {advice}")
    if keywords.get("map_name", "") is None and keywords["desc"] is None:
        raise ValueError(f"map_name=None draws a map for each env: give one as desc, or {advice}")
    try:
        twin = grid.make_twin()
        masks = (
            list(map(twin.action_mask, sorted(twin.P))) if hasattr(twin, "action_mask") else None
        )
        start = twin.initial_state_distrib
        return Table.from_transitions(twin.P, start=start, action_masks=masks, name=grid.id)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{grid.id} cannot be made with {keywords}: {error!r}") from error
