"""What the compiled envs say about themselves, and checks of users' settings against that."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl import checks, native

_LARGEST_SETTING = 1e6  # keeps every env's float32 observations finite


@dataclass(frozen=True)
class EnvType:
    id: str
    max_episode_steps: int
    state_size: int
    action_choices: int
    observation_low: list[float]
    observation_high: list[float]
    action_low: list[float]
    action_high: list[float]
    keywords: dict[str, float]
    reset_options: dict[str, float]

    def observation_space(self) -> spaces.Space[Any]:
        return _box(self.observation_low, self.observation_high)

    def action_space(self) -> spaces.Space[Any]:
        if self.action_choices:
            return spaces.Discrete(self.action_choices)
        return _box(self.action_low, self.action_high)

    def keyword_values(self, given: Mapping[str, Any]) -> list[float]:
        return list(_with_defaults(f"{self.id} keyword", given, self.keywords).values())

    def option_values(self, given: Mapping[str, Any]) -> list[float]:
        options = _with_defaults(f"{self.id} reset option", given, self.reset_options)
        if "low" not in options:  # half-widths of a symmetric range
            return [checks.number(name, value) for name, value in options.items()]
        if options["low"] > options["high"]:
            raise ValueError(f"low ({options['low']}) must not exceed high ({options['high']})")
        return list(options.values())


def _box(low: list[float], high: list[float]) -> spaces.Box:
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


def _with_defaults(
    what: str, given: Mapping[str, Any], defaults: dict[str, float]
) -> dict[str, float]:
    checks.known_names(what, given, defaults)
    values = {name: int(v) if isinstance(v, bool | np.bool_) else v for name, v in given.items()}
    return {
        name: checks.number(name, values.get(name, default), -_LARGEST_SETTING, _LARGEST_SETTING)
        for name, default in defaults.items()
    }


@functools.cache
def native_envs() -> dict[str, EnvType]:
    return {fields["id"]: EnvType(**fields) for fields in native.cpu().describe_envs()}
