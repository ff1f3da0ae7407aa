"""What our code asks of a model before it stands in for SB3's, from the least to the most."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, distributions, policies, torch_layers
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from pyacrl.networks import fused, watch
from pyacrl.networks.fused import Unfusable
from pyacrl.sb3.buffer import RolloutBuffer
from pyacrl.sb3.stock import contrib, require_stock, stock_base

_POLICIES = "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy", "ActorCriticPolicy"
_DISCRETE = [f"{name}Distribution" for name in ("Categorical", "MultiCategorical", "Bernoulli")]
_CONTINUOUS = distributions.DiagGaussianDistribution, distributions.StateDependentNoiseDistribution


def plain_policies() -> list[type]:
    return _with_maskable(policies, *_POLICIES)


def require_plain_buffer(buffer: Any) -> None:
    kinds = _with_maskable(buffers, "RolloutBuffer", "DictRolloutBuffer")
    require_stock("the rollout buffer", buffer, RolloutBuffer, *kinds)


def require_plain_weights(policy: Any) -> None:
    """For our loop to run it at all."""
    if policy.device.type != "cpu":
        raise Unfusable(f"the model is on {policy.device}; pass device='cpu'")
    if torch.is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")


def require_stock_methods(policy: Any) -> None:
    """For our distributions to stand in for its own."""
    require_stock("the policy", policy, *stock_base(type(policy), plain_policies()))
    if policy._forward_hooks or policy._forward_pre_hooks or watch.has_global_hooks():
        raise Unfusable("the policy has a hook")
    kinds = _with_maskable(distributions, *_DISCRETE)
    require_stock("the action distribution", policy.action_dist, *kinds, *_CONTINUOUS)
    if policy.squash_output or getattr(policy.action_dist, "bijector", None):
        raise Unfusable("it squashes its actions")
    is_sde = isinstance(policy.action_dist, _CONTINUOUS[1])
    if is_sde != bool(getattr(policy, "use_sde", False)):
        raise Unfusable("its action distribution was swapped")


def require_flat_inputs(model: Any) -> None:
    """For the fused engine to run its layers."""
    policy, space = model.policy, model.observation_space
    if getattr(policy, "use_sde", False):
        raise Unfusable("it uses gSDE")
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    if policy.normalize_images and any(map(is_image_space, parts.values())):
        raise Unfusable("the observations are images")
    if any(np.any(getattr(x, "start", 0)) for x in (*parts.values(), model.action_space)):
        raise Unfusable("a discrete space does not start at 0")
    for prefix in ("", "pi_", "vf_"):
        extractor = getattr(policy, f"{prefix}features_extractor")
        kind = torch_layers.FlattenExtractor if None in parts else torch_layers.CombinedExtractor
        require_stock("the features extractor", extractor, kind)
        layers = {None: extractor.flatten} if None in parts else extractor.extractors
        if [*layers] != [*parts]:
            raise Unfusable("the features extractor has other keys than the observations")
        for layer in layers.values():
            require_stock("the features extractor's layer", layer, nn.Flatten)
    require_stock("the MLP extractor", bodies := policy.mlp_extractor, torch_layers.MlpExtractor)
    if {type(bodies.policy_net), type(bodies.value_net)} != {nn.Sequential}:
        raise Unfusable("its hidden layers are not in a Sequential")
    fused.require_plain_modules(policy)


def has_plain_convolutions(policy: Any) -> bool:
    """If so, channels may come last in memory. A user's own code might `view` them as first."""
    _, *layers = policy.modules()
    homes = "torch.nn.", "stable_baselines3."
    is_plain = all(type(x).__module__.startswith(homes) and not watch.is_patched(x) for x in layers)
    return is_plain and nn.Conv2d in map(type, layers) and not watch.hooked_module(policy)


def _with_maskable(module: Any, *names: str) -> list[type]:
    masked = contrib(module.__name__.rpartition(".")[2], *(f"Maskable{name}" for name in names))
    return [*(getattr(module, name) for name in names), *masked]
