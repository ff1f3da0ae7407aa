"""An agent's greedy policy as ONNX, from the env's observations to the env's actions."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pyacrl import extras
from pyacrl.arrays import torch_dtype
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks.protocol import run_policy
from pyacrl.training.agent import Agent

_OPSET = 18
_CLIP = 10.0  # standard deviations, as in the native encoding


class _Greedy(nn.Module):
    """`Agent.predict` on a batch, in operations that can be exported."""

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__()
        buffer = agent.buffer
        self.policy = copy.deepcopy(agent.policy).cpu()
        self._observed, self._acted = buffer.observation_layout, buffer.action_layout
        self._space, self._has_critic = agent.envs.single_action_space, agent.config.has_critic
        self._normalizes = buffer.normalizes_observations
        if self._normalizes:
            self.mean = _constant(buffer.observation_mean)
            self.scale = _constant(buffer.arrays["observation_scale"].reshape(self.mean.shape))
        if isinstance(self._space, spaces.Box):
            self.low, self.high = _constant(self._space.low), _constant(self._space.high)

    def forward(self, observation: Tensor) -> Tensor:
        features, space = self._encode(observation), self._space
        outputs = run_policy(self.policy, features, self._acted, "float32", self._has_critic)
        dtype = torch_dtype(np.dtype(space.dtype))
        if isinstance(space, spaces.Discrete):
            return (outputs.actions.argmax(-1) + int(space.start)).to(dtype)
        means = outputs.actions.reshape(-1, *self._acted.shape).to(dtype)
        return torch.minimum(torch.maximum(means, self.low), self.high)

    def _encode(self, observation: Tensor) -> Tensor:
        layout = self._observed
        if layout.choices:
            return (observation[:, None] - layout.start == torch.arange(layout.choices)).float()
        if self._normalizes:  # in float64, or a large mean would swallow the signal
            return ((observation.double() - self.mean) * self.scale).float().clamp(-_CLIP, _CLIP)
        return observation.float()


def export_onnx(agent: Agent[Any], path: PathLike) -> None:
    """Writes a model from a batch named `observation` to a batch named `action`."""
    extras.require("onnxscript", "onnx")
    layout = agent.buffer.observation_layout
    example = torch.zeros((2, *layout.shape), dtype=torch_dtype(layout.dtype))
    try:
        with _quiet():
            program = torch.onnx.export(
                _Greedy(agent).eval(),
                (example,),
                input_names=["observation"],
                output_names=["action"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RuntimeError(f"torch cannot export this policy: {cause}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    write_atomically(path, model.SerializeToString())


def _constant(array: Any) -> Tensor:
    return nn.Buffer(torch.as_tensor(array).to("cpu", copy=True))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that no policy here uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
