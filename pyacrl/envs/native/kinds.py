"""The two kinds of native env, compiled and tabular, and checks of users' settings for each."""

import abc
import copy
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from pyacrl import checks, native
from pyacrl.arrays import Place
from pyacrl.envs.native.counterparts import counterpart_class
from pyacrl.envs.tables.table import Table, thresholds

SINGLE_ENV = "pyacrl.envs.native.single:NativeEnv"
_LARGEST_SETTING = 1e6  # keeps every built-in env's float32 observations finite


@dataclass(frozen=True, kw_only=True)
class EnvType(abc.ABC):
    id: str
    max_episode_steps: int  # 0 for none
    state_size: int
    step_draws: bool
    has_counterpart: bool  # Gymnasium has the same env under the same id
    keywords: dict[str, Any] = field(default_factory=dict)
    reset_options: dict[str, float] = field(default_factory=dict)
    single_entry_point = SINGLE_ENV  # for Gymnasium's registry

    @property
    def table(self) -> Table | None:
        return None

    @abc.abstractmethod
    def observation_space(self) -> spaces.Space[Any]: ...

    @abc.abstractmethod
    def action_space(self) -> spaces.Space[Any]: ...

    @abc.abstractmethod
    def dynamics(self, place: Place) -> tuple[Any, list[float]]:
        """The back end's own type, and the keywords to give it."""

    def with_keywords(self, given: Mapping[str, Any]) -> Self:
        return replace(self, keywords=self.keywords | copy.deepcopy(dict(given))) if given else self

    @functools.cached_property
    def counterpart(self) -> Any:
        """Gymnasium's own env, if there is one, to read constants from."""
        return self.make_counterpart() if self.has_counterpart else None

    @functools.cached_property
    def counterpart_names(self) -> frozenset[str]:
        names = dir(self.counterpart) if self.has_counterpart else []
        return frozenset(name for name in names if not name.startswith("__"))

    def make_counterpart(self, render_mode: str | None = None) -> Any:
        return counterpart_class(self.id)(render_mode=render_mode, **self.keywords)

    def option_values(self, given: Mapping[str, Any]) -> list[float]:
        checks.known_names(f"{self.id} reset option", given, self.reset_options)
        options = self._numbers(self.reset_options | dict(given))
        if self.has_counterpart and "low" not in options:  # half-widths of a symmetric range
            return [checks.number(name, value) for name, value in options.items()]
        if options.get("low", -np.inf) > options.get("high", np.inf):
            raise ValueError(f"low ({options['low']}) must not exceed high ({options['high']})")
        return list(options.values())

    def _numbers(self, given: Mapping[str, Any]) -> dict[str, float]:
        limit = _LARGEST_SETTING if self.has_counterpart else sys.float_info.max
        return {
            name: checks.number(
                name, int(v) if isinstance(v, bool | np.bool_) else v, -limit, limit
            )
            for name, v in given.items()
        }


@dataclass(frozen=True, kw_only=True)
class CompiledType(EnvType):
    load: Callable[[native.Backend], Any]
    action_choices: int
    observation_classes: int
    observation_low: list[float]
    observation_high: list[float]
    action_low: list[float]
    action_high: list[float]

    def observation_space(self) -> spaces.Space[Any]:
        return _space(self.observation_classes, self.observation_low, self.observation_high)

    def action_space(self) -> spaces.Space[Any]:
        return _space(self.action_choices, self.action_low, self.action_high)

    def dynamics(self, place: Place) -> tuple[Any, list[float]]:
        return self.load(place.backend), list(self._numbers(self.keywords).values())


@dataclass(frozen=True, kw_only=True)
class TabularType(EnvType):
    build: Callable[["TabularType"], Table]
    state_size: int = 2
    step_draws: bool = True

    @functools.cached_property
    def table(self) -> Table:
        return self.build(self)

    def observation_space(self) -> spaces.Space[Any]:
        features = self.table.features
        if features is None:
            return spaces.Discrete(self.table.states)
        return spaces.Box(features.min(0), features.max(0))

    def action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(self.table.actions)

    def dynamics(self, place: Place) -> tuple[Any, list[float]]:
        table = self.table
        arrays = (
            *(thresholds(table.start), thresholds(table.probabilities), table.probabilities),
            *(table.rewards, table.next_states, table.terminated, table.features),
        )
        placed = [None if a is None else place.cast(a, a.dtype, "table") for a in arrays]
        feature_size = 0 if table.features is None else table.features.shape[1]
        sizes = (*table.probabilities.shape, feature_size)
        return place.backend.EnvType.from_table(*sizes, *placed), []


def _space(choices: int, low: list[float], high: list[float]) -> spaces.Space[Any]:
    if choices:
        return spaces.Discrete(choices)
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
