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


def preset(algorithm: str, env_id: str) -> dict[str, Any]:
    by_env = all_presets().get(algorithm, {})
    if env_id not in by_env:
        hint = checks.suggestion(env_id, by_env)
        raise ValueError(f"{algorithm.upper()} has no preset for {env_id!r}; {hint}")
    return dict(by_env[env_id])
