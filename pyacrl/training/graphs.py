"""Runs a step of training as a CUDA graph where that computes the same thing."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pyacrl.training.fusion import has_global_hooks, has_hooks

MAX_GRAPH_ROUNDS = 4096  # env steps or minibatches; capturing more takes minutes and gigabytes


def python_state(*owners: Any) -> list[Any]:
    """Plain attributes and tensor addresses, which a graph would freeze as it captured them."""
    state: list[Any] = []
    for owner in owners:
        for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
            for name, value in [*vars(part).items(), *getattr(part, "_buffers", {}).items()]:
                if isinstance(value, torch.Tensor):
                    state.append(value.data_ptr())
                elif isinstance(value, list):
                    state.append(len(value))
                elif isinstance(value, int | float | str) and name != "training":
                    state.append(repr(value))
    return state


def hook_obstacle(policy: nn.Module) -> str | None:
    hooked = any(map(has_hooks, policy.modules())) or any(
        p._backward_hooks for p in policy.parameters()
    )
    return (
        "the policy has hooks, which a graph would skip" if hooked or has_global_hooks() else None
    )


class Graphed:
    """Calls `work` eagerly once, as a rehearsal, then captures it and replays that.

    `watch` gives the Python state that `work` reads. If `work` itself changes that state it is
    never captured; if anything else does, it is rehearsed and captured anew.
    """

    def __init__(
        self, work: Callable[[], None], watch: Callable[[], Any], give_up: Callable[[str], None]
    ) -> None:
        self._work, self._watch, self._give_up = work, watch, give_up
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._rehearsed_with: Any = None
        self._is_eager = False

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> None:
        if self._is_eager:
            self._work()
        elif (state := self._watch()) != self._rehearsed_with:
            self._graph = None
            self._rehearse(state)
        elif graph := self._graph or self._capture():
            graph.replay()
        else:
            self._work()

    def _rehearse(self, state: Any) -> None:
        previous_mode, outer = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._work()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
                outer.wait_stream(self._stream)
        self._rehearsed_with = state
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                self._stay_eager(f"it waits for the GPU at {warning.filename}:{warning.lineno}")
            else:
                warnings.warn_explicit(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
        if self._watch() != state:
            self._stay_eager("it changes Python attributes, which a graph would not")

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._work()
        except RuntimeError as error:
            torch.cuda.set_stream(outer)  # a failed capture leaves its own stream current
            self._stay_eager(f"capture failed: {str(error.__context__ or error).splitlines()[0]}")
            return None
        self._graph = graph
        return graph

    def _stay_eager(self, reason: str) -> None:
        if not self._is_eager:
            self._is_eager = True
            self._give_up(reason)
