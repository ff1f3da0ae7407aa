"""Replays the rollout and the update as CUDA graphs, where that computes the same thing."""

import logging
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pyacrl.training.fusion import has_global_hooks, has_hooks

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

_MAX_ROUNDS = 4096  # env steps or minibatches; capturing more takes minutes and gigabytes
_WAITS = "called a synchronizing"  # how torch's warning starts

Work = Callable[[], None]


class Graphs:
    """Runs each part eagerly once, as a rehearsal, then captures it and replays that.

    A graph freezes the Python state that its work read. So work that changes such state is never
    captured, and when anything else changes it the work is rehearsed and captured anew.
    """

    def __init__(self, agent: "Agent[Any]") -> None:
        self._agent = agent
        self._is_on = agent.buffer.place.is_gpu and agent.config.cuda_graphs
        self._stream = torch.cuda.Stream(agent.device) if self._is_on else None
        self._rehearsed_with: dict[str, list[Any]] = {}
        self.captured: dict[str, torch.cuda.CUDAGraph] = {}
        self.eager_because: dict[str, str] = {}

    def run(self, part: str, work: Work, is_fused: bool, has_fixed_shape: bool) -> None:
        if not self._is_on or part in self.eager_because:
            return work()
        if part not in self._rehearsed_with:
            self._look_for_obstacles(part, is_fused, has_fixed_shape)
            if part in self.eager_because:
                return work()
        state = self._python_state(is_fused)
        if state != self._rehearsed_with.get(part):
            self.captured.pop(part, None)
            self._rehearse(part, work)
            self._rehearsed_with[part] = state
            if self._python_state(is_fused) != state:
                self._stay_eager(part, "it changes Python attributes, which a graph would not")
        elif part in self.captured or self._capture(part, work):
            self.captured[part].replay()
        else:
            work()

    def _look_for_obstacles(self, part: str, is_fused: bool, has_fixed_shape: bool) -> None:
        config = self._agent.config
        rounds = config.n_steps if part == "rollout" else config.steps_per_update()
        if not has_fixed_shape:
            self._stay_eager(part, "Python decides its steps as it goes", logging.INFO)
        elif rounds > _MAX_ROUNDS:
            self._stay_eager(part, f"it has more than {_MAX_ROUNDS} rounds", logging.INFO)
        elif not is_fused and _is_hooked(self._agent.policy):
            self._stay_eager(part, "the policy has hooks, which a graph would skip")

    def _python_state(self, is_fused: bool) -> list[Any]:
        """Plain attributes and tensor addresses of the agent and its modules."""
        state: list[Any] = []
        for owner in () if is_fused else (self._agent, *self._agent.policy.modules()):
            for name, value in [*vars(owner).items(), *getattr(owner, "_buffers", {}).items()]:
                if isinstance(value, torch.Tensor):
                    state.append(value.data_ptr())
                elif isinstance(value, list):
                    state.append(len(value))
                elif isinstance(value, int | float | str) and name != "training":
                    state.append(repr(value))
        return state

    def _rehearse(self, part: str, work: Work) -> None:
        assert self._stream is not None
        previous_mode, outer = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", _WAITS)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
                outer.wait_stream(self._stream)
        for each in caught:
            if _WAITS in str(each.message):
                self._stay_eager(part, f"it waits for the GPU at {each.filename}:{each.lineno}")
            else:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def _capture(self, part: str, work: Work) -> bool:
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            torch.cuda.set_stream(outer)  # a failed capture leaves its own stream current
            cause = str(error.__context__ or error).partition("\n")[0]
            self._stay_eager(part, f"capture failed: {cause}")
            return False
        self.captured[part] = graph
        return True

    def _stay_eager(self, part: str, reason: str, level: int = logging.WARNING) -> None:
        if part not in self.eager_because:
            self.eager_because[part] = reason
            self._agent.say(f"the {part} runs without a CUDA graph: {reason}", level)


def _is_hooked(policy: nn.Module) -> bool:
    on_gradients = (p._backward_hooks or p._post_accumulate_grad_hooks for p in policy.parameters())
    return has_global_hooks() or any(map(has_hooks, policy.modules())) or any(on_gradients)
