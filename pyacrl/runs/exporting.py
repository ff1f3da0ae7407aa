"""An agent's greedy policy as ONNX, from the env's observations to the env's actions."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyacrl import extras
from pyacrl.arrays import to_tensor, torch_dtype
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks.encoding import encode
from pyacrl.networks.mlp import flat
from pyacrl.networks.protocol import run_policy
from pyacrl.spaces import ActionDecoder, Part, likeliest, observation_parts, one_hot
from pyacrl.training.agent import Agent

_OPSET = 18


class _Greedy(nn.Module):
    """`Agent.predict` on a batch. Its steps are the very functions that `predict` calls."""

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__()
        buffer, encoding = agent.buffer, agent.buffer.normalizer.encoding
        self.policy = copy.deepcopy(agent.policy).cpu()
        self._observed, self._acted = buffer.observation_layout, buffer.action_layout
        self._is_masked, self._has_critic = buffer.is_masked, agent.config.has_critic
        self._moments = [_constant(each) for each in (encoding.mean, encoding.scale)]
        parts = self._observed.parts
        self._codes = [[*map(_constant, x.codes)] for x in parts if not _is_unseen(x, agent)]
        self._unseen = [_is_unseen(part, agent) and part.end - part.begin for part in parts]
        self._decode = ActionDecoder(agent.envs.single_action_space, "cpu")
        # ONNX runtimes have few operations for the narrow types.
        self._dtype = torch.float32 if np.can_cast(self._observed.dtype, "f4") else torch.float64

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Takes what `_examples` lists, in that order."""
        count, acted = len(self._codes) or 1, self._acted
        stored, rest = inputs[0].long() if self._observed.choices else inputs[0], inputs[count:]
        if self._codes:
            pairs = zip(map(flat, inputs), self._codes, strict=False)
            columns = [one_hot(x.long(), *codes) if codes else x for x, codes in pairs]
            for i, width in enumerate(self._unseen):
                if width:
                    columns.insert(i, inputs[0].new_zeros((inputs[0].shape[0], width)))
            stored = torch.cat([each.to(self._dtype) for each in columns], 1)
        features = encode(stored, self._observed, *self._moments)
        memory = (rest[-2], rest[-1].unsqueeze(0)) if len(rest) >= 2 else None
        actions, _, _, state = run_policy(
            self.policy, features, acted, "float32", self._has_critic, memory
        )
        actions = likeliest(actions, rest[0] if self._is_masked else None, acted)
        return *self._decode.arrays(actions), *([] if state is None else [state])


def _examples(agent: Agent[Any]) -> dict[str, Tensor]:
    """The model's inputs by name, for a batch of two."""
    buffer, examples = agent.buffer, {}
    for part in observation_parts(agent.envs.single_observation_space):
        if _is_unseen(part, agent):
            continue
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
    """Writes an agent's greedy policy as an ONNX model. It needs the `onnx` extra.

    The model takes a batch named `observation` and gives a batch named `action`. The agent's own
    normalisation is inside it. Each array of a Dict or a Tuple is an input or an output of its own,
    such as `observation.goal`. Masks add the input `action_mask`. A recurrent policy adds the
    inputs `state` and `episode_start`, and the output `next_state`.

    Args:
        agent: The trained agent.
        path: The file to write.
    """
    extras.require("onnxscript", "onnx")
    greedy, examples = _Greedy(agent).eval(), _examples(agent)
    batch = ([{0: torch.export.Dim("batch")}] * len(examples),)
    paths = [part.path for part in agent.buffer.action_layout.parts] or [()]
    outputs = [".".join(["action", *map(str, path)]) for path in paths]
    if len(set(outputs)) < len(outputs):
        raise ValueError(f"two arrays of the action would have one name among {outputs}")
    outputs += ["next_state"] if agent.buffer.state_size else []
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


def _is_unseen(part: Part, agent: Agent[Any]) -> bool:
    return bool(part.path) and part.path[0] in getattr(agent.policy, "critic_only", ())


def _constant(array: Any) -> Tensor | None:
    return None if array is None else to_tensor(array).to("cpu", copy=True)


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
