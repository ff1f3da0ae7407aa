"""Which settings can change in mid-run, and what a change does to their schedules."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from pyacrl.config import Config
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.training.ranks import Ranks

ConfigType = TypeVar("ConfigType", bound=Config)

# A captured update reads these from memory, or not at all, so its graph outlasts a change.
OUTSIDE_GRAPHS = frozenset(
    {"learning_rate", "min_learning_rate", "max_learning_rate", "warmup_steps", "total_steps"}
    | {"clip_range", "clip_range_schedule", "ent_coef_schedule", "min_ent_coef"}
    | {"gamma", "gae_lambda", "verbose"}
)
CHANGEABLE = OUTSIDE_GRAPHS | (
    {"learning_rate_schedule", "optimizer_eps", "max_grad_norm", "n_epochs", "batch_size"}
    | {"ent_coef", "vf_coef", "clip_range_vf", "target_kl", "normalize_advantage"}
    | {"weight", "td_steps", "cg_max_steps", "cg_damping", "n_critic_updates"}
    | {"line_search_shrinking_factor", "line_search_max_iter"}
)
# The saved arrays mean something only under these settings, so not even loading can change them.
FIXED = (*NETWORK_SETTINGS, "normalize", "normalize_observations", "normalize_rewards", "optimizer")


def differences(old: Config, new: Config) -> set[str]:
    return {name for name, value in vars(new).items() if value != getattr(old, name)}


def changed(config: ConfigType, changes: Mapping[str, Any]) -> ConfigType:
    """The checked settings of an agent that is to go on as it is."""
    new = config.from_settings(vars(config) | config.with_bounds(changes))
    for name in sorted(differences(config, new) - CHANGEABLE):
        advice = f"save the agent and call pyacrl.load(path, {name}=...)"
        advice = "make a new agent" if name in FIXED else advice
        raise ValueError(
            f"{name} cannot change from {getattr(config, name)!r} in mid-run: {advice}"
        )
    return new


def restarted(old: Config, changes: Mapping[str, Any], repeats_count: bool) -> set[str]:
    """The settings whose schedule begins again, so that training goes on with the given value.

    Without `repeats_count`, a value that is given as it was does so only beside a new budget.
    """
    new = {name for name, value in changes.items() if value != getattr(old, name, None)}
    given = set(changes) if repeats_count or "total_steps" in new else new
    fields = {field.name for field in dataclasses.fields(old)}
    scheduled = {name for name in fields if f"{name}_schedule" in fields}
    kinds = {name for name in scheduled if f"{name}_schedule" in new}
    return scheduled & given | kinds | {"warmup_steps"} & (given if repeats_count else new)


def resumed(own: ConfigType, saved: Config, given: Mapping[str, Any]) -> ConfigType:
    """For an agent made anew to go on with a run that began with the `given` values.

    What the run has configured since then stands, unless the agent asks for something else.
    """
    kept = {name: getattr(saved, name) for name in given if getattr(own, name) == given[name]}
    new = dataclasses.replace(own, **kept)
    for name in sorted(differences(saved, new) & {*FIXED, "seed"}):
        raise ValueError(f"the run has {name} {getattr(saved, name)!r}, not {getattr(new, name)!r}")
    return new


def agreed(ranks: Ranks, own: dict[str, Any]) -> dict[str, Any]:
    """What the other ranks have configured, and this one has not."""
    merged: dict[str, Any] = {}
    for rank, changes in enumerate(ranks.collect("sharing new settings", own)):
        for name, value in changes.items():
            if merged.setdefault(name, value) != value:
                raise ValueError(
                    f"{name} was configured as {merged[name]!r} on one rank, "
                    f"but as {value!r} on rank {rank}"
                )
    return {name: value for name, value in merged.items() if name not in own}
