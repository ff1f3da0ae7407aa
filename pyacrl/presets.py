"""Tuned settings and step budgets, kept in presets.toml."""

import functools
import tomllib
from importlib import resources
from typing import Any

from pyacrl import checks


@functools.cache
def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    """Settings by algorithm, then by env id."""
    return tomllib.loads(resources.files("pyacrl").joinpath("presets.toml").read_text("utf-8"))


def find_preset(algorithm: str, env_id: str) -> dict[str, Any] | None:
    """All Atari games share one."""
    is_atari = env_id.removeprefix("ale_py:").startswith("ALE/")
    return all_presets().get(algorithm, {}).get("ALE/*" if is_atari else env_id)


def preset(algorithm: str, env_id: str) -> dict[str, Any]:
    if (found := find_preset(algorithm, str(env_id))) is None:
        hint = checks.suggestion(env_id, all_presets().get(algorithm, {}))
        raise ValueError(f"{algorithm.upper()} has no preset for {env_id!r}; {hint}")
    return dict(found)
