"""Settings for an env that has no preset of its own, from its spaces and the step budget alone.

`python -m benchmarks.general` judges them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pyacrl import machine
from pyacrl.config import CONFIGS
from pyacrl.envs.outline import Outline
from pyacrl.spaces import Part, observation_parts

TOTAL_STEPS = 1_000_000
_LEAST_STEPS = 8  # of each env in a rollout
_MOST_FLAT = 4096  # numbers in an image that an MLP learns from as well, and many times faster


class Recipe(NamedTuple):
    num_envs: int
    rollout: int  # samples, at most
    updates: int  # a smaller budget gets smaller rollouts, so as to hold this many
    settings: dict[str, Any]


_SHARED = {"learning_rate_schedule": "linear", "normalize": True}
_ONE_STEP = {"optimizer": "adam", "normalize_advantage": True, "ent_coef": 0.003}
_A2C = _ONE_STEP | {"learning_rate": 3e-3, "gae_lambda": 0.9}
_EPISODIC = _ONE_STEP | {"learning_rate": 1e-2}
_NATURAL = {"learning_rate": 3e-3, "cg_max_steps": 10, "n_critic_updates": 5}
_PPO = {"learning_rate": 1.5e-3, "gamma": 0.995, "ent_coef": 0.003}
_RECIPES = {
    "reinforce": Recipe(8, 2048, 200, _EPISODIC),
    "vpg": Recipe(8, 2048, 200, _EPISODIC),
    "a2c": Recipe(16, 256, 500, _A2C),
    "a3c": Recipe(16, 256, 500, _A2C | {"learning_rate": 1.5e-3}),
    "npg": Recipe(8, 2048, 64, _NATURAL),
    "trpo": Recipe(8, 2048, 64, _NATURAL | {"target_kl": 0.02}),
    "ppo": Recipe(8, 2048, 64, _PPO),
}


def general_preset(algorithm: str, env: Outline, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the settings that will go over it."""
    recipe, total = _RECIPES[algorithm], given.get("total_steps", TOTAL_STEPS)
    settings = {"total_steps": total} | _SHARED | recipe.settings
    settings |= _sizes(recipe, env, given, total)
    if isinstance(env.action_space, spaces.Box):
        settings["log_std_init"] = -0.5
    settings |= _for_images(env, given, settings)
    if given.get("learning_rate_schedule", "linear") in ("linear", "cosine"):
        # With a floor, `learn` may go on past the budget.
        settings["min_learning_rate"] = given.get("learning_rate", settings["learning_rate"]) / 20
    return {name: value for name, value in settings.items() if hasattr(CONFIGS[algorithm], name)}


def _sizes(recipe: Recipe, env: Outline, given: Mapping[str, Any], total: int) -> dict[str, Any]:
    ranks = machine.launched_ranks() if given.get("distributed", True) else 1
    if env.num_envs is None:
        count = given.get("num_envs", _multiple(recipe.num_envs, ranks))
    else:
        count = env.num_envs * ranks
    rollout = min(recipe.rollout, 2 ** int(math.log2(max(total / recipe.updates, 1))))
    n_steps = given.get("n_steps", max(rollout // count, _LEAST_STEPS))
    batch_size = _multiple(max(n_steps * count // 16, 64), ranks)
    return {"num_envs": count, "n_steps": n_steps, "batch_size": batch_size}


def _for_images(env: Outline, given: Mapping[str, Any], so_far: dict[str, Any]) -> dict[str, Any]:
    boxes = [p for p in observation_parts(env.observation_space) if isinstance(p.space, spaces.Box)]
    images = [part for part in boxes if _is_image(part)]
    if not images:
        return {}
    is_small = all(part.end - part.begin <= _MOST_FLAT for part in images)
    if is_small and given.get("policy") is None and given.get("network", "mlp") == "mlp":
        return {"network": "mlp"}
    # Convolutions scale pixels themselves, and cost too much for many epochs.
    settings = {"learning_rate": so_far["learning_rate"] / 3, "n_epochs": 4}
    if len(images) == len(boxes) and "normalize" not in given:
        settings["normalize_observations"] = False
    return settings


def _is_image(part: Part) -> bool:
    return len(part.shape) > 1 and part.space.dtype == np.uint8


def _multiple(least: int, of: int) -> int:
    return math.ceil(least / of) * of
