"""Tuned settings and step budgets, kept in presets.toml."""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from pyacrl.config import CONFIGS
from pyacrl.envs.opening import EnvLike
from pyacrl.envs.outline import outline_of
from pyacrl.general_preset import general_preset

# These are read before the constructor has checked them.
_SHAPING = (
    "vectorization_mode",
    "env_kwargs",
    "total_steps",
    "num_envs",
    "n_steps",
    "learning_rate",
)


@functools.cache
def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    """Settings by algorithm, then by env id."""
    return tomllib.loads(resources.files("pyacrl").joinpath("presets.toml").read_text("utf-8"))


def find_preset(algorithm: str, env_id: str) -> dict[str, Any] | None:
    """All Atari games share one."""
    is_atari = env_id.removeprefix("ale_py:").startswith("ALE/")
    return all_presets().get(algorithm, {}).get("ALE/*" if is_atari else env_id)


def preset(algorithm: str, env: EnvLike, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The env's own, or else the general one, fitted to the settings that will go over it."""
    if isinstance(env, str) and (found := find_preset(algorithm, env)) is not None:
        return dict(found)
    given = given or {}
    config = CONFIGS[algorithm].from_settings({k: given[k] for k in _SHAPING if k in given})
    return general_preset(
        algorithm, outline_of(env, config.vectorization_mode, config.env_kwargs), given
    )
