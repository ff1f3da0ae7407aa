"""Notices when someone other than the agent has reset or stepped its envs."""

import contextlib
from collections.abc import Callable
from typing import Any

from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.hosted.workers import WorkerEnvs
from pyacrl.envs.opening import Vector, origin


class _Counted:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__, self.calls = method, 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.calls += 1
        return self.__wrapped__(*arguments, **keywords)


class Watch:
    """Gymnasium cannot say where a vector env stands, so its `reset` and `step` get counters."""

    def __init__(self, envs: Vector) -> None:
        self._base = base = origin(envs)
        self._counts_itself = isinstance(base, NativeVectorEnv | WorkerEnvs)
        self._counters: list[_Counted] = []
        for name in () if self._counts_itself else ("reset", "step"):
            method = getattr(base, name)
            self._counters.append(method if isinstance(method, _Counted) else _Counted(method))
            with contextlib.suppress(AttributeError):  # an object that takes no attributes
                setattr(base, name, self._counters[-1])

    def moves(self) -> int:
        if self._counts_itself:
            return int(self._base.move_count)
        return sum(counter.calls for counter in self._counters)

    def mark(self) -> int:
        """`moves` after a rollout. A native one calls no `step`, so it counts as a move here."""
        if self._counts_itself:
            self._base.move_count += 1
        return self.moves()
