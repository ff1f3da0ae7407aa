"""The network that a trainer's settings describe."""

from typing import Any

import torch
from torch import nn

from pyacrl.config import Config
from pyacrl.networks.cnn import CnnPolicy, Encoder, takes_convolutions
from pyacrl.networks.mlp import MlpPolicy
from pyacrl.networks.own_encoder import OwnEncoder
from pyacrl.networks.recurrent import RecurrentPolicy
from pyacrl.spaces import Space, observation_parts

_HEAD_SETTINGS = (
    *("hidden", "activation", "layer_norm", "shared", "log_std_init"),
    *("critic_hidden", "critic_only"),
)
_MEMORY_SETTINGS = ("recurrent", "recurrent_size", "recurrent_layers")
NETWORK_SETTINGS = ("network", *_HEAD_SETTINGS, *_MEMORY_SETTINGS)


def default_policy(
    config: Config, observed: Space, acted: Space, seed: int, own: nn.Module | None = None
) -> nn.Module:
    """`own` is a user's feature extractor, which takes the place of any convolutions."""

    def settings(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(config, name) for name in names if hasattr(config, name)}

    generator = torch.Generator().manual_seed(seed)
    heads = settings(_HEAD_SETTINGS)
    heads.update(generator=generator, critic=config.has_critic)
    is_recurrent = getattr(config, "recurrent", None) is not None
    has_images = any(
        takes_convolutions(p.space, config.network) for p in observation_parts(observed)
    )
    encoder: Encoder | OwnEncoder
    if own is not None:
        if config.network != "auto" or heads.get("critic_only"):
            name = "critic_only" if heads.get("critic_only") else "network"
            raise ValueError(f"encoder= reads all of an observation, so not with {name}")
        encoder = OwnEncoder(own, observed)
    elif config.network == "cnn" and not has_images:
        raise ValueError(f"network='cnn' needs observations with 2 to 4 axes, not {observed}")
    elif has_images or is_recurrent:
        encoder = Encoder(observed, config.network, not config.normalizes_observations, generator)
    else:
        return MlpPolicy(observed, acted, **heads)
    if is_recurrent:
        return RecurrentPolicy(encoder, acted, **settings(_MEMORY_SETTINGS), **heads)
    return CnnPolicy(encoder, acted, **heads)
