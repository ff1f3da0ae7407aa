"""Whether a native env is still what `gymnasium.make` gives for its id, and with which settings."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from pyacrl.envs.native import counterparts
from pyacrl.envs.native.catalog import NAMESPACE, native_envs
from pyacrl.envs.native.counterparts import first_difference, is_same, patched_member
from pyacrl.envs.native.kinds import EnvType
from pyacrl.envs.native.vector import NativeVectorEnv

_TIME_LIMIT = "gymnasium.wrappers.common:TimeLimit"
_last_tried: dict[str, tuple[dict[str, Any], bool]] = {}  # by id, as a trial may build a table


def native_settings(
    env_id: str, keywords: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """The keywords with which `NativeVectorEnv(env_id, n, **settings)` is what Gymnasium makes.

    `keywords` are those given to `gymnasium.make`. The result follows the registry and the env's
    code as they are now, and is None if no native env is that env.
    """
    settings = _registered_settings(env_id) if env_id in native_envs() else None
    if settings is None or not keywords:
        return settings
    kind, settings = native_envs()[env_id], settings | dict(keywords)
    is_known = keywords.keys() <= {*kind.keywords, "max_episode_steps"}
    is_alone = env_id not in gymnasium.registry  # so the native env's own error is the one to give
    return settings if is_alone or (is_known and _is_accepted(kind.id, settings)) else None


def _registered_settings(env_id: str) -> dict[str, Any] | None:
    spec = gymnasium.registry.get(env_id.removeprefix(f"{NAMESPACE}:"))
    if spec is None:  # the bare id of an env that only pyacrl has
        return {}
    kind = native_envs()[env_id]
    if spec.additional_wrappers or (spec.max_episode_steps and patched_member(_TIME_LIMIT)):
        return None
    settings = _changed_keywords(kind, spec)
    if settings is None or not settings.keys() <= kind.keywords.keys():
        return None
    if (limit := spec.max_episode_steps) != (kind.max_episode_steps or None):
        settings["max_episode_steps"] = -1 if limit is None else limit
    return settings if not settings or _is_accepted(kind.id, settings) else None


def _changed_keywords(kind: EnvType, spec: EnvSpec) -> dict[str, Any] | None:
    """None if the spec runs other code than the env's own."""
    entry_point, given = spec.entry_point, dict(spec.kwargs)
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    if given.get("render_mode") is None:
        given.pop("render_mode", None)
    if creator is load_env_creator(single := kind.single_entry_point):
        is_stock = is_same(given.pop("env_id", None), kind.id) and not patched_member(single)
        return given if is_stock else None
    if not kind.has_counterpart or counterparts.patched_name(kind.id):
        return None
    if creator is not load_env_creator(counterparts.ENTRY_POINTS[kind.id]):
        return None
    shipped = counterparts.shipped_keywords(kind.id)
    return {
        name: value
        for name, value in {**counterparts.class_defaults(kind.id), **given}.items()
        if name not in shipped or not is_same(value, shipped[name])
    }


def _is_accepted(env_id: str, settings: dict[str, Any]) -> bool:
    tried, is_accepted = _last_tried.get(env_id, ({}, True))
    if tried.keys() != settings.keys() or first_difference(settings, tried):
        try:
            NativeVectorEnv(env_id, **settings)
            is_accepted = True
        except (TypeError, ValueError):
            is_accepted = False
        _last_tried[env_id] = copy.deepcopy(settings), is_accepted
    return is_accepted
