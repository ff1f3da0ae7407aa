"""Convolutions for the images in an observation."""

import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pyacrl.arrays import HOST, Shape
from pyacrl.networks.mlp import MlpPolicy, flat, linear, orthogonal
from pyacrl.spaces import Space, observation_parts

# Channels, kernel, stride and padding of each layer, then the width that they are reduced to.
_NATURE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)), 512  # Mnih et al., 2015
_SMALL = ((16, 3, 1, 1), (32, 3, 2, 1)), 128
_NATURE_SIDE = 36  # the least that its kernels fit in
_LARGEST_CODE = 15
_LEAST_SIDE = 5  # of what is taken for an image unasked


def takes_convolutions(space: Space, network: str) -> bool:
    """Whether the `network` setting gives this array of an observation convolutions."""
    if network == "mlp" or not isinstance(space, spaces.Box | spaces.MultiBinary):
        return False
    if not 2 <= len(space.shape) <= 4:
        return False
    return network == "cnn" or (_is_pixels(space) and min(_axes(space.shape)[2:]) >= _LEAST_SIDE)


class Convolutions(nn.Module):
    """From flat images of `shape` to `width` features. The shorter end axis holds the channels.

    A small grid of bytes may hold codes, as MiniGrid's does, and its space does not tell. So one
    with no value above 15 is multiplied by `code_scale`, and not by `scale`.
    """

    code_scale: Tensor | None

    def __init__(self, shape: Shape, scale: float, generator: torch.Generator | None) -> None:
        super().__init__()
        self.shape, self.scale = shape, scale
        self.has_channels_last, channels, *sides = _axes(shape)
        plan, self.width = _NATURE if min(sides) >= _NATURE_SIDE else _SMALL
        may_be_codes = scale != 1 and min(sides) < _NATURE_SIDE
        code_scale = torch.tensor(0.5, dtype=torch.float32) if may_be_codes else None
        self.register_buffer("code_scale", code_scale)
        layers: list[nn.Module] = []
        self.activations = 0  # of one image, in the convolutions
        for outputs, kernel, stride, padding in plan:
            make = functools.partial(nn.Conv2d, channels, outputs, kernel, stride, padding)
            layers += orthogonal(make, math.sqrt(2), generator), nn.ReLU(inplace=True)
            channels, sides = outputs, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
            self.activations += channels * math.prod(sides)
        inputs = channels * math.prod(sides)
        HOST.require_memory(40 * inputs * self.width, f"a network for images of shape {shape}")
        reduction = linear(inputs, self.width, math.sqrt(2), generator)
        self.layers = nn.Sequential(*layers, nn.Flatten(), reduction, nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.shape)
        if self.has_channels_last:
            images = images.movedim(-1, -3)
        images = images.unsqueeze(1) if images.ndim == 3 else images.flatten(1, -3)
        scale: Tensor | float = self.scale
        if self.code_scale is not None:
            scale = self.code_scale.where(images.amax((1, 2, 3), True) <= _LARGEST_CODE, scale)
        images = images * scale
        features: Tensor = self.layers(images.contiguous(memory_format=torch.channels_last))
        return features

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Weights bring the scaling that they were trained with."""
        if f"{prefix}layers.0.weight" in state:
            takes_codes = f"{prefix}code_scale" in state
            if takes_codes != (self.code_scale is not None):
                self.code_scale = next(self.parameters()).new_empty(()) if takes_codes else None
        super()._load_from_state_dict(state, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault("code_scale")  # absent from an earlier release's pickle
        super().__setstate__(state)


class Encoder(nn.Module):
    """The features of each image in an observation, beside the rest of it as it is."""

    def __init__(
        self,
        space: Space,
        network: str = "auto",
        scale_pixels: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.parts, self.sizes, self.width = nn.ModuleList(), list[int](), 0
        self._keys = dict.fromkeys(space.keys() if isinstance(space, spaces.Dict) else (), 0)
        for part in observation_parts(space):
            layer: nn.Module = nn.Identity()
            if takes_convolutions(part.space, network):
                scale = 1 / 255 if scale_pixels and _is_pixels(part.space) else 1.0
                layer = Convolutions(part.shape, scale, generator)
            self.parts.append(layer)
            self.sizes.append(part.end - part.begin)
            self.width += (width := getattr(layer, "width", self.sizes[-1]))
            if self._keys:
                self._keys[part.path[0]] += width

    def feature_space(self) -> Space:
        """Its outputs, under the keys that they come from."""
        by_key = [(key, vector_space(width)) for key, width in self._keys.items()]
        return spaces.Dict(by_key) if by_key else vector_space(self.width)

    def forward(self, observations: Tensor) -> Tensor:
        columns = flat(observations).split(self.sizes, 1)
        features = [layer(x) for layer, x in zip(self.parts, columns, strict=True)]
        return torch.cat(features, 1) if len(features) > 1 else features[0]


class CnnPolicy(nn.Module):
    """An `encoder` that actor and critic share, then `heads`, an `MlpPolicy` with the keywords."""

    def __init__(self, encoder: Any, action_space: Space, **heads: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = MlpPolicy(encoder.feature_space(), action_space, **heads)
        self.critic_only = self.heads.critic_only

    def forward(self, observations: Tensor) -> Any:
        return self.heads(self.encoder(observations))


def vector_space(width: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (width,))


def _is_pixels(space: Any) -> bool:
    return bool(space.dtype == np.uint8 and (space.low == 0).all() and (space.high == 255).all())


def _axes(shape: Shape) -> tuple[bool, int, int, int]:
    """Whether colours come last, then the channels (with any stack of frames), height and width."""
    is_last = len(shape) > 2 and shape[-1] < shape[-3]
    height, width = shape[-3:-1] if is_last else shape[-2:]
    return is_last, math.prod(shape) // (height * width), height, width
