"""Settings for an env that has no preset of its own, from its outline and the step budget alone.

`python -m benchmarks scores-general` judges them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pyacrl import machine
from pyacrl.config import CONFIGS
from pyacrl.envs.outline import Outline
from pyacrl.spaces import action_layout, observation_parts

TOTAL_STEPS = 1_000_000
_ENVS = 8, 32  # the fewest and the most
_LEAST_STEPS = 8  # of each env in a rollout
_MOST_FLAT = 4096  # numbers in an image that an MLP learns from as well, and many times faster


class Recipe(NamedTuple):
    rollout: float  # samples, over the square root of the budget
    n_steps: int  # longer rollouts get more envs instead
    settings: dict[str, Any]


_SHARED = {"learning_rate_schedule": "linear", "normalize": True}
_ONE_STEP = {"optimizer": "adam", "normalize_advantage": True}
_A2C = _ONE_STEP | {"learning_rate": 3e-3, "gae_lambda": 0.9}
_EPISODIC = _ONE_STEP | {"learning_rate": 1e-2}
_NATURAL = {"learning_rate": 3e-3, "cg_max_steps": 10, "n_critic_updates": 5}
_RECIPES = {
    "reinforce": Recipe(2, 128, _EPISODIC),
    "vpg": Recipe(2, 128, _EPISODIC),
    "a2c": Recipe(0.3, 16, _A2C),
    "a3c": Recipe(0.3, 16, _A2C | {"learning_rate": 1.5e-3}),
    "npg": Recipe(4, 128, _NATURAL),
    "trpo": Recipe(4, 128, _NATURAL | {"target_kl": 0.02}),
    "ppo": Recipe(2.5, 128, {"learning_rate": 8e-4, "gamma": 0.995}),
}
# A Gaussian gets no bonus: its entropy has no ceiling, so that would drive actions past the bounds.
_DISCRETE = {"ent_coef": 0.005, "gae_lambda": 0.92}


def general_preset(algorithm: str, env: Outline, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the settings that will go over it."""
    recipe, total = _RECIPES[algorithm], given.get("total_steps", TOTAL_STEPS)
    for_actions = {} if action_layout(env.action_space).continuous else _DISCRETE
    settings: dict[str, Any] = {"total_steps": total, **_SHARED, **for_actions, **recipe.settings}
    if algorithm == "vpg":  # whose weights take it only on request
        settings.pop("gae_lambda", None)
    if env.short_limit and "gamma" in settings:
        # A far longer horizon would rest on the critic's guesses about what no episode reaches.
        settings["gamma"] = max(1 - 2 / env.short_limit, 0.8)
    settings |= _sizes(recipe, env, given, total)
    settings |= _for_images(env, given, settings["learning_rate"])
    if given.get("learning_rate_schedule", "linear") in ("linear", "cosine"):
        # With a floor, `learn` may go on past the budget.
        settings["min_learning_rate"] = given.get("learning_rate", settings["learning_rate"]) / 20
    return {name: value for name, value in settings.items() if hasattr(CONFIGS[algorithm], name)}


def _sizes(recipe: Recipe, env: Outline, given: Mapping[str, Any], total: int) -> dict[str, Any]:
    ranks = machine.launched_ranks() if given.get("distributed", True) else 1
    rollout = 2 ** max(round(math.log2(recipe.rollout * math.sqrt(total))), 0)
    if env.num_envs is None:
        count = min(max(rollout // recipe.n_steps, _ENVS[0]), _ENVS[1])
        count = given.get("num_envs", _multiple(count, ranks))
    else:
        count = env.num_envs * ranks
    n_steps = given.get("n_steps", max(rollout // (count * env.players), _LEAST_STEPS))
    batch_size = _multiple(max(n_steps * count * env.players // 16, 64), ranks)
    return {"num_envs": count, "n_steps": n_steps, "batch_size": batch_size}


def _for_images(env: Outline, given: Mapping[str, Any], rate: float) -> dict[str, Any]:
    boxes = [p for p in observation_parts(env.observation_space) if isinstance(p.space, spaces.Box)]
    sizes = [part.end - part.begin for part in boxes if _is_image(part.space)]
    is_own = given.get("policy") is not None or given.get("encoder") is not None
    network = given.get("network")
    if not sizes or network == "mlp":
        return {}
    if max(sizes) <= _MOST_FLAT and not (is_own or network):
        return {"network": "mlp"}
    # An epoch of convolutions is dear, so a long run takes Atari's usual four.
    is_long = given.get("total_steps", TOTAL_STEPS) >= 500_000
    settings: dict[str, Any] = {"learning_rate": rate / 2, "n_epochs": 4 if is_long else 10}
    if len(sizes) == len(boxes):  # they scale pixels themselves, and end in a wide layer
        settings |= {} if is_own or given.get("layer_norm") else {"hidden": ()}
        settings |= {} if "normalize" in given else {"normalize_observations": False}
    return settings


def _is_image(space: spaces.Box) -> bool:
    is_pixels = space.dtype == np.uint8 and (space.low == 0).all() and (space.high == 255).all()
    return bool(is_pixels and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= 5)


def _multiple(least: int, of: int) -> int:
    return math.ceil(least / of) * of
