"""A user's feature extractor, in front of the default heads."""

import torch
from torch import Tensor, nn

from pyacrl.networks.cnn import vector_space
from pyacrl.networks.mlp import flat
from pyacrl.spaces import Space, observation_layout


class OwnEncoder(nn.Module):
    def __init__(self, module: nn.Module, observed: Space) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, not {module!r}")
        self.module = module
        self.width = _width(module, observation_layout(observed).feature_shape)

    def feature_space(self) -> Space:
        return vector_space(self.width)

    def forward(self, observations: Tensor) -> Tensor:
        return flat(self.module(observations))


def _width(module: nn.Module, shape: tuple[int, ...]) -> int:
    """Found by a trial in eval mode, which moves no running statistic."""
    modes = {each: each.training for each in module.modules()}
    device = next((each.device for each in module.parameters()), "cpu")
    try:
        with torch.no_grad():
            features = module.eval()(torch.zeros((2, *shape), dtype=torch.float32, device=device))
    except Exception as error:
        error.add_note(f"while trying the encoder on a float32 batch of shape {(2, *shape)}")
        raise
    finally:
        for each, mode in modes.items():
            each.training = mode
    if not isinstance(features, Tensor) or features.shape[:1] != (2,) or not features.numel():
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise TypeError(f"for a batch of 2, the encoder must return [2, features], not {found}")
    return features[0].numel()
