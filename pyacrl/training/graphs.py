"""Replays rollouts, acting steps and updates as CUDA graphs, where that computes the same thing."""

import contextlib
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pyacrl.config import Config
from pyacrl.networks import watch
from pyacrl.rollout.collector import Work

_MAX_ROUNDS = 4096  # env steps or minibatches; capturing more takes minutes and gigabytes
_WAITS = "called a synchronizing"  # how torch's warning starts

Say = Callable[[str, int], None]  # a message and its logging level


class Graphs:
    """Runs each part eagerly once, as a rehearsal, then captures it and replays that.

    A graph freezes the Python state that its work read. So work that changes such state is never
    captured, and when anything else changes it the work is rehearsed and captured anew.
    """

    def __init__(
        self, card: torch.device | None, config: Config, policy: nn.Module, agent: object, say: Say
    ) -> None:
        """Work reads the attributes of `policy` and `agent`. With no `card` it simply runs."""
        self._config, self._policy, self._agent, self._say = config, policy, agent, say
        self._stream = torch.cuda.Stream(card) if card and config.cuda_graphs else None
        self._rehearsed_with: dict[str, list[Any]] = {}
        self._compiled = set[str]()
        self.captured: dict[str, torch.cuda.CUDAGraph] = {}
        self.eager_because: dict[str, str] = {}

    def run(self, part: str, work: Work, is_fused: bool, has_fixed_shape: bool) -> None:
        if self._stream is None or part in self.eager_because:
            return work()
        if not is_fused and getattr(self._config, "compile", False) and part not in self._compiled:
            self._compiled.add(part)  # compiling waits for the card, which a rehearsal would notice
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

    def repeat(self, part: str, work: Work) -> None:
        """As `run` last did it, with no look at the module."""
        graph = self.captured.get(part)
        return work() if graph is None else graph.replay()

    def forget(self, part: str, config: Config) -> None:
        """Its graph holds settings that have since changed."""
        self._config = config
        self._rehearsed_with.pop(part, None)
        self._compiled.discard(part)
        self.captured.pop(part, None)

    def _look_for_obstacles(self, part: str, is_fused: bool, has_fixed_shape: bool) -> None:
        config, policy = self._config, self._policy
        rounds = {"rollout": config.n_steps, "update": config.steps_per_update()}.get(part, 1)
        if not has_fixed_shape:
            self._stay_eager(part, "Python decides its steps as it goes", logging.INFO)
        elif rounds > _MAX_ROUNDS:
            self._stay_eager(part, f"it has more than {_MAX_ROUNDS} rounds", logging.INFO)
        elif not is_fused and (watch.has_global_hooks() or watch.has_hooks(policy)):
            self._stay_eager(part, "the policy has hooks, which a graph would skip")

    def _python_state(self, is_fused: bool) -> list[Any]:
        owners = () if is_fused else (self._agent, *self._policy.modules())
        return [*map(watch.plain_state, owners)]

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
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        outer = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            torch.cuda.set_stream(outer)  # a failed capture leaves its own stream current
            self._mend_after_failure(pool)
            cause = str(error.__context__ or error).partition("\n")[0]
            self._stay_eager(part, f"capture failed: {cause}")
            return False
        self.captured[part] = graph
        return True

    def _mend_after_failure(self, pool: Any) -> None:
        """torch's allocator and its random generator both go on as if a capture were under way."""
        card, internals = torch.cuda.current_device(), torch._C  # noqa: SLF001
        with contextlib.suppress(RuntimeError):  # the capture had ended after all
            internals._cuda_endAllocateToPool(card, pool)  # noqa: SLF001
            internals._cuda_releasePool(card, pool)  # noqa: SLF001
        scratch = torch.zeros(1, device=card)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, "thread_local"):
            scratch.zero_()  # a capture that ends well sets the generator right

    def _stay_eager(self, part: str, reason: str, level: int = logging.WARNING) -> None:
        if part not in self.eager_because:
            self.eager_because[part] = reason
            self._say(f"the {part} runs without a CUDA graph: {reason}", level)
