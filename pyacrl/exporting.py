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
        space = agent.envs.single_action_space
        self._dtype = torch_dtype(np.dtype(space.dtype))
        self._normalizes = buffer.normalizes_observations
        if self._normalizes:
            self.mean = _constant(buffer.observation_mean)
            self.scale = _constant(buffer.arrays["observation_scale"].reshape(self.mean.shape))
        if isinstance(space, spaces.Box):
            self.low, self.high = _constant(space.low), _constant(space.high)

    def forward(self, observation: Tensor) -> Tensor:
        returned, layout = self.policy(self._encode(observation)), self._acted
        outputs = returned if isinstance(returned, Tensor) else returned[0]
        if layout.choices:
            return (outputs.argmax(-1) + layout.start).to(self._dtype)
        means = outputs.reshape(-1, *layout.shape).to(self._dtype)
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
    greedy, batch = _Greedy(agent).eval(), ({0: torch.export.Dim("batch")},)
    try:
        with _quiet():
            # Only strict tracing follows len(); torch.onnx would fix the batch's size in silence.
            traced = torch.export.export(greedy, (example,), dynamic_shapes=batch, strict=True)
            names: Any = {"input_names": ["observation"], "output_names": ["action"]}
            program = torch.onnx.export(
                traced, dynamic_shapes=batch, opset_version=_OPSET, verbose=False, **names
            )
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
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
