"""An agent's greedy policy as ONNX, from the env's observations to the env's actions."""

import contextlib
import copy
import logging
import math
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
from pyacrl.networks.mlp import flat
from pyacrl.networks.protocol import run_policy
from pyacrl.spaces import Part, observation_parts
from pyacrl.training.agent import Agent

_OPSET = 18
_CLIP = 10.0  # standard deviations, as in the native encoding


class _Columns(nn.Module):
    """A batch of one array of an observation, flat, with indices one-hot encoded."""

    def __init__(self, part: Part, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._is_indexed = dtype, bool(part.ranges)
        if part.ranges:  # each column is hot when one element has one value
            pairs = [(i, value) for i, values in enumerate(part.ranges) for value in values]
            self.elements, self.values = map(_constant, zip(*pairs, strict=True))

    def forward(self, array: Tensor) -> Tensor:
        columns = flat(array)
        if self._is_indexed:
            columns = columns.long().index_select(1, self.elements) == self.values
        return columns.to(self._dtype)


class _Greedy(nn.Module):
    """`Agent.predict` on a batch, in operations that can be exported."""

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__()
        buffer, space = agent.buffer, agent.envs.single_action_space
        self.policy = copy.deepcopy(agent.policy).cpu()
        self._observed, self._acted = buffer.observation_layout, buffer.action_layout
        self._is_masked, self._has_critic = buffer.is_masked, agent.config.has_critic
        self._normalizes = buffer.normalizes_observations
        if self._normalizes:
            self.mean = _constant(buffer.observation_mean.reshape(-1))
            self.scale = _constant(buffer.arrays["observation_scale"])
        # Wide observations stay wide until they are centred, or a large mean would swallow them.
        is_wide = self._normalizes and not np.can_cast(self._observed.dtype, np.float32)
        self.columns = nn.ModuleList(
            _Columns(part, torch.float64 if is_wide else torch.float32)
            for part in observation_parts(agent.envs.single_observation_space)
        )
        self._dtype = torch_dtype(np.dtype(space.dtype))
        if isinstance(space, spaces.Box):
            self.low, self.high = (_constant(x.astype(np.float64)) for x in (space.low, space.high))
        else:
            self.start = _constant(np.asarray(getattr(space, "start", 0), np.int64))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Takes what `_examples` lists, in that order."""
        count, acted = len(self.columns), self._acted
        features, rest = self._encode(inputs[:count]), inputs[count:]
        memory = (rest[-2], rest[-1].unsqueeze(0)) if len(rest) >= 2 else None
        outputs = run_policy(self.policy, features, acted, "float32", self._has_critic, memory)
        if acted.choices:
            actions = self._likeliest(outputs.actions, rest[0] if self._is_masked else None)
        else:
            actions = self._clipped(outputs.actions)
        return actions.to(self._dtype), *([] if outputs.state is None else [outputs.state])

    def _encode(self, arrays: list[Tensor]) -> Tensor:
        rows = torch.cat([each(x) for each, x in zip(self.columns, arrays, strict=True)], 1)
        if self._normalizes:
            rows = ((rows.double() - self.mean) * self.scale).float().clamp(-_CLIP, _CLIP)
        return rows.reshape(-1, *self._observed.feature_shape)

    def _likeliest(self, logits: Tensor, allowed: Tensor | None) -> Tensor:
        acted = self._acted
        if allowed is not None:  # an allowed action wins even with a logit of -inf
            logits = logits.clamp(min=torch.finfo(torch.float32).min).where(allowed, -math.inf)
        parts = logits.split(acted.components or (acted.choices,), 1)
        indices = torch.stack([part.argmax(1) for part in parts], 1)
        return indices.reshape(-1, *acted.shape) + self.start

    def _clipped(self, means: Tensor) -> Tensor:
        nearest = means if self._dtype.is_floating_point else means.round()
        nearest = nearest.reshape(-1, *self._acted.shape).double()
        return torch.minimum(torch.maximum(nearest, self.low), self.high)


def _examples(agent: Agent[Any]) -> dict[str, Tensor]:
    """The model's inputs by name, for a batch of two."""
    buffer, examples = agent.buffer, {}
    for part in observation_parts(agent.envs.single_observation_space):
        name = ".".join(["observation", *map(str, part.path)])
        if name in examples:
            raise ValueError(f"two arrays of the observation would both be called {name}")
        examples[name] = torch.zeros((2, *part.shape), dtype=torch_dtype(part.space.dtype))
    if buffer.is_masked:
        examples["action_mask"] = torch.ones((2, buffer.action_layout.choices), dtype=torch.bool)
    if buffer.state_size:
        examples["state"] = torch.zeros((2, buffer.state_size))
        examples["episode_start"] = torch.ones(2, dtype=torch.bool)
    return examples


def export_onnx(agent: Agent[Any], path: PathLike) -> None:
    """Writes a model from a batch named `observation` to a batch named `action`.

    Each array of a Dict or a Tuple is an input of its own, such as `observation.goal`. Masks add
    `action_mask`. A recurrent policy adds `state` and `episode_start`, and gives `next_state`.
    """
    extras.require("onnxscript", "onnx")
    greedy, examples = _Greedy(agent).eval(), _examples(agent)
    batch = ([{0: torch.export.Dim("batch")}] * len(examples),)
    outputs = ["action", "next_state"] if agent.buffer.state_size else ["action"]
    try:
        with _quiet():
            # Only strict tracing follows len(); torch.onnx would fix the batch's size in silence.
            inputs = ([*examples.values()],)
            traced = torch.export.export(greedy, inputs, dynamic_shapes=batch, strict=True)
            names: Any = {"input_names": [*examples], "output_names": outputs}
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
        warnings.filterwarnings("ignore", "# The axis name")  # all inputs have the one batch axis
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
